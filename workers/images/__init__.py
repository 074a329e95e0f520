"""Providing a task's image on a worker: pinning it for the run, and pulling or building it."""
