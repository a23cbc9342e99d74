"""Rewards for multi-turn episodes, which read the turns and the tool calls that a rollout recorded."""

import re
from collections.abc import Mapping, Sequence

from jaxrl_llm.data.transcripts import Episode
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.verifiers.answer_matching import words
from jaxrl_llm.rewards.verifiers.answers import gold_texts

_CITATION = re.compile(r"\[(\d+(?:\s*,\s*\d+)*)\]")
_PASSAGE_NUMBER = re.compile(r"^\[(\d+)\]", re.MULTILINE)


@traits(finds_own_text=True)
def turn_rewards(response_steps: list[list[str]], episodes: list[Episode]) -> list[list[float]]:
    """Return the reward that the environment gave each turn, or 0 where it gave none.

    A run adds this reward to its own, unless the config lists it already.
    """
    return [[turn.reward or 0.0 for turn in episode.turns] for episode in episodes]


def _check_prices(price: object, prices: object, free: object) -> None:
    if prices is not None and not isinstance(prices, Mapping):
        raise ConfigError(
            f"tool_cost's prices is {prices!r}, which is not a mapping. Map each tool's name to a price of 0 or more, "
            "as in {search: 0.1}."
        )
    settings = {"price": price, "free": free} | {f"prices[{tool!r}]": cost for tool, cost in (prices or {}).items()}
    for name, value in settings.items():
        if not (isinstance(value, int | float) and value >= 0):
            raise ConfigError(f"tool_cost's {name} is {value!r}, which is negative or no number. Set it to 0 or more.")


@traits(finds_own_text=True, check=_check_prices)
def tool_cost(
    response_steps: list[list[str]],
    episodes: list[Episode],
    *,
    price: float = 0.05,
    prices: dict[str, float] | None = None,
    free: int = 0,
) -> list[list[float]]:
    """Return minus the price of the tool calls that each turn made. A malformed call is charged too.

    Args:
        price: The price of one call.
        prices: Prices that replace `price` for some tools, by the tool's name.
        free: How many of an episode's first calls cost nothing.
    """
    prices_by_tool = prices or {}

    def turn_costs(episode: Episode) -> list[float]:
        costs = (prices_by_tool.get(call.name, price) * (index >= free) for index, call in enumerate(episode.calls))
        return [-sum((next(costs) for _ in turn.calls), 0.0) for turn in episode.turns]

    return [turn_costs(episode) for episode in episodes]


@traits(finds_own_text=True)
def cited_sources(responses: list[str], episodes: list[Episode], answer: Sequence[object] | None = None) -> Noted:
    """Return the share of the response's distinct citations, such as [12], that are valid, or 0 if it has none.

    A citation is valid if a tool showed the policy a passage that starts a line with that number. If the row has an
    `answer`, the passage must also contain the answer, so citing everything that was retrieved does not pay.
    """

    def score(response: str, episode: Episode, gold: object) -> Score:
        cited = {number.strip() for citation in _CITATION.findall(response) for number in citation.split(",")}
        if not cited:
            return 0.0, "no_citation"
        golds = [f" {words(text)} " for text in gold_texts(gold)]  # The spaces make them match only whole words.
        passages = _passages_shown(episode)
        retrieved = {number for number, _ in passages}
        valid = {number for number, passage in passages if not golds or _contains_any(passage, golds)}
        return len(cited & valid) / len(cited), "not_retrieved" if cited - retrieved else ""

    return Noted(map(score, responses, episodes, answer or [None] * len(responses)))


def _contains_any(passage: str, phrases: list[str]) -> bool:
    padded = f" {words(passage)} "
    return any(phrase in padded for phrase in phrases)


def _passages_shown(episode: Episode) -> list[tuple[str, str]]:
    """Return the number and the text of each passage that a tool returned and that the policy saw."""
    passages = []
    for turn in episode.turns:
        # The observation may lack part of a result, which was truncated or came too late to be read.
        observation = str(turn.observation)
        for call in turn.calls:
            if call.failed:
                continue
            parts = _PASSAGE_NUMBER.split(call.result)
            numbered = zip(parts[1::2], parts[2::2], strict=True)
            passages += [(number, text) for number, text in numbered if f"[{number}]" in observation]
    return passages
