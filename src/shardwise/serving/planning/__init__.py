"""Searching for the best deployment: a steady-state model ranks the candidates, and simulation decides."""

__all__: list[str] = []
