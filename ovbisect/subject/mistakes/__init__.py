"""The user's own mistakes, as far as the graph tells them. They give nonsense, however rightly it is computed."""
