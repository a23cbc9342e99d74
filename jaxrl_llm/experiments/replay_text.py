"""Describing a replayed step in words: whether it is the logged step, and what most of its gradient came from."""

import heapq
import itertools
import math
from collections.abc import Sequence

from jaxrl_llm.experiments.retraining import WHY_IT_MAY_DIFFER
from jaxrl_llm.experiments.step_replay import ReplayedResponse, ReplayedStep

_EXCERPT_CHARACTERS = 60
_CONTEXT_TOKENS = 6  # The number of tokens that are shown before a ranked token.


def replay_text(replayed: ReplayedStep, top: int) -> str:
    """Return the logged and replayed figures, and the `top` prompts, responses and tokens by their share."""
    origin = f"step {replayed.first_step}" if replayed.first_step else "its start"
    lines = [f"Step {replayed.step} of {replayed.run}, replayed from {origin}:", ""]
    figures = [[name, _figure(logged), _figure(replayed.replayed[name])] for name, logged in replayed.logged.items()]
    lines += _table(["", "logged", "replayed"], figures)
    lines.append("They match exactly." if replayed.matches else f"They do not match. {WHY_IT_MAY_DIFFER}")
    if replayed.first_mismatch is not None:
        lines.append(f"Step {replayed.first_mismatch} was the first to differ from the log.")

    responses = replayed.responses
    if not responses:
        return "\n".join([*lines, "", "The step made no update, since no response got a score."])
    if not math.isfinite(replayed.replayed["grad_norm"] or 0):
        lines += ["", "The gradient is not finite, so it has no shares. These tokens have the largest coefficients:"]
        return "\n".join(lines + _tokens(responses, top, by_share=False))
    if not any(any(response.shares) for response in responses):
        return "\n".join([*lines, "", "The method's loss gave the policy no gradient in this step."])

    total = sum(response.share for response in responses)
    lines += [
        "",
        "A share is the part of the gradient's length that something accounts for, and is negative if it pulled",
        f"against the rest. The shares sum to {total:.1%}. A positive coefficient raises the token's probability.",
    ]
    lines += ["", "Prompts:", *_prompts(responses, top)]
    lines += ["", "Responses:", *_ranked_responses(responses, top)]
    return "\n".join([*lines, "", "Tokens:", *_tokens(responses, top, by_share=True)])


def _prompts(responses: list[ReplayedResponse], top: int) -> list[str]:
    groups = [list(group) for _, group in itertools.groupby(responses, lambda response: response.group)]
    shares = [(sum(response.share for response in group), group[0]) for group in groups]
    rows = []
    for share, first in heapq.nlargest(top, shares, key=lambda pair: abs(pair[0])):
        text = first.prompt if isinstance(first.prompt, str) else first.prompt[-1].get("content")
        rows.append([f"{share:.1%}", str(first.group), first.row, _excerpt(str(text))])
    return _table(["share", "group", "row", "prompt"], rows)


def _ranked_responses(responses: list[ReplayedResponse], top: int) -> list[str]:
    rows = []
    for response in heapq.nlargest(top, responses, key=lambda response: abs(response.share)):
        advantage = "" if response.advantage is None else f"{response.advantage:+.3g}"
        figures = [f"{response.reward:.3g}", advantage, str(sum(response.trained))]
        rows.append([f"{response.share:.1%}", _label(response), *figures, _excerpt(response.text)])
    return _table(["share", "group.response", "reward", "advantage", "tokens", "text"], rows)


def _tokens(responses: list[ReplayedResponse], top: int, by_share: bool) -> list[str]:
    def coefficient(response: ReplayedResponse, place: int) -> float:
        """Return the coefficient of the token's first output, which is its log-prob if the loss reads that."""
        values = response.coefficients.get("logp") or next(iter(response.coefficients.values()), None)
        return values[place] if values else 0.0

    def size(token: tuple[ReplayedResponse, int]) -> float:
        response, place = token
        value = response.shares[place] if by_share else coefficient(response, place) + 0 * response.logp[place]
        return math.inf if math.isnan(value) else abs(value)

    tokens = ((response, place) for response in responses for place, is_on in enumerate(response.trained) if is_on)
    rows = []
    for response, place in heapq.nlargest(top, tokens, key=size):
        before = "".join(response.tokens[max(place - _CONTEXT_TOKENS, 0) : place])
        share = f"{response.shares[place]:.1%}" if by_share else ""
        figures = [f"{coefficient(response, place):+.3g}", f"{response.logp[place]:.3g}"]
        rows.append([share, _label(response), str(place), *figures, repr(response.tokens[place]), repr(before)])
    return _table(["share", "group.response", "place", "coefficient", "log-prob", "token", "after"], rows)


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table with aligned columns, without any column that has no values."""
    columns = [column for column in zip(heading, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return [f"  {'  '.join(cells)}".rstrip() for cells in zip(*padded, strict=True)]


def _label(response: ReplayedResponse) -> str:
    return f"{response.group}.{response.response}"


def _figure(value: float | None) -> str:
    return "none" if value is None or not math.isfinite(value) else f"{value:.9g}"


def _excerpt(text: str) -> str:
    return repr(text[:_EXCERPT_CHARACTERS]) + ("..." if len(text) > _EXCERPT_CHARACTERS else "")
