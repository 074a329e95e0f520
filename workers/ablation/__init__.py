"""Ablations: the removal of files from a workspace, of references to them, and of both from git history."""
