"""What a source of evidence hands over, and the one function that turns it into a verdict.

A source is any code that runs or reads something and asks the judge: a check, a comparison of dumps, a gate.
`types.py` has the plain data that it returns, and `decide.py` the rules.
"""
