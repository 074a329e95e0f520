"""Loading suites from their files."""
