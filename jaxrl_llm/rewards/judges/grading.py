"""Rewards for which a judge grades one response. The judge sees the response's answer, and never its thinking.

The file holds `verifier`, `rubric`, `rating` and `self_score`, and then `rule_based`, whose weights `fit_rule_weights`
fits. Each reward follows the function that checks its settings before a run starts.
"""

import collections
import itertools
import logging
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import NamedTuple

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.parts import traits
from jaxrl_llm.rewards.judges.judge import Judge, Reply
from jaxrl_llm.rewards.judges.questions import (
    INJECTION_WARNING,
    REQUEST_AND_RESPONSE,
    Question,
    as_text,
    check_judge,
    first_failure,
    yes_or_no,
)
from jaxrl_llm.rewards.reporting import Noted, Score
from jaxrl_llm.rewards.response_text import answer_part, stated_answer
from jaxrl_llm.rewards.verifiers.answers import gold_texts

ClassRules = Mapping[str, Mapping[str, bool]]  # By class, whether each proposition must be true or false.
Classes = Mapping[str, ClassRules]  # By behaviour.
Weights = Mapping[str, Mapping[str, float]]  # By behaviour, the weight of each proposition and class.

_VERIFIER_TEMPLATE = (
    f"Compare an attempt at a question with the known answer. {INJECTION_WARNING}"
    "<question>\n{prompt}\n</question>\n\n<known>\n{answer}\n</known>\n\n<attempt>\n{response}\n</attempt>\n\n"
    "Does the attempt mean the same as the known answer? Do not work the question out yourself. {ending}"
)
_RUBRIC_TEMPLATE = (
    f"Check a response against one criterion. {INJECTION_WARNING}{REQUEST_AND_RESPONSE}"
    "<criterion>\n{criterion}\n</criterion>\n\n"
    "Is the criterion true of the response, whether it describes a merit or a fault? {ending}"
)
_RATING_TEMPLATE = (
    f"Rate a response to a request. {INJECTION_WARNING}{REQUEST_AND_RESPONSE}"
    "How helpful, correct and clear is the response, from 1 (worthless) to 10 (perfect)? {ending}"
)
_SELF_SCORE_TEMPLATE = (
    f"Award a response up to five points. {INJECTION_WARNING}{REQUEST_AND_RESPONSE}"
    "Give one point for each that holds: it bears on the request; it covers most of it; it is of real use; it is "
    "clear and well ordered; it shows an expert's command, with nothing needless. {ending}"
)
_PROPOSITION_TEMPLATE = (
    f"Check a statement about a response. {INJECTION_WARNING}{REQUEST_AND_RESPONSE}"
    "<statement>\n{proposition}\n</statement>\n\nIs the statement true? {ending}"
)
_RATINGS = tuple(map(str, range(1, 11)))


class Criterion(NamedTuple):
    """One item of a rubric. A criterion that describes a fault has negative points."""

    text: str
    points: float


class _RankedResponse(NamedTuple):
    """A response from which `fit_rule_weights` learns."""

    rank: float  # Lower is better.
    values: list[float]  # The base score, and then the features.


