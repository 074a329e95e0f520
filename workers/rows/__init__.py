"""Execution of a rows run. A job is one batch: produce each row's output, commit it, then verify it."""
