"""What runs beside PyTorch."""
