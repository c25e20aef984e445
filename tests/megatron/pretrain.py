"""A Megatron training script, from its flags to its gradients. It knows nothing of Shardwise."""

import torch
from megatron.training.arguments import core_transformer_config_from_args, parse_args, validate_args
from pipelines import gradient_error

if __name__ == "__main__":
    config = core_transformer_config_from_args(validate_args(parse_args()))
    torch.distributed.init_process_group("gloo")
    error = gradient_error(config)
    print(
        f"RESULT {config.variable_seq_lengths} {config.batch_p2p_comm} {error < 1e-5}\n", end="", flush=True
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
