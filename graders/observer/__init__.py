"""Observing test runners inside a grader's sandbox, and deciding outside it whether a pass is real."""
