"""Task formats. Each module in this package exports `LOADER`, a `TaskLoader`, and is found by its name."""
