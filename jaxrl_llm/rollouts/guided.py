"""A prompt's demonstration, as tokens that the policy could have written.

Responses that start with given tokens, such as the data's own answer.

Rollouts in which a demonstration, or its start, stands among the policy's own responses.

A rollout that shows responses some of the rubric that will score them.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import reprlib
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.chat_templates import Prompt, Renderer
from jaxrl_llm.data.conversations import as_content
from jaxrl_llm.data.encoding import Draft, Encoder
from jaxrl_llm.data.passages import tokenise
from jaxrl_llm.data.row_formats import Answer, Unusable
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import Origin
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges.grading import criteria_of
from jaxrl_llm.rollouts.batch import Batch, join

if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor


class Start(NamedTuple):
    """Tokens that a response begins with, and that were not sampled."""

    ids: np.ndarray
    origin: np.ndarray

    def first(self, count: int) -> Start:
        return Start(self.ids[:count], self.origin[:count])


NONE = Start(np.zeros(0, np.int32), np.zeros(0, np.int8))


def check_demonstrations(examples: list[Example], column: str | None, max_new_tokens: int) -> None:
    if column is not None:
        if not sum(_content(example, column) is not None for example in examples):
            row = examples[0].row
            fix = "Fill it in some rows." if column in row else suggest(column, row)
            raise ConfigError(f"No row has a demonstration in {column!r}, which the method's column names. {fix}")
    elif not (lengths := [len(example.given[0].ids) for example in examples if example.given]):
        raise ConfigError("method.rollout needs demonstrations. Set method.form to answers, or the rollout's column.")
    elif branched := next((e for e in examples if e.given and e.given[0].positions is not None), None):
        raise ConfigError(
            f"{branched.where} has several turns to train on, which do not form one sequence, but method.rollout "
            "continues a single one. Set method.form to answers."
        )
    elif min(lengths) > max_new_tokens:
        raise ConfigError(
            f"The shortest demonstration has {min(lengths)} tokens, but rollout.max_new_tokens is {max_new_tokens}, "
            "so none would be used. Raise it."
        )


def demonstrations(
    actor: Actor, examples: list[Example], column: str | None, memory: dict[str, Any]
) -> tuple[list[Example], list[Start]]:
    """The examples, and each one's demonstration up to its end token: NONE if it has none, or that is over the limit.

    They are the text or messages in `column`, or without one, what the method's `form` read.
    """
    model, limit, starts = actor.sampler.model, actor.sampler.sampling.max_new_tokens, []
    if column is not None:
        encoder = Encoder(Renderer(model.tokenizer, actor.chat, model.files.stop_ids), "answers")
        examples = [_answered(actor, encoder, example, _content(example, column)) for example in examples]
    for example in examples:
        start = NONE
        for ids, trained, *_ in example.given[:1]:
            ends = np.flatnonzero(np.isin(ids, model.files.stop_ids))  # a template may write more after the last
            start = Start(ids, np.where(trained, Origin.DEMONSTRATION, Origin.INSERTED))
            start = start.first(int(ends[-1]) + 1) if ends.size else start
        if len(start.ids) > limit and not memory.get("warned"):
            logging.getLogger(__name__).warning(
                "The demonstration of %s has %d tokens, but rollout.max_new_tokens is %d. Such prompts train on their "
                "samples alone; rollout/demonstrations is the share of the others.",
                *(example.where, len(start.ids), limit),
            )
            memory["warned"] = True
        starts.append(start if len(start.ids) <= limit else NONE)
    return examples, starts


def _content(example: Example, column: str) -> Prompt | None:
    if is_blank(cell := example.row.get(column)) or (isinstance(cell, list) and not cell):
        return None
    try:
        content = as_content(cell, column)
    except ConfigError as error:
        raise ConfigError(f"{example.where} {error}") from None
    if isinstance(content, str):
        return content
    if not (said := [m.get("tool_calls") or m["content"] for m in content if m["role"] == "assistant"]):
        raise ConfigError(f"{example.where} has no assistant turn in {column!r}. Give a message that role.")
    return None if all(map(is_blank, said)) else content


def _answered(actor: Actor, encoder: Encoder, example: Example, content: Prompt | None) -> Example:
    """As the form "answers" would have read it."""
    if content is None:
        return dataclasses.replace(example, given=())
    record = actor.scorer.record(example)
    try:
        passages = [encoder.passage(record, content)]
        draft = Draft(record, [Answer(content, 1.0)], passages)
        ((ids, given),) = encoder.encode(draft, list(tokenise(encoder.render, passages)))
    except Unusable:
        return dataclasses.replace(example, given=())
    except ConfigError as error:
        raise ConfigError(f"The demonstration of {example.where} {error}") from None
    return dataclasses.replace(example, ids=ids, given=given)


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor
    from jaxrl_llm.rollouts.batch import Batch


def started(actor: Actor, batch: Batch, starts: list[Start], places: slice = slice(None)) -> Batch:
    """With each group's start put before its responses at `places`, which must have left room for it."""
    arrays = {name: getattr(batch, name).copy() for name in ("tokens", "origin", "sampler_logp", "sampler_entropy")}
    for p, (ids, origin) in enumerate(starts):
        for array, fill in zip(arrays.values(), (ids, origin, 0, 0), strict=True):
            array[p, places] = np.roll(array[p, places], len(ids), -1)
            array[p, places, : len(ids)] = fill
    batch = batch.replace(**arrays, routes=None)
    return batch.replace(responses=actor.sampler.texts(batch.tokens, batch.lengths))


