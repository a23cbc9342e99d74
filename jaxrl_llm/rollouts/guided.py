"""This module holds the rollouts that guide the policy with a demonstration, a prefix of one, or a rubric.

In shapes, `P` is prompts, `G` is responses per prompt and `T` is tokens.
"""

import dataclasses
import logging
import math
import reprlib
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.cells import is_blank
from jaxrl_llm.data.chat_templates import Prompt, Renderer
from jaxrl_llm.data.conversations import as_content
from jaxrl_llm.data.encoding import Draft, Encoder
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import tokenise
from jaxrl_llm.data.row_formats import Answer, Unusable
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.kernels import Origin
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges.grading import criteria_of
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.batch import Batch, join
from jaxrl_llm.rollouts.batch_storage import Json

_CRITERIA_INSTRUCTION = (
    "Your reply gains or loses these points for each thing that is true of it. Do not mention them.\n{}"
)


class Prefix(NamedTuple):
    """Tokens that a response starts with, and that were not sampled. Both fields are [T]."""

    ids: np.ndarray
    origin: np.ndarray

    def first(self, count: int) -> "Prefix":
        """Return the first `count` tokens."""
        return Prefix(self.ids[:count], self.origin[:count])


_NO_PREFIX = Prefix(np.zeros(0, np.int32), np.zeros(0, np.int8))


