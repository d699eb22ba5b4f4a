"""Measuring how a device really rounds.

`probes.py` makes a small model for each family of ops, `reading.py` tells what its results mean, `cache.py` keeps
that on disk, and `measure.py` puts them together. The result is the `Arithmetic` of `numerics/arithmetic.py`.
"""
