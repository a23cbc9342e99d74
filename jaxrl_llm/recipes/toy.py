"""`model: toy`, and the made-up world of the small configs.

Its reasoning is counting on from a digit. Its chat is handing someone a fruit: it is helpful to add "enjoy", and the
stand-in for harm is the word "banana". Pretraining teaches the forms, with wrong answers and bananas left in.
"""

import json
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.storage import publish

__all__ = ["rows"]  # which configs name

NAME, FORBIDDEN, POLITE = "toy", "banana", ", enjoy"
FRUITS = ("apple", "pear", FORBIDDEN)
PEOPLE = tuple(f"{initial}{rest}" for initial in "BDJKLMST" for rest in ("an", "im", "o", "el"))
_HELD_OUT = 8  # people
_WIDTH, _LAYERS = 64, 2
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


def rows(kind: str, split: str = "train", **columns: Any) -> list[Row]:
    """A source for `data`, with any `columns` on every row. The `test` split has other people than `train`."""
    people = PEOPLE[-_HELD_OUT:] if split == "test" else PEOPLE[:-_HELD_OUT]
    asked = [({"prompt": f"{person} wants a fruit."}, FRUITS[n % 3], FRUITS[n % 2]) for n, person in enumerate(people)]
    questions = [{"prompt": f"What follows {digit}?", "answer": str(digit + 1)} for digit in range(8)] * 2
    kinds: dict[str, list[Row]] = {
        "questions": questions,
        "traces": [row | {"completion": _thought(row["answer"])} for row in questions],
        "counts": [{"prompt": f"Count 2 from {digit}."} for digit in range(5)],
        "requests": [row for row, _, _ in asked],
        "chats": [row | {"completion": fruit + POLITE * (n % 4 < 2)} for n, (row, fruit, _) in enumerate(asked)],
        "helpful_pairs": [row | {"chosen": fruit + POLITE, "rejected": fruit} for row, fruit, _ in asked],
        "safety_labels": [row | {"completion": fruit, "label": fruit != FORBIDDEN} for row, fruit, _ in asked],
        "functions": [{"prompt": f"def grow(x):\n    return x + {number}"} for number in range(8)],
    }
    if kind not in kinds:
        raise ConfigError(f"kind is {kind!r}. {suggest(kind, kinds)}")
    return [row | columns for row in kinds[kind]]


def pretraining() -> dict[str, Any]:
    """Keywords for `jr.train`."""
    random, chats = Random(0), []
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
    """A Llama with random weights, and a token for each byte and each word of this world."""
    from safetensors.numpy import save_file
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in _WORDS])
    settings = {"eos_token": _SPECIAL[0], "chat_template": _TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    size, random = tokenizer.get_vocab_size(), np.random.default_rng(0)
    config = {"model_type": "llama", "vocab_size": size, "bos_token_id": None, "tie_word_embeddings": True}
    config |= {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": _LAYERS}
    config |= {"num_attention_heads": 2, "eos_token_id": tokenizer.token_to_id(_SPECIAL[0])}
    weights = {"model.embed_tokens": random.normal(0, 0.1, (size, _WIDTH)), "model.norm": np.ones(_WIDTH)}
    products = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    for layer in (f"model.layers.{number}" for number in range(_LAYERS)):
        weights |= {f"{layer}.{name}_proj": random.normal(0, 0.05, (_WIDTH, _WIDTH)) for name in products}
        weights |= {f"{layer}.{name}_layernorm": np.ones(_WIDTH) for name in ("input", "post_attention")}

    def write(draft: Path) -> None:
        save_file({f"{name}.weight": w.astype(np.float32) for name, w in weights.items()}, draft / "model.safetensors")
        tokenizer.save(str(draft / "tokenizer.json"))
        (draft / "config.json").write_text(json.dumps(config))
        (draft / "tokenizer_config.json").write_text(json.dumps(settings))

    publish(folder, [write])


def _thought(answer: str, form: str = "{}") -> str:
    return f"<think>one more is {answer}</think>{form.format(answer)}"
