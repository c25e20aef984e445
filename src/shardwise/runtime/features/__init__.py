"""Memory features for any PyTorch model."""
