"""Training jobs: their layouts, time, memory and search."""

__all__: list[str] = []