def continued(
    actor: Actor,
    examples: list[Example],
    starts: list[Start],
    whole: np.ndarray | bool = False,
    group_size: int | None = None,
) -> Batch:
    """Groups that go on from their starts, which count toward the limit. A `whole` [P, 1] start is all the response."""
    budgets = np.where(whole, 0, [[actor.sampler.sampling.max_new_tokens - len(start.ids)] for start in starts])
    longer = [dataclasses.replace(e, ids=[*e.ids, *start.ids]) for e, start in zip(examples, starts, strict=True)]
    batch = actor.generate(longer, budgets, group_size=group_size)
    return started(actor, batch.replace(examples=examples, truncated=np.where(whole, False, batch.truncated)), starts)


def _check_answer_prefix(examples: list[Example], column: str) -> None:
    for example in examples:
        if not isinstance(answer := example.row.get(column), str | int | float):
            found = f"no column {column!r}" if column not in example.row else f"{reprlib.repr(answer)} in {column!r}"
            near = suggest(column, example.row) if column not in example.row else "It must be text."
            raise ConfigError(f"{example.where} has {found}, from which the method's responses start. {near}")


@traits(standard_ranges=True, gives=(), check=_check_answer_prefix)
def from_prefix(
    actor: Actor,
    examples: list[Example],
    *,
    column: str = "answer",
    start: int | None = None,
    shrink: int = 3,
    every: int = 5,
) -> Batch:
    """The first tokens of `column` as a demonstration, and the rest sampled (Ranzato et al. 2016, arXiv:1511.06732).

    At first they are `start` tokens, by default all but `shrink` of the limit; every `every` epochs, `shrink` fewer.
    """
    sampler, limit = actor.sampler, actor.sampler.sampling.max_new_tokens
    length = (limit - shrink if start is None else start) - shrink * int(actor.trainer_state.epoch // every)
    end = list(sampler.model.files.stop_ids[:1])
    answers = [sampler.model.tokenizer.encode(str(e.row[column]), add_special_tokens=False) + end for e in examples]
    given = [answer[: np.clip(length, 0, limit)] for answer in answers]
    whole = np.array([[prefix == answer] for prefix, answer in zip(given, answers, strict=True)])
    starts = [Start(np.array(prefix, np.int32), np.full(len(prefix), Origin.DEMONSTRATION)) for prefix in given]
    return actor.score(continued(actor, examples, starts, whole))


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor


def _present(starts: list[Start]) -> np.ndarray:
    return np.array([len(start.ids) > 0 for start in starts])


def _measured(batch: Batch, shown: list[Start]) -> Batch:
    """The logged `reward` mixes responses that had help with those that had none, so these tell them apart."""
    helped = (batch.origin == Origin.DEMONSTRATION).any(-1)
    own, guided = np.where(helped, np.nan, batch.rewards), np.where(helped, batch.rewards, np.nan)
    return batch.replace(metrics={"own_reward": own, "guided_reward": guided, "demonstrations": _present(shown)})


@traits(standard_ranges=True, gives=(), check=check_demonstrations)
def with_demonstration(
    actor: Actor, examples: list[Example], memory: dict[str, Any], *, column: str | None = None
) -> Batch:
    """A group's last response is the demonstration, which is scored like the rest. Without one, that is sampled too."""
    examples, shown = demonstrations(actor, examples, column, memory)
    given = _present(shown)[:, None] & (np.arange(actor.group_size) == actor.group_size - 1)
    batch = actor.generate(examples, np.where(given, 0, actor.sampler.sampling.max_new_tokens))
    batch = started(actor, batch.replace(truncated=batch.truncated & ~given), shown, slice(-1, None))
    return _measured(actor.score(batch), shown)


def _check_prefix(examples: list[Example], column: str | None, max_new_tokens: int, least: float, most: float) -> None:
    if not 0 <= least <= most <= 1:
        raise ConfigError(f"The prefix's least is {least} and most {most}. They are shares, and must rise from 0 to 1.")
    check_demonstrations(examples, column, max_new_tokens)


@traits(standard_ranges=True, gives=(), check=_check_prefix)
def with_prefix(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Any],
    *,
    column: str | None = None,
    least: float = 0.05,
    most: float = 0.95,
) -> Batch:
    """A group's last response starts with a share of the demonstration (Huang et al. 2025, arXiv:2507.01679).

    The share is drawn evenly from low to `most`, and over the run low falls by a cosine from `most` to `least`.
    """
    examples, shown = demonstrations(actor, examples, column, memory)
    low = most - (most - least) * (1 - math.cos(math.pi * actor.progress)) / 2
    shares = low + (most - low) * np.asarray(jax.random.uniform(actor.keys(1, 1)[0, 0], [len(examples)]), float)
    prefixes = [s.first(min(int(u * len(s.ids)), len(s.ids) - 1)) for s, u in zip(shown, shares, strict=True)]
    batch = continued(actor, examples, prefixes, group_size=1)
    if actor.group_size > 1:
        batch = actor.generate(examples, group_size=actor.group_size - 1).beside(batch)
    return _measured(actor.score(batch), shown)


