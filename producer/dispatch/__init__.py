"""Running a plan locally or on a fleet."""
