"""`ovbisect tune`: the fastest configuration of a model that meets a limit."""
