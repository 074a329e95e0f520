"""--match: comparison of an answer with the expected value, without a model."""
