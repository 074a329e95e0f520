"""Comparison of a project's security guards before and after the agent's change. rules.py has the rule schema."""
