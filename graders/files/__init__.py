"""Selecting, reading and searching workspace files."""
