"""Results as people read them."""

__all__: list[str] = []