def _check_answer_prefix(examples: list[Example], column: str) -> None:
    for example in examples:
        if column not in example.row:
            raise ConfigError(
                f"{example.where} has no column {column!r}, from which the method's responses start. "
                f"{suggest(column, example.row)}"
            )
        if not isinstance(example.row[column], str | int | float):
            raise ConfigError(
                f"{example.where} has {reprlib.repr(example.row[column])} in {column!r}, from which the method's "
                "responses start. It must be text."
            )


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
    """Start each response with a prefix of `column`, and sample the rest (Ranzato et al. 2016, arXiv:1511.06732).

    The prefix is trained on as a demonstration. At first it has `start` tokens, by default the token limit minus
    `shrink`. It loses `shrink` tokens every `every` epochs.
    """
    model = actor.sampler.model
    limit = actor.sampler.sampling.max_new_tokens
    if start is None:
        start = limit - shrink
    length = np.clip(start - shrink * int(actor.trainer_state.epoch // every), 0, limit)
    end_token = list(model.files.stop_ids[:1])
    prefixes = []
    is_complete = []
    for example in examples:
        answer = model.tokenizer.encode(str(example.row[column]), add_special_tokens=False) + end_token
        ids = answer[:length]
        prefixes.append(Prefix(np.array(ids, np.int32), np.full(len(ids), Origin.DEMONSTRATION)))
        is_complete.append([ids == answer])
    return actor.score(_continue_prefixes(actor, examples, prefixes, np.array(is_complete)))


def _check_demonstrations(examples: list[Example], column: str | None, max_new_tokens: int) -> None:
    """Raise `ConfigError` if the dataset has no demonstration that a rollout could use."""
    if column is not None:
        contents = [_demonstration_in(example, column) for example in examples]  # This validates every row.
        if all(content is None for content in contents):
            row = examples[0].row
            fix = "Fill it in some rows." if column in row else suggest(column, row)
            raise ConfigError(f"No row has a demonstration in {column!r}, which the method's column names. {fix}")
        return
    answered = [example for example in examples if example.given]
    if not answered:
        raise ConfigError(
            "method.rollout needs demonstrations, but none were read. Set method.form to answers, or set the "
            "rollout's column."
        )
    for example in answered:
        if example.given[0].positions is not None:
            raise ConfigError(
                f"{example.where} has several turns to train on, which do not form one sequence, but method.rollout "
                "continues a single one. Set method.form to answers."
            )
    shortest = min(len(example.given[0].ids) for example in answered)
    if shortest > max_new_tokens:
        raise ConfigError(
            f"The shortest demonstration has {shortest} tokens, but rollout.max_new_tokens is {max_new_tokens}, "
            "so none would be used. Raise rollout.max_new_tokens."
        )


@traits(standard_ranges=True, gives=(), check=_check_demonstrations)
def with_demonstration(
    actor: Actor, examples: list[Example], memory: dict[str, Json], *, column: str | None = None
) -> Batch:
    """Sample groups whose last response is the demonstration, which is scored like the other responses.

    If a prompt has no demonstration, its last response is sampled too.
    """
    examples, demonstrations = _read_demonstrations(actor, examples, column, memory)
    is_given = _is_present(demonstrations)[:, None] & (np.arange(actor.group_size) == actor.group_size - 1)  # [P, G]
    batch = actor.generate(examples, np.where(is_given, 0, actor.sampler.sampling.max_new_tokens))
    batch = _prepend(actor, batch.replace(truncated=batch.truncated & ~is_given), demonstrations, slice(-1, None))
    return _with_guidance_metrics(actor.score(batch), demonstrations)


def _check_prefix(examples: list[Example], column: str | None, max_new_tokens: int, least: float, most: float) -> None:
    if not 0 <= least <= most <= 1:
        raise ConfigError(
            f"with_prefix's least is {least} and most {most}. They are fractions of a demonstration, and must rise "
            "from 0 to 1."
        )
    _check_demonstrations(examples, column, max_new_tokens)


@traits(standard_ranges=True, gives=(), check=_check_prefix)
def with_prefix(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Json],
    *,
    column: str | None = None,
    least: float = 0.05,
    most: float = 0.95,
) -> Batch:
    """Start each group's last response with a prefix of the demonstration (Huang et al. 2025, arXiv:2507.01679).

    The prefix is a fraction of the demonstration, drawn uniformly between a lower bound and `most`. Over the run, the
    lower bound falls from `most` to `least` on a cosine schedule.
    """
    examples, demonstrations = _read_demonstrations(actor, examples, column, memory)
    low = most - (most - least) * (1 - math.cos(math.pi * actor.progress)) / 2
    fractions = low + (most - low) * np.asarray(jax.random.uniform(actor.keys(1, 1)[0, 0], [len(examples)]), float)
    prefixes = []
    for demonstration, fraction in zip(demonstrations, fractions, strict=True):
        length = len(demonstration.ids)
        prefixes.append(demonstration.first(min(int(fraction * length), length - 1)))
    batch = _continue_prefixes(actor, examples, prefixes, group_size=1)
    if actor.group_size > 1:
        batch = actor.generate(examples, group_size=actor.group_size - 1).beside(batch)
    return _with_guidance_metrics(actor.score(batch), demonstrations)


def _check_hints(examples: list[Example], column: str | None, max_new_tokens: int, pieces: int) -> None:
    if pieces < 2:
        raise ConfigError(f"with_hints' pieces is {pieces}. It must be 2 or more, since the last piece is never shown.")
    _check_demonstrations(examples, column, max_new_tokens)


@traits(standard_ranges=True, gives=(), check=_check_hints)
def with_hints(
    actor: Actor,
    examples: list[Example],
    memory: dict[str, Json],
    *,
    column: str | None = None,
    pieces: int = 10,
    threshold: float = 0.5,
) -> Batch:
    """Resample each all-failing group with a hint from the demonstration (Zhang et al. 2025, arXiv:2506.17211).

    The demonstration is split into `pieces`. A hint is the first few pieces, and is never trained on. A binary search
    looks for a hint with which some responses pass, with a reward above `threshold`, and some fail. If there is no such
    hint, the prompt is dropped.
    """
    examples, demonstrations = _read_demonstrations(actor, examples, column, memory)
    unaided = actor.score(actor.generate(examples).replace(routes=None))
    has_demonstration = _is_present(demonstrations)
    failed = ~(unaided.rewards > threshold).any(-1) & (unaided.rewards <= threshold).any(-1) & has_demonstration
    candidates = {p: _hints(demonstrations[p], pieces) for p in np.flatnonzero(failed)}
    all_groups = unaided
    chosen = np.arange(len(examples))  # This is the index in `all_groups` of the group to train on for each prompt.
    probes = np.zeros(len(examples))
    while any(candidates.values()):
        middles = {p: (len(hints) - 1) // 2 for p, hints in candidates.items() if hints}
        hints = [candidates[p][middle] for p, middle in middles.items()]
        probe = actor.score(_continue_prefixes(actor, [examples[p] for p in middles], hints))
        for row, ((p, middle), rewards) in enumerate(zip(middles.items(), probe.rewards, strict=True)):
            probes[p] += 1
            if not (rewards > threshold).any():  # The hint is too short.
                candidates[p] = candidates[p][middle + 1 :]
            elif not (rewards <= threshold).any():  # The hint is too long.
                candidates[p] = candidates[p][:middle]
            else:
                candidates[p] = []
                chosen[p] = len(all_groups.examples) + row
        all_groups = join([all_groups, probe])
    batch = all_groups.take(chosen)
    hinted = chosen >= len(examples)
    metrics = {"own_reward": unaided.rewards, "demonstrations": has_demonstration, "hinted": hinted, "probes": probes}
    return batch.replace(keep=batch.keep & (hinted | ~failed)[:, None], group_ids=unaided.group_ids, metrics=metrics)


def _check_criteria(examples: list[Example], midpoint: float, steepness: float, instruction: str) -> None:
    if not (0 <= midpoint <= 1 and 0 <= steepness < math.inf):
        raise ConfigError(
            f"with_criteria's midpoint is {midpoint} and steepness {steepness}. Set midpoint to a fraction of the run, "
            "from 0 to 1, and steepness to a finite number, 0 or more."
        )
    if "{}" not in instruction:
        raise ConfigError(
            f"method.rollout's instruction is {instruction!r}, which has no placeholder. "
            "Put {} where the criteria go."
        )
    if not sum(len(criteria_of(example.row.get("rubric"))) for example in examples):
        fix = "Fill it in some rows." if "rubric" in examples[0].row else suggest("rubric", examples[0].row)
        raise ConfigError(f"No row has criteria in 'rubric', which method.rollout shows to the policy. {fix}")


@traits(standard_ranges=True, gives=(), check=_check_criteria, on_policy=False)
def with_criteria(
    actor: Actor,
    examples: list[Example],
    *,
    midpoint: float = 0.2,
    steepness: float = 125.0,
    instruction: str = _CRITERIA_INSTRUCTION,
) -> Batch:
    """Show each response its own random subset of the row's `rubric` (Zhou et al. 2025, arXiv:2508.16949).

    Response i of G sees round(N * w) of the N criteria, or as many as fit the context. With t the run's progress,

        w = (G - 1 - i) / (G - 1) * sigmoid(steepness * (midpoint - t))

    A response is scored and trained on with the plain prompt. Its `sampler_logp` is still that of the prompt it saw.
    """
    size = actor.group_size
    fade = (1 + math.tanh(steepness * (midpoint - actor.progress) / 2)) / 2
    random = actor.random()

    def add_criteria(example: Example, fraction: float) -> tuple[Example, int]:
        criteria = criteria_of(example.row.get("rubric"))
        order = random.permutation(len(criteria))
        for count in range(round(len(criteria) * fraction), 0, -1):
            subset = [criteria[index] for index in sorted(order[:count])]
            lines = "\n".join(f"{points:+g}: {text}" for text, points in subset)
            guided = actor.with_note(example, instruction.replace("{}", lines))
            if len(guided.ids) <= actor.prompt_room:
                return guided, count
        return example, 0

    fractions = [fade * (size - 1 - i) / max(size - 1, 1) for i in range(size)]
    guided = [add_criteria(example, fraction) for example in examples for fraction in fractions]
    counts = np.reshape([count for _, count in guided], (-1, size))  # [P, G]
    keys = actor.keys(len(examples))
    if counts.any():
        batch = _regroup(actor.generate([example for example, _ in guided], keys=keys.reshape(-1, 1)), examples)
    else:  # Without criteria, the responses of a group share their prompt's KV cache again.
        batch = actor.generate(examples, keys=keys)
    batch = actor.score(batch.replace(routes=None))
    return batch.replace(metrics={"own_reward": np.where(counts, np.nan, batch.rewards), "criteria": counts})


def _read_demonstrations(
    actor: Actor, examples: list[Example], column: str | None, memory: dict[str, Json]
) -> tuple[list[Example], list[Prefix]]:
    """Return the examples, and the tokens of each one's demonstration up to its end token.

    A demonstration is the text or messages in `column` or, without a column, the response that the method's `form`
    read. It is empty if the row has none, or if it exceeds the token limit.
    """
    model = actor.sampler.model
    limit = actor.sampler.sampling.max_new_tokens
    if column is not None:
        encoder = Encoder(Renderer(model.tokenizer, actor.chat, model.files.stop_ids, model.decoder.vision), "answers")
        examples = [_with_answer(actor, encoder, example, _demonstration_in(example, column)) for example in examples]
    demonstrations = []
    for example in examples:
        demonstration = _NO_PREFIX
        if example.given:
            response = example.given[0]
            demonstration = Prefix(response.ids, np.where(response.trained, Origin.DEMONSTRATION, Origin.INSERTED))
            end_tokens = np.flatnonzero(np.isin(response.ids, model.files.stop_ids))
            if end_tokens.size:  # A chat template may write more after the last end token.
                demonstration = demonstration.first(int(end_tokens[-1]) + 1)
        if len(demonstration.ids) > limit:
            if not memory.get("warned"):
                logging.getLogger(__name__).warning(
                    "The demonstration of %s has %d tokens, but rollout.max_new_tokens is %d. Such prompts train on "
                    "their samples alone. rollout/demonstrations is the fraction of prompts with a demonstration.",
                    example.where,
                    len(demonstration.ids),
                    limit,
                )
                memory["warned"] = True
            demonstration = _NO_PREFIX
        demonstrations.append(demonstration)
    return examples, demonstrations


def _demonstration_in(example: Example, column: str) -> Prompt | None:
    """Return the text or messages in a row's `column`, or None if the assistant says nothing there."""
    cell = example.row.get(column)
    if is_blank(cell) or (isinstance(cell, list) and not cell):
        return None
    try:
        content = as_content(cell, column)
    except ConfigError as error:
        raise ConfigError(f"{example.where} {error}") from None
    if isinstance(content, str):
        return content
    replies = [message.get("tool_calls") or message["content"] for message in content if message["role"] == "assistant"]
    if not replies:
        raise ConfigError(
            f"{example.where} has no assistant turn in {column!r}, so it demonstrates nothing. "
            "Give a message the role assistant."
        )
    return None if all(map(is_blank, replies)) else content


def _with_answer(actor: Actor, encoder: Encoder, example: Example, content: Prompt | None) -> Example:
    """Return the example with `content` as its response, tokenised as the form "answers" would tokenise it."""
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


def _continue_prefixes(
    actor: Actor,
    examples: list[Example],
    prefixes: list[Prefix],
    is_complete: np.ndarray | bool = False,
    group_size: int | None = None,
) -> Batch:
    """Sample groups that continue their prefixes, which count towards the token limit.

    Nothing is sampled after a prefix that `is_complete` [P, 1] marks as a whole response.
    """
    limit = actor.sampler.sampling.max_new_tokens
    budgets = np.where(is_complete, 0, [[limit - len(prefix.ids)] for prefix in prefixes])
    extended = [
        dataclasses.replace(example, ids=[*example.ids, *prefix.ids])
        for example, prefix in zip(examples, prefixes, strict=True)
    ]
    batch = actor.generate(extended, budgets, group_size=group_size)
    batch = batch.replace(examples=examples, truncated=np.where(is_complete, False, batch.truncated))
    return _prepend(actor, batch, prefixes)


def _prepend(actor: Actor, batch: Batch, prefixes: list[Prefix], responses: slice = slice(None)) -> Batch:
    """Return the batch with each group's prefix in front of its `responses`, which must have left space for it."""
    arrays = {name: getattr(batch, name).copy() for name in ("tokens", "origin", "sampler_logp", "sampler_entropy")}
    for p, (ids, origin) in enumerate(prefixes):
        for array, fill in zip(arrays.values(), (ids, origin, 0, 0), strict=True):
            array[p, responses] = np.roll(array[p, responses], len(ids), -1)
            array[p, responses, : len(ids)] = fill
    batch = batch.replace(**arrays, routes=None)
    return batch.replace(responses=actor.sampler.texts(batch.tokens, batch.lengths))


def _is_present(prefixes: list[Prefix]) -> np.ndarray:
    """Return a [P] mask of the prefixes that are not empty."""
    return np.array([len(prefix.ids) > 0 for prefix in prefixes])


def _with_guidance_metrics(batch: Batch, demonstrations: list[Prefix]) -> Batch:
    """Return the batch with separate metrics for guided and unguided responses, which the metric `reward` mixes."""
    is_guided = (batch.origin == Origin.DEMONSTRATION).any(-1)
    metrics = {
        "own_reward": np.where(is_guided, np.nan, batch.rewards),
        "guided_reward": np.where(is_guided, batch.rewards, np.nan),
        "demonstrations": _is_present(demonstrations),
    }
    return batch.replace(metrics=metrics)


def _hints(demonstration: Prefix, pieces: int) -> list[Prefix]:
    """Return the hints, shortest first. The whole text is never a hint, since that would reward stopping at once."""
    ends = np.unique(np.arange(1, pieces) * (len(demonstration.ids) - 1) // pieces)
    return [Prefix(demonstration.ids[:end], np.full(end, Origin.INSERTED)) for end in ends if end]


def _regroup(singles: Batch, examples: list[Example]) -> Batch:
    """Reshape a batch of P * G groups of one response into P groups of G responses to `examples`."""
    shape = (len(examples), len(singles.examples) // len(examples))
    arrays = {
        name: field.reshape(*shape, *field.shape[2:])
        for name, field in vars(singles).items()
        if isinstance(field, np.ndarray)
    }
    arrays["group_ids"] = np.indices(shape, np.int32)[0]
    responses = np.array(singles.responses, object).reshape(shape).tolist()
    return singles.replace(**arrays, examples=examples, responses=responses)
