"""The sizes of one published model of several families."""

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
GEMMA4_E2B = {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
GEMMA4_26B = {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}


def sizes(vocab, width, mlp, layers, heads, kv_heads, **more):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), (vocab, width, mlp, layers, heads, kv_heads), strict=True)) | more


# The values are the model_type, the config and the published billions of parameters, without any towers.
# transformers' defaults give the rest of each config.
MODELS = {
    "Olmo-3-7B": (
        "olmo3",
        sizes(100278, 4096, 11008, 32, 32, 32, max_position_embeddings=65536, rope_scaling=YARN),
        7.3,
    ),
    "Phi-4-mini": (
        "phi3",
        sizes(200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, tie_word_embeddings=True),
        3.8,
    ),
    "Ministral-3-3B": ("ministral3", sizes(131072, 3072, 9216, 26, 32, 8, tie_word_embeddings=True), 3.4),
    "Mixtral-8x7B": ("mixtral", sizes(32000, 4096, 14336, 32, 32, 8), 46.7),
    "granite-3.3-8b": ("granite", sizes(49159, 4096, 12800, 40, 32, 8, tie_word_embeddings=True), 8.2),
    "GLM-4.5-Air": ("glm4_moe", sizes(151552, 4096, 10944, 46, 96, 8, head_dim=128, attention_bias=True), 106),
    "DeepSeek-V3": ("deepseek_v3", sizes(129280, 7168, 18432, 61, 128, 128), 671),
    "Qwen3.5-27B": ("qwen3_5_text", sizes(248320, 5120, 17408, 64, 24, 4, linear_num_value_heads=48), 27),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", sizes(248320, 2048, 512, 40, 16, 2, num_experts=256), 35),
    "Qwen3-Next-80B-A3B": ("qwen3_next", sizes(151936, 2048, 5120, 48, 16, 2, num_experts=512), 80),
    "gemma-4-E2B": ("gemma4_text", sizes(262144, 1536, 6144, 35, 8, 1, **GEMMA4_E2B), 4.65),
    "gemma-4-26B-A4B": ("gemma4_text", sizes(262144, 2816, 2112, 30, 16, 8, **GEMMA4_26B), 25.2),
    "gpt-oss-20b": ("gpt_oss", sizes(201088, 2880, 2880, 24, 64, 8, num_local_experts=32), 20.9),
}
