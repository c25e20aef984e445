"""Memory features for any PyTorch model."""

__all__: list[str] = []
