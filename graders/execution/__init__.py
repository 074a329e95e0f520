"""Running a grader's code and interpreting its exit."""
