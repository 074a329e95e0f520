"""One module for each command, whose `main` Typer calls. `--help` imports them all, so they import lazily."""
