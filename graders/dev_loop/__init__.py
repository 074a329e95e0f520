"""Analysis of how an agent ran its app. types/dev_loop.py derives a verdict from the resulting counts."""
