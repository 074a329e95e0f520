"""The execute and grade jobs of a trial."""
