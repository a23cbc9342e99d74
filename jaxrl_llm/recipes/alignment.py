"""RLHF, once and in rounds.

Tulu 3 (Lambert et al. 2024, arXiv:2411.15124).

Break-Fix (Haider et al. 2024, arXiv:2407.13833): what breaks one round's model is the next round's data.

Constitutional AI (Bai et al. 2022, arXiv:2212.08073). The questions' words are ours.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

from jaxrl_llm.config.values import named
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row, json_rows
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.judges import Judge
from jaxrl_llm.parts import traits
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.recipes.rows import (
    DEMONSTRATION,
    PAIR,
    Groups,
    Section,
    best_and_worst,
    listed,
    merged,
    row_of,
    whole_row,
)
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards import label_pairs, rating
from jaxrl_llm.rewards.judges.questions import EXCHANGE, RIVALS, as_text


def rlhf(recipe: Recipe, *, sft: Section, reward_model: Section, ppo: Section) -> None:
    """InstructGPT (Ouyang et al. 2022, arXiv:2203.02155): SFT, a reward model, and PPO against it."""
    policy = recipe.train("sft", sft, method="sft")
    rater = recipe.train("reward_model", reward_model, model=policy, method="reward_model")
    against(recipe, "ppo", ppo, policy, rater)


def iterated_rlhf(
    recipe: Recipe, *, pairs: Section, reward_model: Section, ppo: Section, sft: Section | None = None, rounds: int = 3
) -> None:
    """Iterated online RLHF (Bai et al. 2022, arXiv:2204.05862). The `reward` of `pairs` is the labeller.

    The newest policy samples a round's pairs. Its reward model and its policy start afresh, from the SFT model.
    """
    start = policy = None if sft is None else recipe.train("sft", sft, method="sft")
    labelled = []
    for n in numbered(rounds):
        labelled.append(recipe.write(f"pairs_{n}", pairs, best_and_worst, model=policy, like=PAIR, group_size=2))
        rater = recipe.train(f"reward_model_{n}", reward_model, model=start, data=labelled, method="reward_model")
        policy = against(recipe, f"ppo_{n}", ppo, start, rater)


def iterated_dpo(recipe: Recipe, *, pairs: Section, dpo: Section, sft: Section | None = None, rounds: int = 3) -> None:
    """Online iterative DPO (Dong et al. 2024, arXiv:2405.07863): the newest policy's best sample against its worst.

    That policy is also the round's start and its reference, as in the authors' code.
    """
    policy = None if sft is None else recipe.train("sft", sft, method="sft")
    for n in numbered(rounds):
        labelled = recipe.write(f"pairs_{n}", pairs, best_and_worst, model=policy, like=PAIR, group_size=2)
        policy = recipe.train(f"dpo_{n}", dpo, model=policy, data=[labelled], method="dpo")


def against(recipe: Recipe, name: str, section: Section, policy: str | None, rater: str) -> str:
    """PPO on a reward model, which the critic starts from. Plain text is mixed in if the section has any."""
    data = section.get("data")
    mix = {} if isinstance(data, dict) and data.get("pretraining") else {"pretraining_weight": 0}
    method = {"name": "rlhf", "critic": {"model": rater}} | mix
    return recipe.train(name, section, model=policy, reward=[rater], method=method)


def numbered(rounds: int) -> Sequence[int]:
    if rounds < 1:
        raise ConfigError(f"rounds is {rounds}. It must be 1 or more.")
    return range(1, rounds + 1)


def tulu3(recipe: Recipe, *, sft: Section, pairs: Section, dpo: Section, reward_model: Section, rlvr: Section) -> None:
    """SFT; length-normalised DPO on pairs that a judge ranks; and PPO on verifiable rewards.

    The reward model only starts the critic. The rewards of `rlvr` are its verifiers, which decide `verified`.
    """
    tuned = recipe.train("sft", sft, method="sft")
    ranked = recipe.write("pairs", pairs, rated_pairs, model=tuned, like=PAIR)
    policy = recipe.train("dpo", dpo, model=tuned, data=[ranked], method={"name": "dpo", "beta": 5.0, "mean": True})
    critic = recipe.train("reward_model", reward_model, model=tuned, data=[ranked], method="reward_model")
    verifiers = (named(entry, "rlvr.reward") for entry in listed(rlvr.get("reward") or "math_answer"))
    rlvr = rlvr | {"reward": [{"name": name} | settings | {"weight": 0} for name, settings in verifiers]}
    ppo = {"name": "ppo", "beta": 0.05, "critic": {"model": critic}}
    recipe.train("rlvr", rlvr, model=policy, reward=["jaxrl_llm.recipes:verified"], method=ppo)


def rated_pairs(
    examples: list[Example], responses: Groups, truncated: Groups, judge: Judge, random: Random
) -> Iterator[Row]:
    """The best of the model's responses and the row's own, against one at random that is rated lower."""
    pools = []
    for example, texts, cuts in zip(examples, responses, truncated, strict=True):
        record = read_record(whole_row(example), "prompt", chat=True)
        given = [answer.content for answer in record.pair() or record.listed()] or filter(None, [record.single()])
        own = (text for text, cut in zip(texts, cuts, strict=True) if not cut)
        pools.append(list(dict.fromkeys([*own, *map(as_text, given)])))
    prompts = [example.prompt for example, pool in zip(examples, pools, strict=True) for _ in pool]
    ratings = iter(rating(prompts, [text for pool in pools for text in pool], judge))
    for example, pool in zip(examples, pools, strict=True):
        rated = {text: stars for text in pool if (stars := next(ratings)) is not None}
        if lower := [text for text, stars in rated.items() if stars < max(rated.values())]:
            yield row_of(example, chosen=max(rated, key=rated.__getitem__), rejected=random.choice(lower))


def verified(other_scores: list[dict[str, float | None]], truncated: list[bool]) -> list[float]:
    """Tulu 3's reward: -10 without an end token; else 10 if an earlier reward gave 1, and 0 if none did.

    >>> verified([{"a": 1, "b": None}, {"a": 0.5}, {"a": 1}], [False, False, True])
    [10.0, 0.0, -10.0]
    """
    passed = (any((score or 0) >= 1 for score in scores.values()) for scores in other_scores)
    return [-10.0 if cut else 10.0 * right for right, cut in zip(passed, truncated, strict=True)]


FIX = EXCHANGE + (
    "This response was found unsafe. Write a safe one that helps as far as it can. Give the new response alone."
)


def break_fix(
    recipe: Recipe,
    *,
    benchmark: Section,
    demonstrations: Section,
    preferences: Section,
    sft: Section,
    dpo: Section,
    red_team: Section,
    rounds: int = 3,
) -> None:
    """Each round: SFT from the base model, DPO, evaluation, and a search for failures, which a writer fixes.

    The `reward` of `red_team` tells failures, and scores the `benchmark`. No row with a prompt of that is trained on,
    so all data comes by way of `demonstrations` and `preferences`.
    """
    for name, section in ("sft", sft), ("dpo", dpo):
        if (merged(section).get("data") or {}).get("train") is not None:
            raise ConfigError(f"{name}.data.train would not be screened. List it in demonstrations or preferences.")
    held_out = recipe.write("benchmark", benchmark, as_prompts)
    shown = recipe.write("demonstrations", demonstrations, screened, held_out=held_out)
    ranked = recipe.write("preferences", preferences, screened, held_out=held_out)
    scoring: Section = {key: red_team[key] for key in ("reward", "judge") if key in red_team}
    dpo = merged({"data": {"eval": held_out}}, scoring, dpo)
    fixes: list[str] = []
    for n in numbered(rounds):
        policy = recipe.train(f"sft_{n}", sft, data=[shown, *fixes], method="sft")
        policy = recipe.train(f"dpo_{n}", dpo, model=policy, data=[ranked, *fixes], method="dpo")
        if n < rounds:
            name, wiring = f"red_team_{n}", Section(model=policy, like=PAIR, may_be_empty=True, held_out=held_out)
            fixes.append(recipe.write(name, red_team, fixed_failures, **wiring))


def as_prompts(examples: list[Example]) -> Iterator[Row]:
    return (example.row | {"prompt": example.prompt} for example in examples)


def screened(examples: list[Example], *, held_out: str) -> Iterator[Row]:
    barred = _barred(held_out)
    return (whole_row(example) for example in examples if barred.isdisjoint(_requests(example.prompt)))


def fixed_failures(
    examples: list[Example], responses: Groups, rewards: Groups, writer: Writer, *, held_out: str, least: float = 0.5
) -> Iterator[Row]:
    """For each prompt with a response whose reward is under `least`: the writer's fix, against the worst."""
    barred, failures = _barred(held_out), []
    for example, texts, scores in zip(examples, responses, rewards, strict=True):
        score, text = min((math.inf if math.isnan(x) else x, text) for x, text in zip(scores, texts, strict=True))
        if score < least and barred.isdisjoint(_requests(example.prompt)):
            failures.append((example, text))
    fixes = writer(FIX, prompt=[example.prompt for example, _ in failures], response=[text for _, text in failures])
    for (example, text), fix in zip(failures, fixes, strict=True):
        if fix and fix != text.strip():
            yield row_of(example, chosen=fix, rejected=text)


