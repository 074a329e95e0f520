"""Turning the commits that fixed bugs into tasks."""
