"""Files in and out, one module a format."""

__all__: list[str] = []