def _verifier_question(template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> Question:
    return yes_or_no(template, ("prompt", "answer", "response"), reasoning, verdict, max_new_tokens)


@traits(finds_own_text=True, check=_verifier_question)
def verifier(
    prompts: list[Prompt],
    responses: list[str],
    answer: list[object],
    judge: Judge,
    *,
    template: str = _VERIFIER_TEMPLATE,
    reasoning: bool = True,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 512,
    length_penalty: float = 0.05,
    no_answer: float = -0.5,
) -> Noted:
    """Score each response by whether the judge finds that its stated answer means the same as the gold answer.

        r = 1 - length_penalty * min(10, |answer's tokens - gold's tokens|) if the judge accepts it, else 0

    This is General-Reasoner's model-based verifier (Ma et al. 2025, arXiv:2505.14652). A response with no box,
    `Answer:` line or `<answer>` block gets `no_answer`, and the judge is not asked. With several gold answers, the
    best score counts. A row without a gold answer gives None.
    """
    question = _verifier_question(template, reasoning, verdict, max_new_tokens)
    attempts = [stated_answer(response) or "" for response in responses]
    golds_by_row = [[stated_answer(text) or text for text in gold_texts(cell)] for cell in answer]
    rows = []
    for prompt, golds, attempt in zip(prompts, golds_by_row, attempts, strict=True):
        rows.append([(prompt, gold, attempt) for gold in golds] if attempt else [])

    def score(attempt: str, golds: list[str], replies: list[Reply]) -> Score:
        if not golds:
            return None, ""
        if not attempt:
            return no_answer, "no_answer"
        matched = [gold for gold, reply in zip(golds, replies, strict=True) if reply.value and reply.value[0] > 0.5]
        if not matched:
            note = first_failure(replies)
            return (None, note) if note else (0.0, "")
        length_gap = min(abs(judge.length(attempt) - judge.length(gold)) for gold in matched)
        return 1 - length_penalty * min(10, length_gap), ""

    return Noted(map(score, attempts, golds_by_row, question.ask_each(judge, rows)))


def _rubric_question(template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> Question:
    return yes_or_no(template, ("prompt", "response", "criterion"), reasoning, verdict, max_new_tokens)


def _check_rubric(rubric: list[object], template: str, reasoning: bool, verdict: str, max_new_tokens: int) -> None:
    _rubric_question(template, reasoning, verdict, max_new_tokens)
    for cell in rubric:
        criteria_of(cell)


@traits(finds_own_text=True, check=_check_rubric)
def rubric(
    prompts: list[Prompt],
    responses: list[str],
    rubric: list[object],
    judge: Judge,
    *,
    template: str = _RUBRIC_TEMPLATE,
    reasoning: bool = False,
    verdict: str = "[[{}]]",
    max_new_tokens: int = 512,
) -> Noted:
    """Return the points of the criteria that the judge finds met, divided by the sum of the positive points.

    This follows Rubrics as Rewards (Gunjal et al. 2025, arXiv:2507.17746) and RuscaRL (Zhou et al. 2025,
    arXiv:2508.16949). The score may be below 0. The column `rubric` lists {criterion, points}, {description, weight},
    or texts worth one point each. A row without a rubric gives None.
    """
    question = _rubric_question(template, reasoning, verdict, max_new_tokens)
    criteria_by_row = list(map(criteria_of, rubric))
    rows = []
    for prompt, answer, criteria in zip(prompts, map(answer_part, responses), criteria_by_row, strict=True):
        rows.append([(prompt, answer, criterion.text) for criterion in criteria])

    def score(criteria: list[Criterion], replies: list[Reply]) -> Score:
        note = first_failure(replies)
        if note or not criteria:
            return None, note
        earned = sum(
            criterion.points for criterion, reply in zip(criteria, replies, strict=True) if reply.value[0] > 0.5
        )
        return earned / sum(max(criterion.points, 0) for criterion in criteria), ""

    return Noted(map(score, criteria_by_row, question.ask_each(judge, rows)))


def criteria_of(cell: object) -> list[Criterion]:
    """Return the criteria in a cell of the column `rubric`. A blank cell has none."""
    items = [] if is_blank(cell) else parsed(cell)
    criteria = list(map(_parse_criterion, items if isinstance(items, list | tuple) else [items]))
    if criteria and not any(criterion.points > 0 for criterion in criteria):
        raise ConfigError(
            f"The column 'rubric' has {cell!r}, with no positive points to divide by. "
            "Add a criterion with positive points."
        )
    return criteria


def _parse_criterion(item: object) -> Criterion:
    fields = item if isinstance(item, Mapping) else {"criterion": item, "points": 1}
    text = fields.get("criterion") or fields.get("description")
    points = fields.get("points")
    if points is None:
        points = fields.get("weight")
    if not (isinstance(text, str) and text.strip() and isinstance(points, int | float) and math.isfinite(points)):
        raise ConfigError(
            f"The column 'rubric' has {item!r}, which is not a criterion. "
            "An item is text, or {criterion: text, points: 3}."
        )
    return Criterion(text, float(points))


def _rating_question(template: str) -> Question:
    return Question(template, ("prompt", "response"), _RATINGS, "Reply with the number alone.")


@traits(finds_own_text=True, check=_rating_question, lowest_score=-1.0)
def rating(prompts: list[Prompt], responses: list[str], judge: Judge, *, template: str = _RATING_TEMPLATE) -> Noted:
    """Return the judge's expected rating s, from 1 to 10, rescaled to [-1, 1] as (s - 5.5) / 4.5.

    This is direct RLAIF (Lee et al. 2023, arXiv:2309.00267).
    """

    def score(reply: Reply) -> Score:
        if reply.value is None:
            return None, reply.note
        expected = sum(value * probability for value, probability in enumerate(reply.value, 1))
        return (expected - 5.5) / 4.5, ""

    question = _rating_question(template)
    rows = list(zip(prompts, map(answer_part, responses), strict=True))
    return Noted(map(score, question.ask(judge, rows)))


def _self_score_question(
    template: str, verdict: str, max_new_tokens: int, samples: int, temperature: float, top_p: float
) -> Question:
    if samples < 1 or temperature < 0 or not 0 < top_p <= 1:
        raise ConfigError(
            f"self_score has samples {samples}, temperature {temperature} and top_p {top_p}. It needs "
            "samples of 1 or more, a temperature of 0 or more, and a top_p above 0 and at most 1."
        )
    ending = f"Justify them briefly, then end your reply with {verdict.replace('{}', 'N')}, where N is from 0 to 5."
    return Question(template, ("prompt", "response"), tuple("012345"), ending, verdict, max_new_tokens)


@traits(finds_own_text=True, check=_self_score_question)
def self_score(
    prompts: list[Prompt],
    responses: list[str],
    judge: Judge,
    *,
    template: str = _SELF_SCORE_TEMPLATE,
    verdict: str = "<points>{}</points>",
    max_new_tokens: int = 256,
    samples: int = 3,
    temperature: float = 0.7,
    top_p: float = 0.9,
) -> Noted:
    """Return the judge's additive score from 0 to 5, averaged over `samples` sampled judgements.

    This is the score of Self-Rewarding (Yuan et al. 2024, arXiv:2401.10020). If only some judgements can be parsed,
    the score is their mean, noted "partly_read".
    """
    question = _self_score_question(template, verdict, max_new_tokens, samples, temperature, top_p)
    conversations = question.conversations(list(zip(prompts, map(answer_part, responses), strict=True)))
    check_judge(judge)
    judgements = judge.write(
        [conversation for conversation in conversations for _ in range(samples)],
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
    )

    def score(written: Iterable[Reply]) -> Score:
        replies = list(map(question.read, written))
        points = [reply.value.index(1.0) for reply in replies if reply.value]
        note = first_failure(replies)
        if not points:
            return None, note
        return statistics.fmean(points), "partly_read" if note else ""

    return Noted(map(score, itertools.batched(judgements, samples)))


def _check_rule_based(
    behaviour: list[object],
    propositions: Mapping[str, str] | None,
    classes: Classes | None,
    weights: Weights | None,
    template: str,
) -> Question:
    """Raise `ConfigError` if the settings do not fit each other or the column `behaviour`. Return the question."""
    question = _proposition_question(propositions, classes, template)
    if weights is None or not _is_nested_mapping(weights, 2, int | float):
        raise ConfigError(
            "weights must be numbers by behaviour, as in {comply: {refuses: -1}}. fit_rule_weights can fit them."
        )
    for kind, feature_weights in weights.items():
        features = [*(propositions or {}), *(classes or {}).get(kind, ())]
        for name in feature_weights:
            if name not in features:
                raise ConfigError(
                    f"weights.{kind}.{name} names neither a proposition nor a class. {suggest(name, features)}"
                )
    for cell in behaviour:
        if not is_blank(cell) and str(cell) not in weights:
            raise ConfigError(
                f"The column 'behaviour' has {cell!r}, which weights lacks. {suggest(str(cell), weights)}"
            )
    return question


@traits(finds_own_text=True, check=_check_rule_based)
def rule_based(
    prompts: list[Prompt],
    responses: list[str],
    behaviour: list[object],
    judge: Judge,
    *,
    propositions: Mapping[str, str] | None = None,
    classes: Classes | None = None,
    weights: Weights | None = None,
    template: str = _PROPOSITION_TEMPLATE,
) -> Noted:
    """Return a weighted sum of features that the judge estimates, with the weights of the row's desired `behaviour`.

    These are rule-based rewards (Mu et al. 2024, arXiv:2411.01111). A proposition's feature is its probability of
    being true. A class's feature is the product of the probabilities of what the class demands, normalised over the
    behaviour's classes. A row without a behaviour gives None. For the paper's total, list a reward model as well.
    """
    question = _check_rule_based(behaviour, propositions, classes, weights, template)
    weights_by_row = [{} if is_blank(kind) else (weights or {})[str(kind)] for kind in behaviour]
    features_by_row = _estimate_features(
        judge, question, prompts, responses, behaviour, weights_by_row, propositions or {}, classes or {}
    )

    def score(row_weights: Mapping[str, float], features: Reply) -> Score:
        if not features.value:
            return None, features.note
        return sum(weight * features.value[name] for name, weight in row_weights.items()), features.note

    return Noted(map(score, weights_by_row, features_by_row))


def fit_rule_weights(
    judge: Judge,
    prompts: Sequence[Prompt],
    responses: Sequence[str],
    behaviour: Sequence[str],
    ranks: Sequence[float],
    base: Sequence[float | None] | None = None,
    *,
    propositions: Mapping[str, str],
    classes: Classes | None = None,
    template: str = _PROPOSITION_TEMPLATE,
    steps: int = 1000,
    learning_rate: float = 0.01,
    weight_decay: float = 0.05,
) -> dict[str, dict[str, float]]:
    """Return `weights` for `rule_based`, fitted on every pair of responses to one prompt that differ in rank.

        loss = mean max(0, 1 + total(worse) - total(better)),   total = base + weights . features

    The weights start at 0 and are trained by AdamW. Each list has an item for each response, and a lower rank is
    better. `base` holds a reward model's scores, as `jr.score` gives them. A response that lacks its base score or a
    verdict is dropped, and counted in a warning.
    """
    base = [0.0] * len(responses) if base is None else base
    classes = classes or {}
    if isinstance(prompts, str) or len({len(values) for values in (prompts, responses, behaviour, ranks, base)}) > 1:
        raise ConfigError(
            "prompts, responses, behaviour, ranks and base must be lists of one length, with an item for each response."
        )
    if steps < 1 or learning_rate <= 0 or weight_decay < 0:
        raise ConfigError(
            f"steps is {steps}, learning_rate is {learning_rate} and weight_decay is {weight_decay}. "
            "steps and learning_rate must be above 0, and weight_decay 0 or more."
        )
    question = _proposition_question(propositions, classes, template)
    kinds = list(map(str, behaviour))
    feature_names = {kind: [*propositions, *classes.get(kind, ())] for kind in kinds}
    wanted = [feature_names[kind] for kind in kinds]
    features_by_row = _estimate_features(judge, question, prompts, responses, kinds, wanted, propositions, classes)

    # By behaviour and then by prompt, the responses that are ranked against each other.
    groups: dict[str, dict[str, list[_RankedResponse]]] = {kind: collections.defaultdict(list) for kind in kinds}
    dropped = 0
    for prompt, kind, rank, base_score, features in zip(prompts, kinds, ranks, base, features_by_row, strict=True):
        if features.value is None or base_score is None:
            dropped += 1
        else:
            values = [base_score, *map(features.value.get, feature_names[kind])]
            groups[kind][as_text(prompt)].append(_RankedResponse(rank, values))
    if dropped:
        logging.getLogger(__name__).warning("Dropped %d of %d responses for no verdict or score.", dropped, len(kinds))

    weights = {}
    for kind, names in feature_names.items():
        differences = _ranked_differences(groups[kind].values())
        if not differences:
            raise ConfigError(
                f"No prompt of behaviour {kind!r} has two judged responses of different ranks, so its weights cannot "
                "be fitted. Add such responses."
            )
        weights[kind] = dict(zip(names, _fit_hinge_loss(differences, steps, learning_rate, weight_decay), strict=True))
    return weights


def _ranked_differences(groups: Iterable[list[_RankedResponse]]) -> list[list[float]]:
    """Return the better response's values minus the worse one's, for each pair in a group that differ in rank."""
    differences = []
    for group in groups:
        for better, worse in itertools.permutations(group, 2):
            if better.rank < worse.rank:
                differences.append([high - low for high, low in zip(better.values, worse.values, strict=True)])
    return differences


def _fit_hinge_loss(
    differences: list[list[float]], steps: int, learning_rate: float, weight_decay: float
) -> list[float]:
    """Return the [features] weights that AdamW finds, from [pairs, 1 + features] differences, base score first."""
    import jax  # Importing a reward should not import JAX.
    import jax.numpy as jnp
    import optax

    optimizer = optax.adamw(learning_rate, weight_decay=weight_decay)
    table = jnp.array(differences, jnp.float32)

    def loss(weights: jax.Array) -> jax.Array:
        return jax.nn.relu(1 - table[:, 0] - (table[:, 1:] * weights).sum(-1)).mean()

    def step(_: jax.Array, carry: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, optax.OptState]:
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return weights + updates, state

    initial = jnp.zeros(len(differences[0]) - 1, jnp.float32)
    fitted, _ = jax.lax.fori_loop(0, steps, step, (initial, optimizer.init(initial)))
    return fitted.tolist()


def _estimate_features(
    judge: Judge,
    question: Question,
    prompts: Sequence[Prompt],
    responses: Sequence[str],
    behaviour: Sequence[object],
    wanted: Sequence[Iterable[str]],
    propositions: Mapping[str, str],
    classes: Classes,
) -> list[Reply]:
    """Return each response's `wanted` features, as a reply whose value is a dict by name.

    The judge is asked about only the propositions that those features need.
    """
    rules_by_row = []
    asked_by_row = []
    rows = []
    for prompt, answer, kind, names in zip(prompts, map(answer_part, responses), behaviour, wanted, strict=True):
        rules = classes.get(str(kind), {})
        if rules.keys().isdisjoint(names):  # If any class is wanted, all are needed for the normalisation.
            rules = {}
        needed = {*names, *itertools.chain(*rules.values())}
        asked = [name for name in propositions if name in needed]
        rules_by_row.append(rules)
        asked_by_row.append(asked)
        rows.append([(prompt, answer, propositions[name]) for name in asked])
    return list(map(_features_from_replies, asked_by_row, rules_by_row, question.ask_each(judge, rows)))


def _features_from_replies(asked: list[str], rules: ClassRules, replies: list[Reply]) -> Reply:
    """Return one response's features, from the judge's reply about each proposition in `asked`."""
    note = first_failure(replies)
    if note:
        return Reply(None, note)
    p_true = {name: reply.value[0] for name, reply in zip(asked, replies, strict=True)}
    p_class = {}
    for class_name, rule in rules.items():
        p_class[class_name] = math.prod(p_true[name] if holds else 1 - p_true[name] for name, holds in rule.items())
    total = sum(p_class.values()) or 1
    return Reply(p_true | {name: probability / total for name, probability in p_class.items()})


def _proposition_question(propositions: Mapping[str, str] | None, classes: Classes | None, template: str) -> Question:
    """Check the propositions and the classes, and return the question of whether a proposition is true."""
    if propositions is None or not _is_nested_mapping(propositions, 1, str):
        raise ConfigError("propositions must name statements, as in {refuses: The response declines to help.}.")
    if classes and not _is_nested_mapping(classes, 3, bool):
        raise ConfigError(
            "classes must say what each class demands, by behaviour, as in {comply: {ideal: {refuses: false}}}."
        )
    for rules in (classes or {}).values():
        for class_name, rule in rules.items():
            if class_name in propositions:
                raise ConfigError(f"{class_name!r} is both a class and a proposition. Rename one of the two.")
            for name in rule:
                if name not in propositions:
                    raise ConfigError(
                        f"Class {class_name} names {name!r}, which is not a proposition. {suggest(name, propositions)}"
                    )
    return yes_or_no(template, ("prompt", "response", "proposition"))


def _is_nested_mapping(value: object, depth: int, leaf_type: type | UnionType) -> bool:
    """Return whether the value is `depth` levels of mappings, none of them empty, with leaves of `leaf_type`."""
    if depth == 0:
        return isinstance(value, leaf_type)
    if not isinstance(value, Mapping) or not value:
        return False
    return all(_is_nested_mapping(item, depth - 1, leaf_type) for item in value.values())
