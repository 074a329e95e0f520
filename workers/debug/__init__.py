"""Running a user's command in the sandbox of a stored trial's grader."""
