"""The CI gate: suites, baselines and their runs; and the bisection over releases."""
