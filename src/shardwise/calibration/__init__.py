"""Comparing predictions with measurements, and fitting constants to them."""

__all__: list[str] = []
