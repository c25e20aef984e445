"""Pipelines in which each micro-batch keeps its own length."""
