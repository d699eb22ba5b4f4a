"""A model's inputs: read from the user's files, or generated."""
