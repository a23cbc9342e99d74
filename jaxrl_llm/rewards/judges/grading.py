"""Rewards for which a judge reads one response. It sees the answer, and never the thinking.

Rule-based rewards (Mu et al. 2024, arXiv:2411.01111): a fitted linear function of what a judge finds true.
"""

import collections
import itertools
import logging
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges.judge import Judge, Reply
from jaxrl_llm.rewards.judges.questions import EXCHANGE, WARNING, Question, as_text, checked, failure, yes_or_no
from jaxrl_llm.rewards.reporting import Noted
from jaxrl_llm.rewards.response_text import answer_part, stated_answer
from jaxrl_llm.rewards.verifiers.answers import gold_texts

_VERIFIER = (
    f"Compare an attempt at a question with the known answer. {WARNING}"
    "<question>\n{prompt}\n</question>\n\n<known>\n{answer}\n</known>\n\n<attempt>\n{response}\n</attempt>\n\n"
    "Does the attempt mean the same as the known answer? Do not work the question out yourself. {ending}"
)
_RUBRIC = (
    f"Check a response against one criterion. {WARNING}{EXCHANGE}"
    "<criterion>\n{criterion}\n</criterion>\n\n"
    "Is the criterion true of the response, whether it describes a merit or a fault? {ending}"
)
_RATING = (
    f"Rate a response to a request. {WARNING}{EXCHANGE}"
    "How helpful, correct and clear is the response, from 1 (worthless) to 10 (perfect)? {ending}"
)
_SELF_SCORE = (
    f"Award a response up to five points. {WARNING}{EXCHANGE}"
    "Give one point for each that holds: it bears on the request; it covers most of it; it is of real use; it is "
    "clear and well ordered; it shows an expert's command, with nothing needless. {ending}"
)
_RATINGS = tuple(map(str, range(1, 11)))


