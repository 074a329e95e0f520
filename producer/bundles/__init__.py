"""Uploading suites and includes to the store."""
