"""Tiny models with random weights, one of each type that optimum-intel exports, each labelled by a plain comparison.

This package runs in the exporter's environment, which has no ovbisect. Start at `__main__.py`.
"""
