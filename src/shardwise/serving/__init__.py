"""Serving deployments: their step cost, their engines, and the simulation of a load on them."""

__all__: list[str] = []
