"""Shardwise finds the fastest way to train or serve a large model on a given cluster.

The public names are `InputError`, and those that `shardwise.train`, `shardwise.serve`,
`shardwise.calibrating` and `shardwise.catalogues` export.
"""

from shardwise.errors import InputError

__all__ = ["InputError"]
