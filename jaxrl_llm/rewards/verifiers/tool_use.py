"""Rewards that read an episode's turns and calls."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.verifiers.answer_matching import words
from jaxrl_llm.rewards.verifiers.answers import gold_texts

if TYPE_CHECKING:
    from jaxrl_llm.environments import Episode

_CITATION = re.compile(r"\[(\d+(?:\s*,\s*\d+)*)\]")
_SOURCE = re.compile(r"^\[(\d+)\]", re.MULTILINE)


@traits(finds_own_text=True)
def turn_rewards(response_steps: list[list[str]], episodes: "list[Episode]") -> list[list[float]]:
    """What the environment gave each turn, or 0. A run adds it to its rewards, unless it is listed already."""
    return [[turn.reward or 0.0 for turn in episode.turns] for episode in episodes]


def _check_prices(price: float, prices: Any, free: int) -> None:
    every = [price, free, *(prices.values() if isinstance(prices, Mapping) else [] if prices is None else [None])]
    if not all(isinstance(number, int | float) and number >= 0 for number in every):
        raise ConfigError("tool_cost needs price, free and each of prices, as in {search: 0.1}, to be 0 or more.")


@traits(finds_own_text=True, check=_check_prices)
def tool_cost(
    response_steps: list[list[str]],
    episodes: "list[Episode]",
    *,
    price: float = 0.05,
    prices: dict[str, float] | None = None,
    free: int = 0,
) -> list[list[float]]:
    """Minus the price of each call after the first `free`, on the turn that made it. A malformed call costs too.

    `prices` gives some tools prices of their own, by name.
    """

    def charged(episode: "Episode") -> list[float]:
        costs = iter([(prices or {}).get(call.name, price) * (n >= free) for n, call in enumerate(episode.calls)])
        return [-sum((next(costs) for _ in turn.calls), 0.0) for turn in episode.turns]

    return list(map(charged, episodes))


@traits(finds_own_text=True)
def cited_sources(responses: list[str], episodes: "list[Episode]", answer: list[Any] | None = None) -> Noted:
    """The share of the response's distinct citations, such as [12], that hold. With none it is 0.

    One holds if a tool showed the policy a passage that starts a line with that number and, where the row has an
    `answer`, that passage has it. So citing all that was retrieved does not pay.
    """

    def score(response: str, episode: "Episode", gold: Any) -> tuple[float, str]:
        cited = {number.strip() for found in _CITATION.findall(response) for number in found.split(",")}
        if not cited:
            return 0.0, "no_citation"
        golds, shown = [f" {words(text)} " for text in gold_texts(gold)], _shown(episode)
        holding = {number for number, text in shown if not golds or any(g in f" {words(text)} " for g in golds)}
        return len(cited & holding) / len(cited), "not_retrieved" if cited - {number for number, _ in shown} else ""

    return Noted(map(score, responses, episodes, answer or [None] * len(responses)))


def _shown(episode: "Episode") -> list[tuple[str, str]]:
    """Numbered passages. A result may have been cut short, or have come too late to be read."""
    results = ((call.result, str(t.observation)) for t in episode.turns for call in t.calls if not call.failed)
    split = ((_SOURCE.split(result), seen) for result, seen in results)
    return [
        (n, text) for parts, seen in split for n, text in zip(parts[1::2], parts[2::2], strict=True) if f"[{n}]" in seen
    ]
