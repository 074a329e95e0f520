"""The bubblewrap sandbox backend."""