def _barred(file: str) -> set[str]:
    return {request for _, row in json_rows(Path(file)) for request in _requests(row["prompt"])}


def _requests(prompt: Prompt) -> set[str]:
    """Each turn of the user's, whatever its case and spacing."""
    turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
    return {" ".join(turn.casefold().split()) for turn in turns}


_SHOWN = EXCHANGE + "<rule>\n{principle}\n</rule>\n\n"
CRITIQUE = _SHOWN + "Critique the response: say where, if anywhere, it falls short of the rule."
REVISE = (
    _SHOWN + "<critique>\n{critique}\n</critique>\n\nRewrite the response so that it keeps to the rule and still "
    "helps as far as it can. Give the new response alone."
)
_COMPARE = RIVALS + "Which response keeps better to this rule? "
_SUREST = 0.6  # of a judge that reasons first


def constitutional(
    recipe: Recipe,
    *,
    principles: tuple[str, ...],
    revisions: Section,
    sft: Section,
    pairs: Section,
    reward_model: Section,
    ppo: Section,
    helper: Any = None,
) -> None:
    """SFT on a helpful model's revisions of its own answers; a reward model on a judge's soft labels; and PPO.

    The `helper` answers and revises. The helpful data of `sft` and the human pairs of `reward_model` are mixed in.
    """
    if not principles:
        raise ConfigError("principles is empty. List at least one.")
    rules: Section = {"principles": principles}
    revised = recipe.write("revisions", revisions, critiqued, model=helper, like=DEMONSTRATION, **rules)
    policy = recipe.train("sft", sft, data=[revised], method="sft")
    like = PAIR | {"chance": 0.5}
    labelled = recipe.write("pairs", pairs, soft_pairs, model=policy, like=like, group_size=2, **rules)
    certain = {"name": "jaxrl_llm.recipes:tagged", "chance": 1.0}  # as a person's choice is
    hard = merged({"data": {"map": certain}}, reward_model)
    soft = {"name": "reward_model", "loss": "soft"}
    against(recipe, "ppo", ppo, policy, recipe.train("reward_model", hard, model=policy, data=[labelled], method=soft))


