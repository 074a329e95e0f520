"""Stopping a run once it is decided, and rerunning its suspected regressions."""
