"""Shims, which log an agent's calls to selected programs."""
