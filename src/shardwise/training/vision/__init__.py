"""Training a vision tower with its language model."""
