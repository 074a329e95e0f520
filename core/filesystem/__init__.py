"""Directory trees, their archives, and workspaces."""
