"""With the adaptor, uneven micro-batches give one process's gradients on Megatron's own schedules."""

import importlib
import os
import sys
from datetime import timedelta

import pytest

from tests.megatron.harness import RELEASES, forked, with_megatron

INTERLEAVED = {"virtual_pipeline_model_parallel_size": 2}
OVERLAPPED = INTERLEAVED | {"batch_p2p_comm": False, "overlap_p2p_comm": True}
SCHEDULES = {
    "1f1b batched": {},
    "1f1b": {"batch_p2p_comm": False},
    "interleaved batched": INTERLEAVED,
    "interleaved": INTERLEAVED | {"batch_p2p_comm": False},
    "overlapped": OVERLAPPED,
    "overlapped from warm-up": OVERLAPPED | {"overlap_p2p_comm_warmup_flush": True},
}
GPT, MIXED = None, (2, 4, 1, 6, 3)  # the dimensions of successive layers' outputs

# The name, then ranks, tp, pp, dimensions and other settings.
CASES = {
    **{f"pp{pp} {name}": (pp, 1, pp, MIXED, more) for pp in (2, 4) for name, more in SCHEDULES.items()},
    "no pipeline": (2, 1, 1, MIXED, {}),
    "pp2 three dimensions": (2, 1, 2, (3,), INTERLEAVED),
    "pp2 ring exchange": (2, 1, 2, MIXED, INTERLEAVED | {"use_ring_exchange_p2p": True}),
    "gpt pp2 interleaved batched": (2, 1, 2, GPT, INTERLEAVED),
    "gpt pp4 overlapped": (4, 1, 4, GPT, OVERLAPPED),
    "gpt tp2 pp2 1f1b": (4, 2, 2, GPT, {}),
    "gpt tp2 pp2 interleaved batched": (4, 2, 2, GPT, INTERLEAVED),
}


def _config(tp, pp, **more):
    import torch
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(
        num_layers=8,
        hidden_size=8,
        num_attention_heads=2,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        deallocate_pipeline_outputs=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        **more,
    )


def _ring_exchange(tensor_send_prev, tensor_recv_prev, tensor_send_next, tensor_recv_next, group, **_):
    """The call that only NVIDIA's builds of PyTorch have."""
    import torch.distributed as dist

    before, after = (dist.get_global_rank(group, (group.rank() + step) % group.size()) for step in (-1, 1))
    moves = [
        (dist.isend, tensor_send_next, after),
        (dist.irecv, tensor_recv_prev, before),
        (dist.isend, tensor_send_prev, before),
        (dist.irecv, tensor_recv_next, after),
    ]
    for request in [move(tensor, peer, group) for move, tensor, peer in moves if tensor is not None]:
        request.wait()


def _start(*flags):
    import torch.distributed as dist

    sys.argv = ["train.py", *flags]
    adaptor = importlib.import_module("shardwise.megatron.adaptor")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["TEST_STORE"], timedelta(seconds=40), ranks, rank)
    dist.ring_exchange = _ring_exchange
    return adaptor


def _run_cases(world):
    import torch.distributed as dist
    from megatron.core import parallel_state

    from tests.megatron.pipelines import gradient_error

    _start("--variable-seq-lengths")
    groups, results, batch = set(), {}, dist.batch_isend_irecv

    def watched(operations):
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        shapes = [each for each in operations if not each.tensor.is_floating_point()]
        groups.update("pipeline" if each.group is pipeline else "other" for each in shapes)
        return batch(operations)

    dist.batch_isend_irecv = watched
    for name, (ranks, tp, pp, dims, more) in CASES.items():
        if ranks == world:
            groups.clear()
            config = _config(tp, pp, **more)
            settings = {key: value for key, value in vars(config).items() if isinstance(value, int | str)}
            error = gradient_error(config, dims)
            changed = [key for key, value in settings.items() if getattr(config, key) != value]
            results[name] = {"error": error, "shape groups": set(groups), "changed": changed}
    dist.barrier()
    return results


def _run_after_removal():
    """Megatron's own exchange on a case that it could serve, but for the order."""
    from tests.megatron.pipelines import gradient_error

    adaptor = _start("--variable-seq-lengths")
    config = _config(1, 2, **INTERLEAVED, batch_p2p_comm=False)
    adaptor.repatch({"variable_seq_lengths": False})
    return gradient_error(config, (3,))


def _run_all():
    importlib.import_module("tests.megatron.pipelines")
    results = {world: forked(_run_cases, world, ranks=world) for world in (2, 4)}
    return results | {"unpatched": forked(_run_after_removal, ranks=2)}


@pytest.fixture(scope="module", params=RELEASES)
def results(request):
    return with_megatron(request.param, _run_all)


def ranks_of(results, case):
    ranks = results[CASES[case][0]]
    assert not (failures := [rank for rank in ranks if isinstance(rank, str)]), "\n".join(failures)
    return [rank[case] for rank in ranks]


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_one_process(results, case):
    assert all(rank["error"] < 1e-5 for rank in ranks_of(results, case))


def test_shapes_travel_on_the_pipeline_group(results):
    for case in CASES.keys() - {"no pipeline", "pp2 ring exchange"}:
        assert all(rank["shape groups"] == {"pipeline"} for rank in ranks_of(results, case)), case


def test_the_config_is_left_as_it_was(results):
    assert not [key for case in CASES for rank in ranks_of(results, case) for key in rank["changed"]]


def test_two_interleaved_stages_fail_without_the_patch(results):
    outcomes = " ".join(map(str, results["unpatched"]))
    assert "died with status -6" in outcomes or "Mismatch in shape" in outcomes, outcomes
