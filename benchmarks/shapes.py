"""The configs of published models, for work that needs their shapes and not their weights."""

from typing import Any

from jaxrl_llm.doctor.model_checks import QWEN3_0_6B, write_config

__all__ = ["SHAPES", "write_config"]

_QWEN3 = {key: value for key, value in QWEN3_0_6B.items() if key != "tie_word_embeddings"}  # Each sets its own sizes.
_LLAMA3 = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072, "rope_theta": 5e5}
_QWEN3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248_320, "head_dim": 256, "tie_word_embeddings": True}
_STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def _sizes(*sizes: int) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, sizes, strict=True))


SHAPES = {
    "Qwen3-0.6B": QWEN3_0_6B,
    "Qwen3-4B": _QWEN3 | _sizes(36, 2560, 9728, 32, 8) | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3 | _sizes(36, 4096, 12_288, 32, 8),
    "Qwen3-30B-A3B": _QWEN3 | _sizes(48, 2048, 6144, 32, 4) | _EXPERTS | {"model_type": "qwen3_moe"},
    "Llama-3.1-70B": _LLAMA3 | _sizes(80, 8192, 28_672, 64, 8) | {"rope_scaling": {"rope_type": "llama3", **_STRETCH}},
    "Qwen3.5-0.8B": _QWEN3_5 | _sizes(24, 1024, 3584, 8, 2) | {"linear_num_value_heads": 16},
}
