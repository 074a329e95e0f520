"""Verifying Harbor tasks: test scripts, artifacts and reward files."""
