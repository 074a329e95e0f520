"""Environments: the root file system, variables and user that a sandboxed command sees."""
