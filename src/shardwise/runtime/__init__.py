"""What runs inside a PyTorch job. The rest of Shardwise needs no PyTorch."""

from shardwise.errors import TORCH_HINT

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"shardwise.runtime needs PyTorch; {TORCH_HINT}", name="torch") from None

from shardwise.runtime.features.apply import AppliedFeatures, apply_features
from shardwise.runtime.pipeline.variable_length import VariableLengthPipeline

__all__ = ["AppliedFeatures", "VariableLengthPipeline", "apply_features"]
