"""Architectures: reading them from configs, and the operators of their layers."""
