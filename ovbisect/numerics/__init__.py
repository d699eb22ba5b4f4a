"""Measuring differences, and the limits that judge them."""
