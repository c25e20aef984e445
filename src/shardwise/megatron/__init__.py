"""Features for an unchanged Megatron script. Importing this package patches nothing.

Import `shardwise.megatron.adaptor` first in the script, or run `python -m shardwise.megatron SCRIPT`.
"""

__all__: list[str] = []
