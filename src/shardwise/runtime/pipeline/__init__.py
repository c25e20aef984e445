"""Pipelines in which each micro-batch keeps its own length."""

__all__: list[str] = []
