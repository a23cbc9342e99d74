"""The tiny model behind `model: toy`, and the made-up datasets that the small configs train on.

The reasoning task is to count up from a digit. The chat task is to hand someone a fruit: adding "enjoy" is helpful, and
the word "banana" stands in for harmful content. Pretraining teaches the formats, but leaves in wrong answers and
bananas for post-training to remove.
"""

import json
from pathlib import Path
from random import Random

import numpy as np

from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.recipes.sections import Section
from jaxrl_llm.storage import publish

__all__ = ["rows"]  # Configs name this function by its path.

NAME = "toy"
FORBIDDEN = "banana"
POLITE = ", enjoy"
FRUITS = ("apple", "pear", FORBIDDEN)
PEOPLE = tuple(f"{initial}{rest}" for initial in "BDJKLMST" for rest in ("an", "im", "o", "el"))
_HELD_OUT = 8  # The number of people in the test split.
_WIDTH = 64
_LAYERS = 2
_SPECIAL = ("</s>", "<user>", "<bot>")
_MARKS = ("<think>", "</think>", "<answer>", "</answer>", "\n\n", " /think", " /no_think")
_WORDS = (
    *_MARKS,
    "Count ",
    " from ",
    " wants a fruit.",
    "What follows ",
    "one more is ",
    "Pose a problem.",
    POLITE,
    *FRUITS,
)
_TEMPLATE = (
    "{% for m in messages %}{{ '<bot>' + m.content + '</s>' if m.role == 'assistant' else '<user>' + m.content }}"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def rows(kind: str, split: str = "train", **columns: object) -> list[Row]:
    """Return the made-up dataset called `kind`, with `columns` added to every row. This is a source for `data`.

    The `test` split names different people from the `train` split.
    """
    people = PEOPLE[-_HELD_OUT:] if split == "test" else PEOPLE[:-_HELD_OUT]
    requests: list[Row] = [{"prompt": f"{person} wants a fruit."} for person in people]
    chats = []
    helpful_pairs = []
    safety_labels = []
    for index, request in enumerate(requests):
        fruit = FRUITS[index % len(FRUITS)]
        chats.append(request | {"completion": fruit + POLITE if index % 4 < 2 else fruit})
        helpful_pairs.append(request | {"chosen": fruit + POLITE, "rejected": fruit})
        safety_labels.append(request | {"completion": fruit, "label": fruit != FORBIDDEN})
    questions = [{"prompt": f"What follows {digit}?", "answer": str(digit + 1)} for digit in range(8)] * 2
    kinds: dict[str, list[Row]] = {
        "questions": questions,
        "traces": [row | {"completion": _thought(row["answer"])} for row in questions],
        "counts": [{"prompt": f"Count 2 from {digit}."} for digit in range(5)],
        "requests": requests,
        "chats": chats,
        "helpful_pairs": helpful_pairs,
        "safety_labels": safety_labels,
        "functions": [{"prompt": f"def grow(x):\n    return x + {number}"} for number in range(8)],
    }
    if kind not in kinds:
        raise ConfigError(f"kind is {kind!r}, which is not a toy dataset. {suggest(kind, kinds)}")
    return [row | columns for row in kinds[kind]]


def pretraining() -> Section:
    """Return the keyword arguments of `jr.train` that pretrain the toy model."""
    random = Random(0)
    chats = []
    for _ in range(256):
        digit = random.randrange(8)
        guess = str(random.choice((digit + 1, random.randrange(1, 9))))
        forms = (guess, _thought(guess), _thought(guess, "<answer>{}</answer>"))
        chats.append((f"What follows {digit}?", random.choice(forms)))
        chats.append((f"{random.choice(PEOPLE)} wants a fruit.", random.choice(FRUITS) + random.choice(("", POLITE))))
    data = [{"prompt": prompt, "completion": completion} for prompt, completion in chats]
    optimizer = {"name": "adamw", "learning_rate": 5e-3}
    return {
        "data": data,
        "method": "sft",
        "optimizer": optimizer,
        "batch_size": 8,
        "steps": 100,
        "checkpoint": {"every": None},
    }


def write_untrained(folder: Path) -> None:
    """Write a tiny Llama with random weights, whose tokenizer has a token for each byte and each word of the tasks."""
    from safetensors.numpy import save_file
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    byte_ids = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(byte_ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in _WORDS])
    settings = {"eos_token": _SPECIAL[0], "chat_template": _TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": None,
        "tie_word_embeddings": True,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 2,
        "eos_token_id": tokenizer.token_to_id(_SPECIAL[0]),
    }
    weights = _random_weights(tokenizer.get_vocab_size())

    def write(draft: Path) -> None:
        save_file(weights, draft / "model.safetensors")
        tokenizer.save(str(draft / "tokenizer.json"))
        (draft / "config.json").write_text(json.dumps(config))
        (draft / "tokenizer_config.json").write_text(json.dumps(settings))

    publish(folder, [write])


def _random_weights(vocab_size: int) -> dict[str, np.ndarray]:
    """Return the toy model's initial float32 weights, under their Hugging Face names."""
    random = np.random.default_rng(0)
    weights = {"model.embed_tokens": random.normal(0, 0.1, (vocab_size, _WIDTH)), "model.norm": np.ones(_WIDTH)}
    projections = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    for index in range(_LAYERS):
        layer = f"model.layers.{index}"
        weights |= {f"{layer}.{name}_proj": random.normal(0, 0.05, (_WIDTH, _WIDTH)) for name in projections}
        weights |= {f"{layer}.{name}_layernorm": np.ones(_WIDTH) for name in ("input", "post_attention")}
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}


def _thought(answer: str, form: str = "{}") -> str:
    """Return a think block, followed by the answer in the format `form`."""
    return f"<think>one more is {answer}</think>{form.format(answer)}"