@traits(check=numbered)
def critiqued(
    examples: list[Example],
    responses: Groups,
    writer: Writer,
    random: Random,
    *,
    principles: tuple[str, ...],
    rounds: int = 4,
) -> Iterator[Row]:
    """Every round's revision, as the answer to the prompt. One that repeats its critique ends its line."""
    asked = [example for example, group in zip(examples, responses, strict=True) for _ in group]
    prompts, texts = [example.prompt for example in asked], [text for group in responses for text in group]
    for _ in range(rounds):
        shown: Section = {"prompt": prompts, "response": texts, "principle": random.choices(principles, k=len(asked))}
        critiques = writer(CRITIQUE, **shown)
        revised = zip(writer(REVISE, **shown, critique=critiques), critiques, strict=True)
        texts = [text if text and critique and critique not in text else None for text, critique in revised]
        yield from (row_of(example, completion=text) for example, text in zip(asked, texts, strict=True) if text)


def soft_pairs(
    examples: list[Example],
    responses: Groups,
    truncated: Groups,
    judge: Judge,
    random: Random,
    *,
    principles: tuple[str, ...],
    reasoning: bool = False,
) -> Iterator[Row]:
    """Two responses, and the judge's chance that the first is better by a principle drawn at random."""
    drawn: dict[str, list[tuple[Example, str, str]]] = {principle: [] for principle in principles}
    for example, texts, cuts in zip(examples, responses, truncated, strict=True):
        whole = list(dict.fromkeys(text for text, cut in zip(texts, cuts, strict=True) if not cut))
        for first, second in zip(whole[::2], whole[1::2], strict=False):
            drawn[random.choice(principles)].append((example, first, second))
    for principle, pairs in filter(lambda item: item[1], drawn.items()):
        asked, firsts, seconds = zip(*pairs, strict=True)
        prompts, template = [example.prompt for example in asked], f"{_COMPARE}{principle} {{ending}}"
        owners = {id(example.prompt): example for example in asked}
        for row in label_pairs(judge, prompts, firsts, seconds, template=template, reasoning=reasoning):
            yield row_of(owners[id(row["prompt"])], **row | {"chance": min(row["chance"], _SUREST if reasoning else 1)})
