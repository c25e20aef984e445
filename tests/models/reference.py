"""Small configs of every family, and the models that transformers builds from them."""

import copy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
    "vocab_size": 101,
}
MEASURED = Path(__file__).parents[2].parent / "shared" / "measured"
needs_measured = pytest.mark.skipif(not MEASURED.is_dir(), reason="no ../shared/measured beside the repo")

_MINIMAL = {
    "gpt2": {"n_embd": 256, "n_layer": 7, "n_head": 32, "vocab_size": 101},
    "mpt": {"d_model": 256, "n_layers": 7, "n_heads": 32, "vocab_size": 101},
    "deepseek_v2": {**SIZES, "num_experts_per_tok": 2},
    "nemotron": {**SIZES, "num_key_value_heads": 8},  # transformers cannot build one without it
}


def small(family, **changes):
    """The least that a config of this family must say, with changes."""
    return {"model_type": family, **_MINIMAL.get(family, SIZES), **changes}


def reference_config(config):
    values = copy.deepcopy(config) | {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    family = values.pop("model_type")
    return AutoConfig.for_model({"kimi_k2": "deepseek_v3"}.get(family, family), **values)


def reference_parameters(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(reference_config(config))
    return sum(parameter.numel() for parameter in model.parameters())
