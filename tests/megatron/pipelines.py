"""Steps of uneven micro-batches on Megatron's schedules, beside the same steps in one process.

Nothing here knows of Shardwise.
"""

import dataclasses
import re

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func

HIDDEN, VOCAB, LONGEST = 8, 32, 16
# The lengths of each step's micro-batches. Four on four interleaved stages hang if shapes' sends block.
STEPS = [(5, 9, 2, 16, 7, 1, 12, 3), (4, 11, 13, 6)]


class Toy(torch.nn.Module):
    """Layers whose output has `dims[layer]` dimensions, cycling through `dims`."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, layers, dims):
        super().__init__()
        self.config, self.dims, self.received = config, dims, None
        self.layers = torch.nn.ModuleDict()
        for layer in layers:
            torch.manual_seed(layer)
            self.layers[str(layer)] = torch.nn.Linear(HIDDEN, HIDDEN)

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, tokens):
        x = torch.cos(tokens[..., None] * torch.arange(HIDDEN)) if "0" in self.layers else self.received
        for name, layer in self.layers.items():
            dims = self.dims[int(name) % len(self.dims)]
            assert name == "0" or x.dim() == self.dims[(int(name) - 1) % len(self.dims)]
            rows = x.reshape(-1, HIDDEN)
            x = (rows + layer(rows).tanh()).reshape([-1, *[1, 1, 2, 2, 2][6 - dims :]]).clone()
        return x

    def gradients(self):
        return {name: weight.grad for name, weight in self.named_parameters()}


class Gpt(GPTModel):
    """Megatron's model, with weights that depend on nothing but their name in the whole model."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, first, last, chunk):
        super().__init__(config, get_gpt_layer_local_spec(), VOCAB, LONGEST, first, last, vp_stage=chunk)
        size, rank = config.tensor_model_parallel_size, parallel_state.get_tensor_model_parallel_rank()
        for name, weight in self.whole_names():
            shape, dim = list(weight.shape), _split_dim(weight)
            if dim is not None:
                shape[dim] *= size
            whole = 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode())))
            weight.data.copy_(whole if dim is None else whole.chunk(size, dim)[rank])

    def whole_names(self):
        def renumber(match):
            return f"layers.{self.decoder.layers[int(match[1])].layer_number}"

        return [(re.sub(r"layers\.(\d+)", renumber, name), w) for name, w in self.named_parameters()]

    def forward(self, tokens):
        length = tokens.shape[1]
        future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        positions = torch.arange(length).expand_as(tokens)
        return super().forward(tokens, positions, future, labels=tokens.roll(-1, 1))

    def gradients(self):
        found = {}
        for name, weight in self.whole_names():
            found[name], size = weight.grad, self.config.tensor_model_parallel_size
            if size > 1 and (dim := _split_dim(weight)) is not None:
                parts = [torch.empty_like(weight.grad) for _ in range(size)]
                group = parallel_state.get_tensor_model_parallel_group()
                torch.distributed.all_gather(parts, weight.grad, group=group)
                found[name] = torch.cat(parts, dim)
        return found


def gradient_error(config, dims=None):
    """The worst error in this rank's gradients, over the largest gradient. With no `dims`, of a GPT."""
    alone = dataclasses.replace(
        config,
        tensor_model_parallel_size=1,
        expert_tensor_parallel_size=1,
        pipeline_model_parallel_size=1,
        virtual_pipeline_model_parallel_size=None,
    )
    steps = STEPS if dims else STEPS[1:]  # a GPT is slow
    whole = Toy(alone, range(alone.num_layers), dims) if dims else _chunks(alone, dims)[0]
    for lengths in steps:
        for tokens in _batches(lengths):
            (_loss(whole(tokens))[0] / len(lengths)).backward()
    expected = whole.gradients()

    chunks = _chunks(config, dims)
    for lengths in steps:
        for forward_only in (False, True) if dims and lengths is steps[-1] else (False,):
            get_forward_backward_func()(
                forward_step_func=lambda batches, model, *_: (model(next(batches)), _loss),
                data_iterator=[_batches(lengths) for _ in chunks],
                model=chunks,
                num_microbatches=len(lengths),
                seq_length=LONGEST,
                micro_batch_size=2,
                forward_only=forward_only,
            )
    errors = [
        (grad - expected[name]).abs().max() for each in chunks for name, grad in each.gradients().items()
    ]
    return float(torch.stack(errors).max() / max(grad.abs().max() for grad in expected.values()))


def _arrange(tp, pp, vpp):
    """Makes Megatron's groups only when they change, and ends the old ones: each has busy threads."""
    if not parallel_state.model_parallel_is_initialized() or (tp, pp) != (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    ):
        torch.distributed.barrier()
        parallel_state.destroy_model_parallel()
        for group in list(torch.distributed.distributed_c10d._world.pg_map):
            if group is not torch.distributed.group.WORLD:
                torch.distributed.destroy_process_group(group)
        parallel_state.initialize_model_parallel(tp, pp, create_gloo_process_groups=False)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(vpp)


def _chunks(config, dims):
    pp, vpp = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    _arrange(config.tensor_model_parallel_size, pp, vpp)
    count, chunks = pp * (vpp or 1), []
    for index in range(parallel_state.get_pipeline_model_parallel_rank(), count, pp):
        if dims:
            each = config.num_layers // count
            chunks.append(Toy(config, range(index * each, (index + 1) * each), dims))
        else:
            chunks.append(Gpt(config, index == 0, index == count - 1, index // pp if vpp else None))
    return chunks


def _split_dim(weight):
    return weight.partition_dim if getattr(weight, "tensor_model_parallel", False) else None


def _batches(lengths):
    generator = torch.Generator().manual_seed(len(lengths))
    return iter([torch.randint(VOCAB, (2, length), generator=generator) for length in lengths])


def _loss(output):
    return output.square().sum() / 100, {}
