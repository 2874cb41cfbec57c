"""Splits, what a fit has seen, and confidence intervals."""
