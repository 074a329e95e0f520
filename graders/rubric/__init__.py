"""The `rubric` grader's judge: what it is shown, and the calls to it."""
