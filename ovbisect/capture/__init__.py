"""`ovbisect run`: recording the calls that a program makes, and judging them."""
