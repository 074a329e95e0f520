"""Framework-specific rules, as data files."""
