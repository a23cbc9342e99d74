"""The sizes of one published model of several families."""

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}


def sizes(vocab, width, mlp, layers, heads, kv_heads, **more):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return dict(zip(names.split(), (vocab, width, mlp, layers, heads, kv_heads), strict=True)) | more


# The values are the model_type, the config and the published billions of parameters.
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
}
