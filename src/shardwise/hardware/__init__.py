"""Devices, clusters and where ranks sit in them."""
