"""Rendering reports as Markdown, JUnit, CSV and JSON Lines."""
