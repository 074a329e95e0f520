"""Celery over Redis. Messages are hints: a lease assigns a job to a worker, and the store holds its result."""
