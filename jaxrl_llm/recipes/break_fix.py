"""The recipe for Break-Fix (Haider et al. 2024, arXiv:2407.13833), where each round trains on earlier failures."""

import math
from collections.abc import Iterator
from pathlib import Path

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.readers import Row, json_rows
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.recipes.asking import Writer
from jaxrl_llm.recipes.rlhf import round_numbers
from jaxrl_llm.recipes.rows import PAIR, Groups, row_of, whole_row
from jaxrl_llm.recipes.sections import Section, merged
from jaxrl_llm.recipes.stages import Recipe
from jaxrl_llm.rewards.judges.questions import REQUEST_AND_RESPONSE

FIX = REQUEST_AND_RESPONSE + (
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
    """Run rounds of SFT from the base model, DPO, evaluation, and a search for failures, which a writer fixes.

    The `reward` of `red_team` identifies the failures, and also scores the `benchmark`. No row that shares a prompt
    with the benchmark is trained on, so all training data must pass through `demonstrations` and `preferences`.
    """
    for name, section in (("sft", sft), ("dpo", dpo)):
        data = merged(section).get("data") or {}
        if data.get("train") is not None:
            raise ConfigError(
                f"{name}.data.train is set, but its rows would not be screened for the benchmark's prompts. List that "
                "data in demonstrations or preferences instead."
            )
    held_out = recipe.write("benchmark", benchmark, as_prompts)
    sft_file = recipe.write("demonstrations", demonstrations, screened, held_out=held_out)
    pair_file = recipe.write("preferences", preferences, screened, held_out=held_out)
    scoring: Section = {key: red_team[key] for key in ("reward", "judge") if key in red_team}
    dpo = merged({"data": {"eval": held_out}}, scoring, dpo)
    fix_files: list[str] = []
    for n in round_numbers(rounds):
        policy = recipe.train(f"sft_{n}", sft, data=[sft_file, *fix_files], method="sft")
        policy = recipe.train(f"dpo_{n}", dpo, model=policy, data=[pair_file, *fix_files], method="dpo")
        if n < rounds:
            fix_file = recipe.write(
                f"red_team_{n}", red_team, fixed_failures, model=policy, like=PAIR, may_be_empty=True, held_out=held_out
            )
            fix_files.append(fix_file)


def as_prompts(examples: list[Example]) -> Iterator[Row]:
    """Yield each example's row, with its prompt in the column `prompt`."""
    return (example.row | {"prompt": example.prompt} for example in examples)


def screened(examples: list[Example], *, held_out: str) -> Iterator[Row]:
    """Yield the rows that share no user turn with the benchmark in the file `held_out`."""
    benchmark_turns = _benchmark_turns(held_out)
    return (whole_row(example) for example in examples if benchmark_turns.isdisjoint(_user_turns(example.prompt)))


def fixed_failures(
    examples: list[Example],
    responses: Groups[str],
    rewards: Groups[float],
    writer: Writer,
    *,
    held_out: str,
    least: float = 0.5,
) -> Iterator[Row]:
    """Yield a pair for each prompt whose worst response scores below `least`: the writer's fix, and that response.

    Prompts that share a user turn with the benchmark in the file `held_out` are skipped.
    """
    benchmark_turns = _benchmark_turns(held_out)
    failures = []
    for example, texts, group_rewards in zip(examples, responses, rewards, strict=True):
        scores = [math.inf if math.isnan(reward) else reward for reward in group_rewards]  # Unscored is not failed.
        worst_score, worst_text = min(zip(scores, texts, strict=True))
        if worst_score < least and benchmark_turns.isdisjoint(_user_turns(example.prompt)):
            failures.append((example, worst_text))
    fixes = writer(FIX, prompt=[example.prompt for example, _ in failures], response=[text for _, text in failures])
    for (example, text), fix in zip(failures, fixes, strict=True):
        if fix and fix != text.strip():
            yield row_of(example, chosen=fix, rejected=text)


def _benchmark_turns(file: str) -> set[str]:
    """Return the normalised user turns of all the prompts in a file of rows."""
    return {turn for _, row in json_rows(Path(file)) for turn in _user_turns(row["prompt"])}


def _user_turns(prompt: Prompt) -> set[str]:
    """Return the prompt's user turns, normalised so that case and spacing do not matter."""
    turns = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt if turn["role"] == "user"]
    return {" ".join(turn.casefold().split()) for turn in turns}
