"""The runs of sentiment.py: SFT on reviews, pairs from its samples, then each method from the same start."""

import functools
import itertools
import json
import random
import shutil
from pathlib import Path
from typing import Any

import jaxrl_llm as jr

MODEL, CLASSIFIER = "openai-community/gpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SFT_STEPS, STEPS, EVERY, HELD_OUT = 50, 32, 8, 128
SAMPLES, GROUP, NEW_TOKENS, LEARNING_RATE = 32, 4, 12, 5e-5  # the first is a step's, for every method
COMMON = {"log": {"show_every": None}, "checkpoint": {"every": None, "keep": 1}}


@functools.cache
def classifier() -> Any:
    import transformers

    return transformers.pipeline("text-classification", CLASSIFIER, device="cpu", top_k=None, batch_size=SAMPLES)


def positive(prompts: list[str], responses: list[str]) -> list[float]:
    """The true reward: the classifier's chance that a prefix and its continuation are positive."""
    verdicts = classifier()([prompt + response for prompt, response in zip(prompts, responses, strict=True)])
    return [next(each["score"] for each in verdict if each["label"] == "POSITIVE") for verdict in verdicts]


def read_reviews(path: Path) -> list[dict[str, str]]:
    """Each review of ten words or more, cut after 2 to 8 tokens. The file has its positive ones first."""
    import transformers

    tokenizer, chance = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    texts = sorted({" ".join(line.split("\t")[2].split()) for line in path.read_text("utf-8").splitlines()})
    texts = [text for text in texts if text.isascii() and text.count(" ") >= 9]
    chance.shuffle(texts)
    cut = ((ids, chance.randint(2, 8)) for ids in tokenizer(texts)["input_ids"])
    return [{"prompt": tokenizer.decode(ids[:at]), "completion": tokenizer.decode(ids[at:])} for ids, at in cut]


def fine_tune(reviews: list[dict[str, str]], folder: Path) -> Path:
    """The model that every run starts from, and is compared with."""
    if not (model := folder / "sft/model").exists():
        data = {"train": reviews[: SFT_STEPS * SAMPLES], "chat": False}
        optimizer = {"name": "adamw", "learning_rate": {"name": "cosine_decay_schedule", "init_value": 1e-4}}
        keys = {"method": "sft", "batch_size": SAMPLES, "steps": SFT_STEPS, "output": str(model.parent)}
        jr.train(model=MODEL, data=data, optimizer=optimizer, **keys, **COMMON)
        shutil.rmtree(model.parent / "checkpoints")
    return model


def prefixes(reviews: list[dict[str, str]], seed: int) -> tuple[list[str], list[str]]:
    """A seed's own, to train and to evaluate on. None is from a review that SFT saw."""
    unseen = sorted({review["prompt"] for review in reviews[SFT_STEPS * SAMPLES :]})
    drawn = random.Random(seed).sample(unseen, HELD_OUT + STEPS * SAMPLES // GROUP)
    return drawn[HELD_OUT:], drawn[:HELD_OUT]


def pairs(start: Path, prompts: list[str], seed: int, path: Path) -> list[dict[str, str]]:
    """Four samples of each prefix make six pairs, which the classifier orders."""
    if not path.exists():
        repeated = [prompt for prompt in prompts for _ in range(GROUP)]
        sampling = {"temperature": 1.0, "max_new_tokens": NEW_TOKENS, "seed": seed}
        responses = jr.generate(jr.load(start), repeated, chat=False, **sampling)
        scored = list(zip(positive(repeated, responses), responses, strict=True))
        path.write_text(json.dumps([sorted(scored[at : at + GROUP])[::-1] for at in range(0, len(scored), GROUP)]))
    return [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for prompt, ranked in zip(prompts, json.loads(path.read_text()), strict=True)
        for (_, chosen), (_, rejected) in itertools.combinations(ranked, 2)
    ]


def train(reviews: list[dict[str, str]], start: Path, method: str, beta: float, seed: int, output: Path) -> None:
    """A run whose metrics have `eval/kl` beside `eval/reward`: the mean log-ratio of whole held-out samples."""
    (training, held_out), reference, sampled = prefixes(reviews, seed), jr.load(start), []

    def sentiment(prompts: list[str], responses: list[str], completion_ids: list[list[int]]) -> list[float]:
        sampled.extend(zip(prompts, completion_ids, strict=True))
        return positive(prompts, responses)

    def add_kl(metrics: dict[str, Any], run: jr.Run) -> None:
        if "eval/count" in metrics:
            prompts, ids = zip(*sampled[-HELD_OUT:], strict=True)
            assert set(prompts) == set(held_out)
            ours, theirs = (jr.logprobs(model, prompts, ids, chat=False)[0] for model in (run, reference))
            metrics["eval/kl"] = float((ours - theirs).sum()) / HELD_OUT

    rows, rollout = [{"prompt": prompt} for prompt in training], {"max_new_tokens": NEW_TOKENS, "group_size": GROUP}
    if method == "dpo":
        rows, rollout["group_size"] = pairs(start, training, seed, output.parent / f"pairs-{seed}.json"), None
    jr.train(
        model=str(start),
        data={"train": rows, "eval": [{"prompt": prompt} for prompt in held_out], "chat": False, "shuffle": False},
        reward=sentiment,
        method={"name": method, "beta": beta} | ({"critic": {"network": "detached"}} if method == "ppo" else {}),
        rollout=rollout,
        optimizer={"name": "adamw", "learning_rate": LEARNING_RATE, "weight_decay": 1e-4},
        passes=1,
        batch_size=len(rows) // STEPS,
        steps=STEPS,
        seed=seed,
        eval={"every": EVERY, "temperature": 1.0, "batch_size": HELD_OUT},
        callbacks=[add_kl],
        output=str(output),
        **COMMON | {"checkpoint": COMMON["checkpoint"] | {"export": False}},
    )
    shutil.rmtree(output / "checkpoints")  # 1.5 GB that nothing reads
