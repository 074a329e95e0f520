"""Reverting changes to installed dependencies, except genuine upgrades."""
