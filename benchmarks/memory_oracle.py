"""The planner's allocated memory against PyTorch's own accounting, with fake tensors on a fake cluster.

python -m benchmarks.memory_oracle
"""

import sys
import warnings

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from shardwise import train
from shardwise.models.catalogue import find_config
from shardwise.runtime import apply_features

MOST_MISS = 0.03
JOB = {"device": "h100-sxm", "framework": "fsdp", "devices": 64, "seq_len": 8192, "global_batch": 64}
CASES = {
    "plain": {},
    "recompute": {"recompute": "full"},
    "chunked loss": {"chunk_loss": True},
    "both": {"recompute": "full", "chunk_loss": True},
}


def _causal(module, query, key, value, attention_mask, scaling=None, **_):
    """Under fake tensors transformers cannot see that a mask is plain, and would build and save one."""
    attend = torch.nn.functional.scaled_dot_product_attention
    output = attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None


def tracked_gib(model_name, estimate):
    """The peak of one step of the estimate's job under FSDP2, with the features block that it gives."""
    AttentionInterface.register("causal", _causal)
    values = dict(find_config(str(model_name))[1]) | {"use_cache": False}
    config, layout = AutoConfig.for_model(values.pop("model_type"), **values), estimate.layout
    dist.init_process_group("fake", rank=0, world_size=estimate.devices, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (estimate.devices,))
        with FakeTensorMode(), warnings.catch_warnings(action="ignore"):
            model = AutoModelForCausalLM.from_config(
                config, attn_implementation="causal", dtype=torch.float32
            )
            apply_features(model, estimate.features)
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for layer in model.model.layers:
                fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=layout.zero == 3)
            fully_shard(model, mesh=mesh, mp_policy=policy)
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()  # the tracker miscounts a first step
            optimizer.zero_grad()
            tokens = torch.zeros(layout.micro_batch, estimate.seq_len, dtype=torch.long)
            with FSDPMemTracker(model, optimizer) as tracker:
                for _ in range(min(2, estimate.micro_batches)):
                    model(input_ids=tokens, labels=tokens).loss.backward()
                    tracker.reset_mod_stats()
                optimizer.step()
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] / 2**30
    finally:
        dist.destroy_process_group()


def main():
    print(f"{'Llama-3.1-8B, FSDP2 on 64':28}{'PyTorch GiB':>12}{'planner GiB':>13}{'miss':>8}")
    misses = []
    for name, settings in CASES.items():
        estimate = train.estimate("llama-3.1-8b", **JOB, **settings)
        tracked = tracked_gib("llama-3.1-8b", estimate)
        misses.append(estimate.allocated_gib / tracked - 1)
        print(f"{name:28}{tracked:12.2f}{estimate.allocated_gib:13.2f}{misses[-1]:+8.1%}", flush=True)
    sys.exit(max(map(abs, misses)) > MOST_MISS)


if __name__ == "__main__":
    main()
