"""Explain: the cause of a fault, from experiments on its smallest model."""