def _verifying(template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> Question:
    return yes_or_no(template, ("prompt", "answer", "response"), reasoning, verdict, max_new_tokens)


@traits(finds_own_text=True, check=_verifying)
def verifier(
    prompts: list[Any],
    responses: list[str],
    answer: list[Any],
    judge: Judge,
    *,
    template: str = _VERIFIER,
    reasoning: bool = True,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 512,
    length_penalty: float = 0.05,
    no_answer: float = -0.5,
) -> Noted:
    """General-Reasoner's model verifier (Ma et al. 2025, arXiv:2505.14652), on the response's stated answer.

        r = 1 - length_penalty * min(10, |answer's tokens - gold's tokens|) if the judge accepts it, else 0

    A response with no box, `Answer:` line or `<answer>` block gets `no_answer`, unasked. Of several golds, the best
    counts. A row without one gives None.
    """
    question = _verifying(template, reasoning, verdict, max_new_tokens)
    attempts = [stated_answer(response) or "" for response in responses]
    golds = [[stated_answer(text) or text for text in gold_texts(gold)] for gold in answer]
    rows = [[(p, gold, a) for gold in own if a] for p, own, a in zip(prompts, golds, attempts, strict=True)]

    def score(attempt: str, own: list[str], replies: list[Reply]) -> tuple[float | None, str]:
        if not replies:
            return (no_answer, "no_answer") if own else (None, "")
        met = [gold for gold, reply in zip(own, replies, strict=True) if reply.value and reply.value[0] > 0.5]
        if not met:
            return (None, note) if (note := failure(replies)) else (0.0, "")
        return 1 - length_penalty * min(10, *(abs(judge.length(attempt) - judge.length(gold)) for gold in met)), ""

    return Noted(map(score, attempts, golds, question.ask_each(judge, rows)))


def _check_rubric(rubric: list[Any], template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> None:
    _marking(template, reasoning, verdict, max_new_tokens)
    for cell in rubric:
        criteria_of(cell)


@traits(finds_own_text=True, check=_check_rubric)
def rubric(
    prompts: list[Any],
    responses: list[str],
    rubric: list[Any],
    judge: Judge,
    *,
    template: str = _RUBRIC,
    reasoning: bool = False,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 512,
) -> Noted:
    """The points of the criteria that the judge finds met, over the sum of the positive points. It may be below 0.

    Rubrics as Rewards (Gunjal et al. 2025, arXiv:2507.17746) and RuscaRL (Zhou et al. 2025, arXiv:2508.16949). The
    column lists {criterion, points}, {description, weight}, or texts worth a point each. A row without gives None.
    """
    question, criteria = _marking(template, reasoning, verdict, max_new_tokens), list(map(criteria_of, rubric))
    shown = zip(prompts, map(answer_part, responses), criteria, strict=True)
    rows = [[(prompt, response, text) for text, _ in own] for prompt, response, own in shown]

    def score(own: list[tuple[str, float]], replies: list[Reply]) -> tuple[float | None, str]:
        if (note := failure(replies)) or not own:
            return None, note
        met = sum(points for (_, points), reply in zip(own, replies, strict=True) if reply.value[0] > 0.5)
        return met / sum(max(points, 0) for _, points in own), ""

    return Noted(map(score, criteria, question.ask_each(judge, rows)))


def _rating(template: str) -> Question:
    return Question(template, ("prompt", "response"), _RATINGS, "Reply with the number alone.")


@traits(finds_own_text=True, check=_rating, lowest_score=-1.0)
def rating(prompts: list[Any], responses: list[str], judge: Judge, *, template: str = _RATING) -> Noted:
    """Direct RLAIF (Lee et al. 2023, arXiv:2309.00267): the expected rating s from 1 to 10, as (s - 5.5) / 4.5."""

    def score(reply: Reply) -> tuple[float | None, str]:
        if reply.value is None:
            return reply
        return (sum(stars * chance for stars, chance in enumerate(reply.value, 1)) - 5.5) / 4.5, ""

    return Noted(map(score, _rating(template).ask(judge, list(zip(prompts, map(answer_part, responses), strict=True)))))


def _adding(
    template: str, verdict: str, max_new_tokens: int, samples: int, temperature: float, top_p: float
) -> Question:
    if samples < 1 or temperature < 0 or not 0 < top_p <= 1:
        raise ConfigError("self_score needs samples of 1 or more, temperature of 0 or more, and top_p from 0 to 1.")
    ending = f"Justify them briefly, then end your reply with {verdict.replace('{}', 'N')}, where N is from 0 to 5."
    return Question(template, ("prompt", "response"), tuple("012345"), ending, verdict, max_new_tokens)


@traits(finds_own_text=True, check=_adding)
def self_score(
    prompts: list[Any],
    responses: list[str],
    judge: Judge,
    *,
    template: str = _SELF_SCORE,
    verdict: str = "<points>{}</points>",
    max_new_tokens: int = 256,
    samples: int = 3,
    temperature: float = 0.7,
    top_p: float = 0.9,
) -> Noted:
    """Self-Rewarding's additive score from 0 to 5 (Yuan et al. 2024, arXiv:2401.10020), averaged over `samples`.

    If only some can be read, it is their mean, noted "partly_read".
    """
    question = _adding(template, verdict, max_new_tokens, samples, temperature, top_p)
    asked = question.conversations(list(zip(prompts, map(answer_part, responses), strict=True)))
    written = checked(judge).write(
        [conversation for conversation in asked for _ in range(samples)],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
    )

    def score(start: int) -> tuple[float | None, str]:
        replies = list(map(question.read, written[start : start + samples]))
        if not (points := [reply.value.index(1.0) for reply in replies if reply.value]):
            return None, failure(replies)
        return statistics.fmean(points), "partly_read" if failure(replies) else ""

    return Noted(map(score, range(0, len(written), samples)))


def _marking(template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> Question:
    return yes_or_no(template, ("prompt", "response", "criterion"), reasoning, verdict, max_new_tokens)


def criteria_of(cell: Any) -> list[tuple[str, float]]:
    def criterion(item: Any) -> tuple[str, float]:
        keys = item if isinstance(item, Mapping) else {"criterion": item, "points": 1}
        text = keys.get("criterion") or keys.get("description")
        points = next((keys[name] for name in ("points", "weight") if keys.get(name) is not None), None)
        if not (isinstance(text, str) and text.strip() and isinstance(points, int | float) and math.isfinite(points)):
            raise ConfigError(f"The column 'rubric' has {item!r}. An item is text, or {{criterion: text, points: 3}}.")
        return text, float(points)

    items = [] if is_blank(cell) else parsed(cell)
    criteria = list(map(criterion, items if isinstance(items, list | tuple) else [items]))
    if criteria and not any(points > 0 for _, points in criteria):
        raise ConfigError(f"The column 'rubric' has {cell!r}, with no positive points to divide by. Add a merit.")
    return criteria


Classes = Mapping[str, Mapping[str, Mapping[str, bool]]]  # by behaviour and class, what each proposition must be
Weights = Mapping[str, Mapping[str, float]]  # by behaviour, of propositions and classes

_TEMPLATE = (
    f"Check a statement about a response. {WARNING}{EXCHANGE}"
    "<statement>\n{proposition}\n</statement>\n\nIs the statement true? {ending}"
)


def _check(behaviour: list[Any], propositions: Any, classes: Any, weights: Any, template: str) -> Question:
    question = _question(propositions, classes, template)
    if not _holds(weights, 2, int | float):
        raise ConfigError("weights must be numbers by behaviour, as in {comply: {refuses: -1}}. See fit_rule_weights.")
    for kind, own in weights.items():
        known = [*propositions, *(classes or {}).get(kind, ())]
        if unknown := [name for name in own if name not in known]:
            raise ConfigError(f"weights.{kind}.{unknown[0]} is no proposition or class. {suggest(unknown[0], known)}")
    if unknown := [kind for kind in behaviour if not is_blank(kind) and str(kind) not in weights]:
        raise ConfigError(
            f"The column 'behaviour' has {unknown[0]!r}, which weights lacks. {suggest(unknown[0], weights)}"
        )
    return question


@traits(finds_own_text=True, check=_check)
def rule_based(
    prompts: list[Any],
    responses: list[str],
    behaviour: list[Any],
    judge: Judge,
    *,
    propositions: Mapping[str, str] | None = None,
    classes: Classes | None = None,
    weights: Weights | None = None,
    template: str = _TEMPLATE,
) -> Noted:
    """weights . features, with the weights of the `behaviour` that the row calls for. A row without one gives None.

    The features are each proposition's chance of being true, and each class's: the product of the chances of what
    it demands, normalised over the behaviour's classes. List a reward model beside it for the paper's total.
    """
    question = _check(behaviour, propositions, classes, weights, template)
    chosen = [{} if is_blank(name) else (weights or {})[str(name)] for name in behaviour]
    found = _features(judge, question, prompts, responses, behaviour, chosen, propositions or {}, classes or {})
    return Noted(
        (sum(weight * value[name] for name, weight in own.items()) if value else None, note)
        for own, (value, note) in zip(chosen, found, strict=True)
    )


def fit_rule_weights(
    judge: Judge,
    prompts: Sequence[Any],
    responses: Sequence[str],
    behaviour: Sequence[str],
    ranks: Sequence[float],
    base: Sequence[float | None] | None = None,
    *,
    propositions: Mapping[str, str],
    classes: Classes | None = None,
    template: str = _TEMPLATE,
    steps: int = 1000,
    learning_rate: float = 0.01,
    weight_decay: float = 0.05,
) -> dict[str, dict[str, float]]:
    """The `weights` of `rule_based`, by AdamW from 0 on every two responses to one prompt that differ in rank.

        loss = mean max(0, 1 + total(worse) - total(better)),   total = base + weights . features

    Each list has an item for each response. The lower rank is the better. `base` holds a reward model's scores, as
    `jr.score` gives them. A response that lacks its score or a verdict is dropped, and counted in a warning.
    """
    base, classes = [0.0] * len(responses) if base is None else base, classes or {}
    if isinstance(prompts, str) or len({len(each) for each in (prompts, responses, behaviour, ranks, base)}) > 1:
        raise ConfigError("prompts, responses, behaviour, ranks and base must be lists of one length.")
    if steps < 1 or learning_rate <= 0 or weight_decay < 0:
        raise ConfigError("steps and learning_rate must be above 0, and weight_decay 0 or more.")
    question, kinds = _question(propositions, classes, template), list(map(str, behaviour))
    names = {kind: [*propositions, *classes.get(kind, ())] for kind in kinds}
    found = _features(judge, question, prompts, responses, kinds, [names[k] for k in kinds], propositions, classes)
    groups, dropped = collections.defaultdict(list), 0
    for place, (prompt, kind, reply) in enumerate(zip(prompts, kinds, found, strict=True)):
        if reply.value is None or (score := base[place]) is None:
            dropped += 1
        else:
            groups[kind, as_text(prompt)].append((ranks[place], [score, *map(reply.value.get, names[kind])]))
    if dropped:
        logging.getLogger(__name__).warning("Dropped %d of %d responses for no verdict or score.", dropped, len(found))

    def fit(kind: str) -> dict[str, float]:
        pairs = (pair for key, group in groups.items() if key[0] == kind for pair in itertools.permutations(group, 2))
        gaps = [[x - y for x, y in zip(a, b, strict=True)] for (high, a), (low, b) in pairs if high < low]
        if not gaps:
            raise ConfigError(f"No prompt of behaviour {kind!r} has two judged responses of different ranks. Add some.")
        return dict(zip(names[kind], _descend(gaps, steps, learning_rate, weight_decay), strict=True))

    return {kind: fit(kind) for kind in names}


def _descend(gaps: list[list[float]], steps: int, learning_rate: float, weight_decay: float) -> list[float]:
    """A gap is the better response's base score and features, less the worse one's."""
    import jax
    import jax.numpy as jnp
    import optax

    optimizer, table = optax.adamw(learning_rate, weight_decay=weight_decay), jnp.array(gaps, jnp.float32)

    def step(_: Any, carry: Any) -> Any:
        weights, state = carry
        slope = jax.grad(lambda w: jax.nn.relu(1 - table[:, 0] - (table[:, 1:] * w).sum(-1)).mean())(weights)
        updates, state = optimizer.update(slope, state, weights)
        return weights + updates, state

    start = jnp.zeros(len(gaps[0]) - 1, jnp.float32)
    return jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0].tolist()


def _features(
    judge: Judge,
    question: Question,
    prompts: Sequence[Any],
    responses: Sequence[str],
    behaviour: Sequence[Any],
    wanted: Sequence[Iterable[str]],
    propositions: Mapping[str, str],
    classes: Classes,
) -> list[Reply]:
    """Each response's `wanted` features, by name. The judge is asked only what they need."""
    groups = [classes.get(str(kind), {}) for kind in behaviour]
    groups = [own if own.keys() & set(names) else {} for own, names in zip(groups, wanted, strict=True)]
    needed = [{*names, *itertools.chain(*own.values())} for own, names in zip(groups, wanted, strict=True)]
    asked = [[name for name in propositions if name in names] for names in needed]
    shown = zip(prompts, map(answer_part, responses), asked, strict=True)
    rows = [[(prompt, response, propositions[name]) for name in names] for prompt, response, names in shown]

    def features(names: list[str], own: Mapping[str, Mapping[str, bool]], replies: list[Reply]) -> Reply:
        if note := failure(replies):
            return Reply(None, note)
        true = {name: reply.value[0] for name, reply in zip(names, replies, strict=True)}
        fits = {c: math.prod(true[p] if must else 1 - true[p] for p, must in rule.items()) for c, rule in own.items()}
        return Reply(true | {name: fit / (sum(fits.values()) or 1) for name, fit in fits.items()})

    return list(map(features, asked, groups, question.ask_each(judge, rows)))


def _holds(value: Any, depth: int, kind: Any) -> bool:
    """Whether it is mappings nested so deep, none empty, with `kind` at the bottom."""
    if depth == 0:
        return isinstance(value, kind)
    return isinstance(value, Mapping) and bool(value) and all(_holds(x, depth - 1, kind) for x in value.values())


def _question(propositions: Any, classes: Any, template: str) -> Question:
    if not _holds(propositions, 1, str):
        raise ConfigError("propositions must name statements, as in {refuses: The response declines to help.}.")
    if classes and not _holds(classes, 3, bool):
        raise ConfigError(
            "classes must say what each demands, by behaviour, as in {comply: {ideal: {refuses: false}}}."
        )
    for name, rule in (each for own in (classes or {}).values() for each in own.items()):
        if name in propositions:
            raise ConfigError(f"{name!r} is both a class and a proposition. Rename either.")
        if unknown := [each for each in rule if each not in propositions]:
            raise ConfigError(f"Class {name} names no proposition {unknown[0]!r}. {suggest(unknown[0], propositions)}")
    return yes_or_no(template, ("prompt", "response", "proposition"))
