"""A tiny Llama with random weights, and a plain float64 forward pass that shares no code with the package."""

import json
import os

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789 .?:\n"
VOCAB = ["<unk>", "<s>", "</s>", "<user>", "<bot>", *LETTERS, "ab", "th"]
BOS, EOS = 1, 2
TEMPLATE = (
    "<s>{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<bot>{{ opening }}{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(VOCAB),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
SIGMOID_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
DEEPSEEK = SIGMOID_EXPERTS | LATENT | {"num_key_value_heads": 4}
RECURRENT = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
}
HYBRID = RECURRENT | {
    "head_dim": 16,
    "num_hidden_layers": 6,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
}
TWO_LAYER_HYBRID = HYBRID | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID_EXPERTS = {
    **TWO_LAYER_HYBRID,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
EXTRA_TOKEN = {"vocab_size": len(VOCAB) + 1}  # transformers adds a token to the tokenizer of some Qwen families.
GEMMA4_SHAPES = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 10, "vocab_size_per_layer_input": len(VOCAB)}
# As in the E2B and E4B models, whose last layers read earlier layers' keys and values.
GEMMA4 = GEMMA4_SHAPES | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 4,
    "hidden_size_per_layer_input": 8,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = GEMMA4_SHAPES | {
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
GPT_OSS = {"head_dim": 8, "sliding_window": 10, "num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
FEW_ANSWERS = {"top_k": 3, "stop": list(LETTERS[:36])}  # so that a group can agree
ROWS = [{"prompt": f"say {'a' * n} {n}?", "answer": str(n)} for n in range(6)]


def every_nth(presets):
    """All the presets, unless JAXRL_LLM_PRESET_STRIDE asks for fewer, as CI does to stay inside its time limit."""
    return list(presets)[:: int(os.getenv("JAXRL_LLM_PRESET_STRIDE", "1"))]


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def vowels(responses):
    """Easy to learn. The small second term keeps two different responses from ever tying."""
    return [sum(map(r.count, "aeiou")) / 8 + sum(map(ord, r)) % 97 / 1e4 for r in responses]


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, processors

    vocab = {token: i for i, token in enumerate(VOCAB)}
    tokenizer = Tokenizer(models.BPE(vocab, [("a", "b"), ("t", "h")], unk_token="<unk>"))
    tokenizer.add_special_tokens(VOCAB[:5])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def write_model(folder, seed=0, generation=None, **changes):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    weights = {"model.embed_tokens.weight": random.normal(0, 0.15, (len(VOCAB), 32)), "model.norm.weight": np.ones(32)}
    shapes = {"q": (32, 32), "k": (16, 32), "v": (16, 32), "o": (32, 32), "gate": (64, 32), "up": (64, 32)}
    for layer in range(2):
        for name, shape in (shapes | {"down": (32, 64)}).items():
            module = "self_attn" if len(name) == 1 else "mlp"
            weights[f"model.layers.{layer}.{module}.{name}_proj.weight"] = random.normal(0, 0.2, shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = random.normal(1, 0.1, 32)
    save_file({name: w.astype(np.float32) for name, w in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(folder)
    return folder


def write_reward_model(folder, labels=1):
    """The same network as a classifier of sequences or, with two labels, of steps."""
    kind = "Sequence" if labels == 1 else "Token"
    write_model(folder, 2, architectures=[f"LlamaFor{kind}Classification"], id2label=dict.fromkeys(range(labels), "x"))
    head = {"score.weight": np.random.default_rng(0).normal(0, 0.3, (labels, 32)).astype(np.float32)}
    head |= {"score.bias": np.zeros(2, np.float32)} if labels == 2 else {}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    return str(folder)


def write_family(folder, model_type, **settings):
    """Any family at the same small size. The weights' names are ours; the parity tests hold them to transformers'."""
    from jaxrl_llm.models.architecture import weight_table
    from jaxrl_llm.models.hf_config import read_architecture, text_config

    config = {key: value for key, value in CONFIG.items() if key != "architectures"}
    config |= {"model_type": model_type, "head_dim": 8} | settings
    random, weights = np.random.default_rng(0), {}
    architecture = read_architecture(text_config(config))
    for weight in jax.tree.leaves(weight_table(architecture)):
        is_scale = "norm" in weight.stored_as or "scal" in weight.stored_as
        for place in np.ndindex(weight.shape[: weight.stacked]):
            drawn = random.normal(is_scale and architecture.norm != "shifted", 0.2, weight.shape[len(place) :])
            weights[weight.stored_name(*place)] = drawn.astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


@jax.jit
def run_alone(model, ids):
    """The package's own forward pass, on one sequence that has a row to itself."""
    positions = np.arange(len(ids))[None]
    return model.decoder.hidden(model.weights, ids[None], positions, np.full_like(positions, len(ids)))


def read(folder):
    return {name: w.astype(np.float64) for name, w in load_file(folder / "model.safetensors").items()}


def logits(weights, ids):
    """[len(ids), vocab] for one sequence."""
    n = len(ids)
    turn = np.exp(1j * np.arange(n)[:, None, None] * 1e4 ** -(np.arange(4) / 4))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"model.{name}.weight"]

    def project(x, name):
        return x @ weights[f"model.{name}_proj.weight"].T

    x = weights["model.embed_tokens.weight"][ids]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(h, f"{layer}.self_attn.{name}").reshape(n, -1, 8) for name in "qkv")
        q, k = ((y[..., :4] + 1j * y[..., 4:]) * turn for y in (q, k))
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k.repeat(2, 1).conj()).real / 8**0.5) * np.tri(n)
        attended = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v.repeat(2, 1))
        x = x + project(attended.reshape(n, -1), f"{layer}.self_attn.o")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = project(h, f"{layer}.mlp.gate")
        x = x + project(gate / (1 + np.exp(-gate)) * project(h, f"{layer}.mlp.up"), f"{layer}.mlp.down")
    return norm(x, "norm") @ weights["model.embed_tokens.weight"].T


def distributions(weights, prompt, response, temperature=1.0):
    """[len(response), vocab] log-probs from which each response token was to be drawn."""
    z = logits(weights, [*prompt, *response])[len(prompt) - 1 : -1] / temperature
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def truncated(log_probs, top_k=None, top_p=1.0):
    """[N, vocab] log-probs after top-k and top-p, found by sorting."""
    mass = np.zeros(log_probs.shape)
    for row, own in zip(mass, np.exp(log_probs), strict=True):
        likeliest = np.argsort(-own)[:top_k]
        before = np.cumsum(own[likeliest]) - own[likeliest]
        nucleus = likeliest[before < top_p * own[likeliest].sum()]
        row[nucleus] = own[nucleus] / own[nucleus].sum()
    return np.log(mass, out=np.full(mass.shape, -np.inf), where=mass > 0)


def logp(weights, prompt, response, temperature=1.0):
    return distributions(weights, prompt, response, temperature)[np.arange(len(response)), response]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_close(actual, expected, relative=1e-5):
    actual, expected = flat(actual), flat(expected)
    assert np.linalg.norm(expected) > 0
    assert np.linalg.norm(actual - expected) <= relative * np.linalg.norm(expected)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed(metrics):
    return [
        {k: v for k, v in line.items() if not k.startswith(("time/", "tokens_per", "compilations"))} for line in metrics
    ]


def events(folder):
    """As TensorBoard itself reads them, checksums included."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
