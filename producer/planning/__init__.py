"""Turning a request into an immutable plan."""
