"""A small configuration for any model type: its defaults, with every size that it has made small."""

import dataclasses
from typing import Any

import transformers

WORDS, WIDTH, SIDE, PATCH, WINDOW = 320, 64, 64, 16, 64
PAD, START, END, IMAGE, VIDEO, IMAGE_START, IMAGE_END = range(7)

# Model types have their own names for the same size.
_SIZES: dict[str, Any] = {
    "vocab_size decoder_vocab_size vocab_size_per_layer_input": WORDS,
    "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size": WIDTH,
    "input_embedding_size output_embedding_size out_hidden_size output_hidden_size": WIDTH,
    "intermediate_size d_ff ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim hidden_dim": 2 * WIDTH,
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp": WIDTH,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth": 2,
    "num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim d_kv query_pre_attn_scalar v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank": WIDTH // 4,
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input": WIDTH // 4,
    "linear_num_key_heads linear_num_value_heads": 2,
    "rotary_dim qk_rope_head_dim": WIDTH // 8,
    "num_experts num_local_experts n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "image_size": SIDE,
    "image_seq_length": (SIDE // PATCH) ** 2,
    "patch_size": PATCH,
    "conv_dim": [32] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "pad_token_id pad_index": PAD,
    "bos_token_id decoder_start_token_id bos_index": START,
    "eos_token_id eos_index": END,
    "image_token_id image_token_index": IMAGE,
    "video_token_id video_token_index": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
    # With the usual 0.02, attention is nearly uniform, and a fault in it would not show.
    "initializer_range init_std": 0.08,
}
# These are made small only where the type has them on by default.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")

_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
_STAGES = {"hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4}


def _in_sections(*sections: int, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


# What does not follow from the sizes, by model type.
_OWN: dict[str, dict[str, Any]] = {
    "cohere2": _ALTERNATING,
    "convnext": {**_STAGES, "patch_size": 4},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "exaone4": _ALTERNATING,
    "gemma3_text": _ALTERNATING,
    "gemma4_text": {**_ALTERNATING, "global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "shared_intermediate_size": WIDTH, **_MAMBA},
    "llava_next": {"image_grid_pinpoints": [[SIDE, 2 * SIDE], [2 * SIDE, SIDE]]},
    "minicpm3": _LATENT,
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"hidden_sizes": [32, 32, 32], "patch_size": 2},
    "phi": {"num_key_value_heads": 4},
    "poolformer": _STAGES,
    "qwen2_5_vl_text": _in_sections(2, 3, 3),
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1]},
    "qwen2_vl_text": _in_sections(2, 3, 3),
    "qwen3_5_moe_text": _HYBRID | _in_sections(1, 1, 0, partial_rotary_factor=0.25, mrope_interleaved=True),
    "qwen3_5_text": _HYBRID | _in_sections(1, 1, 0, partial_rotary_factor=0.25, mrope_interleaved=True),
    "qwen3_next": _HYBRID,
    "qwen3_vl_text": _in_sections(4, 2, 2, mrope_interleaved=True),
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "num_position_embeddings": 64},
    "qwen3_moe": {"head_dim": WIDTH // 4},
    "resnet": {**_STAGES, "embedding_size": 16},
    "segformer": {**_STAGES, "num_attention_heads": [1, 2, 2, 4]},
    "sew": {"conv_dim": [32] * 13},
    "sew-d": {"conv_dim": [32] * 13},
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "embed_dim": 16, "patch_size": 4, "window_size": 4},
    "whisper": {"suppress_tokens": [], "begin_suppress_tokens": []},
}


def small_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_small_values(kind()))
    # A published checkpoint names these even where its class doesn't.
    config.pad_token_id = PAD
    if config.is_encoder_decoder:
        config.decoder_start_token_id, config.forced_eos_token_id = START, None
    return config


def _small_values(default: Any) -> dict[str, Any]:
    sizes = {name: value for names, value in _SIZES.items() for name in names.split()}
    sizes |= {name: WINDOW for name in _WINDOWS if vars(default).get(name)}
    values = {}
    for name in (field.name for field in dataclasses.fields(default)):
        usual = vars(default).get(name)
        if isinstance(usual, transformers.PreTrainedConfig):
            values[name] = type(usual)(**_small_values(usual))
        elif name in sizes and isinstance(usual, list | tuple) == isinstance(sizes[name], list):
            values[name] = sizes[name]
    values |= _OWN.get(default.model_type, {})
    return {name: value for name, value in values.items() if value is not None}
