"""Training a vision tower with its language model."""

__all__: list[str] = []
