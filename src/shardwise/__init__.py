"""Shardwise finds the fastest way to train a large model on a given cluster."""
