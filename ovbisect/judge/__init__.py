"""Is this difference rounding? Every source of evidence asks here. The judge runs no device and knows no Check.

`thresholds.py` has every figure, with its reason. `segments.py` judges one tensor by the allowances of `table.py`.
`tolerances.py` and `ratios.py` answer the smaller questions that experiments raise, and `limits.py` applies the
user's own limits.
"""