def _check_hints(examples: list[Example], column: str | None, max_new_tokens: int, pieces: int) -> None:
    if pieces < 2:
        raise ConfigError(f"The hints' pieces is {pieces}. It must be 2 or more, since the last is never shown.")
    check_demonstrations(examples, column, max_new_tokens)


@traits(standard_ranges=True, gives=(), check=_check_hints)
def with_hints(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Any],
    *,
    column: str | None = None,
    pieces: int = 10,
    threshold: float = 0.5,
) -> Batch:
    """A group that all fails is sampled again, from a start of the demonstration (Zhang et al. 2025, arXiv:2506.17211).

    The hint is some of its `pieces`, and is never trained on. Their number is bisected until some responses pass, with
    a reward above `threshold`, and some fail. If no hint does that, the prompt is dropped.
    """
    examples, shown = demonstrations(actor, examples, column, memory)
    first = actor.score(actor.generate(examples).replace(routes=None))
    failed = ~(first.rewards > threshold).any(-1) & (first.rewards <= threshold).any(-1) & _present(shown)
    untried = {p: _hints(shown[p], pieces) for p in np.flatnonzero(failed)}
    sampled, places, probes = first, np.arange(len(examples)), np.zeros(len(examples))
    while untried := {p: hints for p, hints in untried.items() if hints}:
        middles = {p: (len(hints) - 1) // 2 for p, hints in untried.items()}
        probe = continued(actor, [examples[p] for p in middles], [untried[p][n] for p, n in middles.items()])
        probe = actor.score(probe)
        for place, ((p, middle), rewards) in enumerate(zip(middles.items(), probe.rewards, strict=True)):
            probes[p] += 1
            if not (rewards > threshold).any():
                untried[p] = untried[p][middle + 1 :]
            elif not (rewards <= threshold).any():
                untried[p] = untried[p][:middle]
            else:
                untried[p], places[p] = [], len(sampled.examples) + place
        sampled = join([sampled, probe])
    batch, hinted = sampled.take(places), places >= len(examples)
    metrics = {"own_reward": first.rewards, "demonstrations": _present(shown), "hinted": hinted, "probes": probes}
    return batch.replace(keep=batch.keep & (hinted | ~failed)[:, None], group_ids=first.group_ids, metrics=metrics)


def _hints(demonstration: Start, pieces: int) -> list[Start]:
    """Shortest first. The whole text is none of them: it would reward the policy for stopping at once."""
    ends = np.unique(np.arange(1, pieces) * (len(demonstration.ids) - 1) // pieces)
    return [Start(demonstration.ids[:end], np.full(end, Origin.INSERTED)) for end in ends if end]


if TYPE_CHECKING:
    from jaxrl_llm.data.examples import Example
    from jaxrl_llm.rollouts.actor import Actor

_INSTRUCTION = "Your reply gains or loses these points for each thing that is true of it. Do not mention them.\n{}"


def _check_scaffolded(examples: list[Example], midpoint: float, steepness: float, instruction: str) -> None:
    if not (0 <= midpoint <= 1 and 0 <= steepness < math.inf):
        raise ConfigError(
            f"The criteria's midpoint is {midpoint} and steepness {steepness}. The first is a share of the run, from 0 "
            "to 1, and the second must be 0 or more."
        )
    if "{}" not in instruction:
        raise ConfigError(f"method.rollout's instruction is {instruction!r}. Put {{}} where the criteria go.")
    if not sum(len(criteria_of(example.row.get("rubric"))) for example in examples):
        fix = "Fill it in some rows." if "rubric" in examples[0].row else suggest("rubric", examples[0].row)
        raise ConfigError(f"No row has criteria in 'rubric', which method.rollout shows to the policy. {fix}")


@traits(standard_ranges=True, gives=(), check=_check_scaffolded, on_policy=False)
def with_criteria(
    actor: Actor,
    examples: list[Example],
    *,
    midpoint: float = 0.2,
    steepness: float = 125.0,
    instruction: str = _INSTRUCTION,
) -> Batch:
    """Each response sees its own draw of the row's `rubric` (Zhou et al. 2025, arXiv:2508.16949).

    Response i of G sees round(N * w) of the N criteria, or as many as fit the context. With t the run's progress,

        w = (G - 1 - i) / (G - 1) * sig(steepness * (midpoint - t))

    It is scored and trained on the plain prompt. `sampler_logp` stays that of the prompt which it saw.
    """
    size, fade = actor.group_size, (1 + math.tanh(steepness * (midpoint - actor.progress) / 2)) / 2
    room, random = actor.prompt_room, actor.random()

    def scaffolded(example: Example, share: float) -> tuple[Example, int]:
        criteria = criteria_of(example.row.get("rubric"))
        order = random.permutation(len(criteria))
        for count in range(round(len(criteria) * share), 0, -1):
            lines = (f"{points:+g}: {text}" for text, points in (criteria[n] for n in sorted(order[:count])))
            if len((noted := actor.with_note(example, instruction.replace("{}", "\n".join(lines)))).ids) <= room:
                return noted, count
        return example, 0

    shares = [fade * (size - 1 - i) / max(size - 1, 1) for i in range(size)]
    seen, counts = zip(*(scaffolded(example, share) for example in examples for share in shares), strict=True)
    keys = actor.keys(len(examples))
    if any(counts):
        batch = _regrouped(actor.generate(list(seen), keys=keys.reshape(-1, 1)), examples)
    else:  # a group shares its prompt again
        batch = actor.generate(examples, keys=keys)
    batch, shown = actor.score(batch.replace(routes=None)), np.reshape(counts, (-1, size))
    return batch.replace(metrics={"own_reward": np.where(shown, np.nan, batch.rewards), "criteria": shown})


def _regrouped(alone: Batch, examples: list[Example]) -> Batch:
    """Groups of one, as groups that answer these examples."""
    shape = len(examples), len(alone.examples) // len(examples)
    arrays = {name: x.reshape(*shape, *x.shape[2:]) for name, x in vars(alone).items() if isinstance(x, np.ndarray)}
    arrays["group_ids"] = np.indices(shape, np.int32)[0]
    responses = np.array(alone.responses, object).reshape(shape).tolist()
    return alone.replace(**arrays, examples=examples, responses=responses)
