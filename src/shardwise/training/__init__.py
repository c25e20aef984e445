"""Training jobs: their layouts, time, memory and search."""
