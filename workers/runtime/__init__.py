"""The processes, caches and stores of the machine that runs jobs."""
