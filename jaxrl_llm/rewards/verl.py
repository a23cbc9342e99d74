"""Running a reward function that was written for verl, which takes other arguments than ours."""

import asyncio
import inspect
from collections.abc import Mapping
from typing import Any

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import Part, call, name_of, parameters, required

# What verl passes for one response, and what its batch manager calls the lists of these.
_PLURALS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
Column = list[Any] | None


def adapted(function: Part) -> Part:
    """Return a function that names `solution_str` or `solution_strs` as a reward of ours, and any other unchanged."""
    names = parameters(function)
    if "solution_str" not in names and "solution_strs" not in names:
        return function
    batched = "solution_strs" in names
    passed = list(_PLURALS.values() if batched else _PLURALS)
    if unknown := [name for name in required(function) if name not in passed]:
        raise ConfigError(
            f"Reward {name_of(function)} takes {unknown[0]!r}, but a function in verl's form is passed only "
            f"{', '.join(passed)}. Correct the name, or set it in the reward's entry."
        )

    def reward(
        responses: list[str],
        data_source: Column = None,
        reward_model: Column = None,
        ground_truth: Column = None,
        extra_info: Column = None,
    ) -> Any:
        nothing = [None] * len(responses)
        lists = {
            "data_source": data_source or nothing,
            "solution_str": responses,
            "ground_truth": list(map(_ground_truth, reward_model or nothing, ground_truth or nothing)),
            "extra_info": [{"num_turns": None} | dict(info or {}) for info in extra_info or nothing],
        }
        if batched:
            return call(function, {_PLURALS[name]: values for name, values in lists.items()})
        results = [call(function, dict(zip(lists, row, strict=True))) for row in zip(*lists.values(), strict=True)]
        return _gathered(results) if any(map(inspect.iscoroutine, results)) else results

    def check(reward_model: Column, ground_truth: Column) -> None:
        reads_truth = {"ground_truth", "ground_truths"} & set(required(function))
        in_rules = any(isinstance(rule, Mapping) and "ground_truth" in rule for rule in reward_model or ())
        if reads_truth and not in_rules and ground_truth is None:
            raise ConfigError(
                f"Reward {name_of(function)} takes verl's ground_truth, but the data has no column 'reward_model' "
                "with that key, and no column 'ground_truth'. data.rename gives a column another name."
            )

    reward.__name__ = name_of(function)
    vars(reward).update(check=check)
    return reward


def _ground_truth(rule: Any, own_column: Any) -> Any:
    return rule.get("ground_truth", own_column) if isinstance(rule, Mapping) else own_column


async def _gathered(coroutines: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*coroutines))
