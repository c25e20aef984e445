"""Small vision-language configs in the shapes that the hub has, and one at full size."""

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
}
_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {
    "patch_size": 4,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0, 1],
}
_QWEN3_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
_QWEN3_TEXT = _TEXT | {"head_dim": 16, "rope_scaling": _QWEN3_ROPE}
_INTERN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}

SMALL = {
    "qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        **_TEXT,
        "tie_word_embeddings": True,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]},
        "vision_config": _QWEN_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": _QWEN3_TEXT | {"model_type": "qwen3_vl_text"},
        "vision_config": _QWEN3_TOWER | {"model_type": "qwen3_vl"},
    },
    "qwen3_vl_moe": {
        "model_type": "qwen3_vl_moe",
        "text_config": _QWEN3_TEXT
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        "vision_config": _QWEN3_TOWER,
    },
    "internvl": {
        "model_type": "internvl",
        "tie_word_embeddings": False,
        "text_config": _TEXT | {"model_type": "qwen2"},
        "vision_config": _INTERN_TOWER
        | {"image_size": [16, 16], "patch_size": [4, 4], "attention_bias": True, "use_qk_norm": True}
        | {"use_mask_token": True, "use_mean_pooling": False},
    },
}
INTERNVL_CHAT = {
    "model_type": "internvl_chat",
    "downsample_ratio": 0.5,
    "force_image_size": 16,
    "llm_config": _TEXT | {"model_type": "internlm2", "bias": False},
    "vision_config": _INTERN_TOWER
    | {"model_type": "intern_vit_6b", "image_size": 16, "patch_size": 4, "qkv_bias": False}
    | {"qk_normalization": True, "norm_type": "rms_norm"},
}

QWEN_7B = {
    "model_type": "qwen2_5_vl",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "vision_config": {"hidden_size": 1280},
}
