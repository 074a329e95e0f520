"""Summaries, statistics, comparisons and gates."""
