"""Architectures: reading them from configs, and the operators of their layers."""

__all__: list[str] = []
