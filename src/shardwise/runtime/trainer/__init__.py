"""A small trainer that carries out a plan on a transformers model."""

__all__: list[str] = []
