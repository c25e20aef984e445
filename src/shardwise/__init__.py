"""Shardwise finds the fastest way to train a large model on a given cluster.

The public names are `InputError`, and those that `shardwise.train` and `shardwise.catalogues` export.
"""

from shardwise.errors import InputError

__all__ = ["InputError"]
