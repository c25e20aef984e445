"""Devices, clusters and where ranks sit in them."""

__all__: list[str] = []
