"""Comparing predictions with measurements, and fitting constants to them."""
