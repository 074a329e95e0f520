"""Evals over the rows of a data set: input parsing, result storage and output verification."""
