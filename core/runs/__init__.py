"""Reading runs, their outcomes and their progress from a store."""
