"""What a model computes: its sizes, and the choices in which the families differ.

Every weight of an architecture: its shape, its logical axes, and its name in Hugging Face's files.
"""

import dataclasses
import functools
import re
from typing import Any

from jaxrl_llm.models.rope import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dimensions:
    """What the loop and the sampler need to know of any model."""

    vocab: int
    width: int
    mlp: int  # of one expert, where there are experts
    heads: int
    kv_heads: int
    head_size: int
    context: int
    windows: tuple[int | None, ...]  # per layer, how many tokens a query sees, itself included; None for all
    attention_cap: float | None = None
    experts: int = 0
    active_experts: int = 0  # per token

    @property
    def layers(self) -> int:
        return len(self.windows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(Dimensions):
    family: str  # a model_type of transformers
    activation: str
    attention_scale: float
    norm_eps: float
    tied: bool
    ropes: tuple[Rope, ...] = dataclasses.field(repr=False)  # per layer; none where positions are learned
    biased: tuple[str, ...] = ()  # the projections that add a bias
    norm: str = "rms"  # "shifted" scales by 1 + weight; "layer" also centres, and adds a bias
    embed_scale: float = 1.0
    logit_cap: float | None = None
    normalise_gates: bool = False  # whether a token's weights on its experts sum to 1


Table = dict[str, Any]  # a pytree like the parameters', of `Weight`
JOINED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}  # products that a layer also takes as one

_BEFORE = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_AFTER = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
_AROUND = _BEFORE | _AFTER | {"mlp_norm": "pre_feedforward_layernorm"}
_NORMS = {
    "gemma2": _AROUND,
    "gemma3_text": _AROUND,
    "olmo2": _AFTER,
    "gpt2": {"attention_norm": "ln_1", "mlp_norm": "ln_2"},
}


@dataclasses.dataclass(frozen=True)
class Weight:
    """One parameter. Each {} in its stored name is a leading axis: the layer, then the expert."""

    stored_as: str
    shape: tuple[int, ...]
    axes: str
    transposed: bool = False  # in the file

    @property
    def stacked(self) -> int:
        return self.stored_as.count("{}")

    @property
    def is_matrix(self) -> bool:
        """Vectors stay in float32 whatever the precision."""
        return len(self.shape) - self.stacked > 1

    def last_axes(self, count: int) -> str:
        """Those of the whole weight or, with one fewer, of a layer of it."""
        return " ".join(self.axes.split()[len(self.shape) - count :])


@functools.cache
def weight_table(a: Architecture) -> Table:
    """Matrices are [out, in]."""
    gpt2 = a.family == "gpt2"
    embed = Weight("transformer.wte.weight" if gpt2 else "model.embed_tokens.weight", (a.vocab, a.width), "vocab embed")
    table = {"embed": embed} | _norm(a, "norm", "transformer.ln_f" if gpt2 else "model.norm", a.width)
    if not a.tied:
        table["head"] = dataclasses.replace(embed, stored_as="lm_head.weight")
    if gpt2:
        table["positions"] = Weight("transformer.wpe.weight", (a.context, a.width), "_ embed")
    stem = "transformer.h.{}." if gpt2 else "model.layers.{}."
    return table | {
        "layers": {
            name: Weight(stem + w.stored_as, (a.layers, *w.shape), f"_ {w.axes}", w.transposed)
            for name, w in _layer(a).items()
        }
    }


def canonical(name: str, family: str) -> str | None:
    """The table's spelling of a name in a file, or None for what is no weight of the language model."""
    if re.search(r"rotary|\.attn\.(masked_)?bias$|vision_tower\.|multi_modal_projector\.", name):
        return None
    if family == "gpt2" and not re.match(r"(target_)?(transformer|score|classifier|\w+_head)\.", name):
        return f"transformer.{name}"
    return name.replace("language_model.", "")  # Gemma 3 with its vision tower


def _layer(a: Architecture) -> dict[str, Weight]:
    queries, keys = a.heads * a.head_size, a.kv_heads * a.head_size
    table: dict[str, Weight] = {}
    for name, module in _NORMS.get(a.family, _BEFORE).items():
        table |= _norm(a, name, module, a.width)
    if a.family in ("qwen3", "qwen3_moe", "gemma3_text", "olmo2"):
        for name, size in (("q_norm", queries), ("k_norm", keys)):  # OLMo 2 norms all heads together
            table |= _norm(a, name, f"self_attn.{name}", size if a.family == "olmo2" else a.head_size)
    products = {
        "q": ("self_attn.q_proj", (queries, a.width), "heads embed"),
        "k": ("self_attn.k_proj", (keys, a.width), "heads embed"),
        "v": ("self_attn.v_proj", (keys, a.width), "heads embed"),
        "o": ("self_attn.o_proj", (a.width, queries), "embed heads"),
        "gate": ("mlp.gate_proj", (a.mlp, a.width), "mlp embed"),
        "up": ("mlp.up_proj", (a.mlp, a.width), "mlp embed"),
        "down": ("mlp.down_proj", (a.width, a.mlp), "embed mlp"),
    }
    if a.family == "gpt2":
        renamed = {"o": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
        products = {name: (module, *products[name][1:]) for name, module in renamed.items()}
        products["qkv"] = ("attn.c_attn", (3 * queries, a.width), "heads embed")
    if a.experts:
        table["router"] = Weight("mlp.gate.weight", (a.experts, a.width), "_ embed")
        for name in ("gate", "up", "down"):
            _, shape, axes = products.pop(name)
            stored = f"mlp.experts.{{}}.{name}_proj.weight"
            table[f"expert_{name}"] = Weight(stored, (a.experts, *shape), f"experts {axes}")
    for name, (module, shape, axes) in products.items():
        table[name] = Weight(f"{module}.weight", shape, axes, transposed=a.family == "gpt2")
        if name in a.biased:
            table[f"{name}_bias"] = Weight(f"{module}.bias", shape[:1], "_")
    return table


def _norm(a: Architecture, name: str, module: str, size: int) -> dict[str, Weight]:
    scale = {name: Weight(f"{module}.weight", (size,), "_")}
    return scale | {f"{name}_bias": Weight(f"{module}.bias", (size,), "_")} if a.norm == "layer" else scale
