"""Graders turn a trial's evidence into verdicts. Adding a module to types/ registers a grader type."""
