"""Pairwise rewards. A function that names `rivals` says how likely each response is to be preferred to its rival.

Scoring groups of responses with all the rewards: at once where they can be, and each with what it names.
"""

import dataclasses
import functools
import itertools
import logging
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.row_formats import Record, read_record
from jaxrl_llm.errors import ConfigError, RewardError
from jaxrl_llm.rewards.calling import Verdict, verdicts
from jaxrl_llm.rewards.failures import IDENTICAL, Outages, is_responses_fault, with_worst_scores
from jaxrl_llm.rewards.reporting import numeric_means
from jaxrl_llm.rewards.response_text import THINK, split_steps
from jaxrl_llm.rewards.specification import IF_NAMED, READS, SUPPLIED, Reward, check_columns, check_set, waves
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.waiting import in_daemon_thread, waiting_for

Duel = Callable[[list[int], list[str], list[str]], list[Verdict]]  # (groups, responses, rivals) -> chances


def win_rates(
    name: str, duel: Duel, groups: Sequence[Sequence[str]], rivals: Sequence[Sequence[str]], worst: float = 0.0
) -> list[Verdict]:
    """Each response's mean chance against its group's rivals. An equal text counts a half, unasked.

    Each two texts are judged in both orders, once, so that a judge's taste for the first cancels. A response has the
    first note of its duels, and numbers that were logged are averaged over them.

    A duel that either text may have broken counts as `worst` for both, so that spoiling a loss gains nothing. A duel
    that a service failed is left out. If no duel has a verdict, the judge is broken, and no text is blamed.
    """
    asked = [(p, a, b) for p, group in enumerate(groups) for a in group for b in rivals[p] if a != b]
    asked = list(dict.fromkeys([*asked, *((p, b, a) for p, a, b in asked)]))
    found = dict(zip(asked, duel(*map(list, zip(*asked, strict=True))) if asked else (), strict=True))  # type: ignore[arg-type]
    if wrong := [verdict.score for verdict in found.values() if verdict.score < 0 or verdict.score > 1]:
        raise RewardError(f"Reward {name} takes rivals and returned {wrong[0]:g}. It must return chances, from 0 to 1.")

    judge_works = any(not np.isnan(verdict.score) for verdict in found.values())

    def chance(verdict: Verdict, shown_first: bool) -> float:
        if judge_works and is_responses_fault(verdict.score, verdict.note):
            return worst
        return verdict.score if shown_first else 1 - verdict.score

    def rate(p: int, a: str) -> Verdict:
        duels = [(found[p, a, b], found[p, b, a]) for b in rivals[p] if a != b]
        if rivals[p] and not duels:
            return Verdict(0.5, IDENTICAL)
        each = np.array([[chance(first, True), chance(second, False)] for first, second in duels]).reshape(-1, 2)
        each = each[~np.isnan(each).all(-1)]
        ties, note = rivals[p].count(a), next((v.note for both in duels for v in both if v.note), "")
        score = float(np.nanmean(each, -1).sum() + ties / 2) / (len(each) + ties) if len(each) else np.nan
        logged = [first.logged for first, _ in duels if first.logged]
        return Verdict(score, note, logged=logged[0] | numeric_means(logged) if logged else None)

    return [rate(p, response) for p, group in enumerate(groups) for response in group]


def own_answer(record: Record) -> list[str]:
    """The row's own response, if it has one, for a held-out response to be compared with."""
    content: Any = record.single() or next((answer.content for answer in record.pair()), None)
    return [] if content is None else [content if isinstance(content, str) else str(content[-1]["content"])]


if TYPE_CHECKING:
    from jaxrl_llm.environments import Episode

Verdicts = dict[str, list[Verdict]]  # by reward, one for each response


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """Training progress, under the names that TRL's reward functions read."""

    global_step: int  # steps finished
    max_steps: int
    epoch: float


class Sample(NamedTuple):
    example: Example
    group: int
    response: str
    ids: list[int]
    truncated: bool
    rivals: list[str]
    earlier: dict[str, float | None]  # the scores so far
    episode: "Episode | None" = None
    reopened: bool = False  # whether `response` was given the `<think>` that its prompt opened and it never closed
    failures: Mapping[str, str] = types.MappingProxyType({})  # the notes of the earlier rewards that could not score it

    @property
    def written(self) -> str:
        """The response as it was sampled."""
        return self.response.removeprefix(THINK) if self.reopened else self.response


class Occasion(NamedTuple):
    trainer_state: TrainerState
    policy: Any  # the model that wrote the responses, which may be their judge
    seed: int


class Scorer:
    """Scores responses to the given datasets. What a reward could not be called with is refused here."""

    def __init__(
        self, rewards: Sequence[Reward], datasets: Sequence[list[Example]], prompt_column: str, chat: bool
    ) -> None:
        self.rewards, self.waves, self.prompt_column, self.chat = rewards, waves(rewards), prompt_column, chat
        columns = list(dict.fromkeys(name for examples in datasets for example in examples for name in example.row))
        self.columns = [name for name in columns if name not in SUPPLIED]
        self._warned: set[str] = set()
        self._outages = Outages()
        check_columns(rewards, columns, prompt_column)
        for examples in filter(None, datasets):
            check_set(rewards, examples, self.columns)

    def record(self, example: Example) -> Record:
        """With its row's system turn and tools."""
        return dataclasses.replace(read_record(example.row, self.prompt_column, self.chat), prompt=example.prompt)

    def own_answer(self, example: Example) -> list[str]:
        return own_answer(read_record(example.row, self.prompt_column, self.chat))

    def check_rivals(self, datasets: Iterable[list[Example]]) -> None:
        """For sets of which each prompt gets one response, and so needs an answer of its own to set that against."""
        counting = [reward for reward in self.rewards if reward.counts]
        for examples in datasets if counting and all(reward.pairwise for reward in counting) else ():
            if not any(map(self.own_answer, examples)):
                raise ConfigError(
                    f"Reward {counting[0].name} compares two responses, but {examples[0].where} and the rows after "
                    "it get one, and have no 'completion' or 'chosen' to compare it with. Add that, or another reward."
                )

    def __call__(self, samples: list[Sample], occasion: Occasion, meanwhile: Callable[[], Any] | None) -> Verdicts:
        """Every host gets every verdict. `meanwhile` is device work, to be done if a reward runs in the background."""
        found: Verdicts = {}
        for wave in self.waves:
            overlap = any(reward.in_background for reward in wave)
            found |= self._wave(wave, samples, occasion, meanwhile if overlap else None)
            meanwhile = None if overlap else meanwhile
            for reward in wave:
                given = found[reward.name]
                asked = [_unasked(reward, sample) is None for sample in samples]
                self._outages.observe(reward, given, asked, occasion.trainer_state.global_step)
                found[reward.name] = with_worst_scores(reward, given, asked)
                self._warn_of_failures(reward, given, found[reward.name])
                self._warn_of_gaps(reward, samples, given)
                samples = [_after(reward.name, *each) for each in zip(samples, given, found[reward.name], strict=True)]
        return found

    def _wave(
        self, wave: list[Reward], samples: list[Sample], occasion: Occasion, meanwhile: Callable[[], Any] | None
    ) -> Verdicts:
        """Each host takes its share of the groups, but for the rewards on the mesh."""
        groups = _groups(samples)
        own, score = [groups[p] for p in hosts.share(len(groups))], functools.partial(self._gated, occasion)
        pieces = [(r, piece) for r in wave if r.in_background for piece in _cut(own, r.threads or 1)]
        pending = [(r.name, in_daemon_thread(functools.partial(score, r, piece), "reward")) for r, piece in pieces]
        found: Verdicts = {}
        for reward in wave:
            if reward.on_mesh:
                with waiting_for(f"reward {reward.name}", may_abandon=False):
                    found[reward.name] = hosts.agreed(functools.partial(score, reward, samples))
        if meanwhile:
            meanwhile()

        def finish() -> Verdicts:
            mine: Verdicts = {}
            for reward in wave:
                if not reward.on_mesh and not reward.in_background:
                    with waiting_for(f"reward {reward.name}"):
                        mine[reward.name] = score(reward, list(itertools.chain(*own)))
            for name, future in pending:
                with waiting_for(f"reward {name}"):
                    mine.setdefault(name, []).extend(future.result())
            return mine

        shares = hosts.gather(hosts.agreed(finish))
        apart = (reward.name for reward in wave if not reward.on_mesh)
        return found | {name: [Verdict(*each) for share in shares for each in share.get(name, ())] for name in apart}

    def _gated(self, occasion: Occasion, reward: Reward, samples: list[Sample]) -> list[Verdict]:
        """Call the reward for the responses that pass its gate."""
        fixed = [_unasked(reward, sample) for sample in samples]
        passed = [sample for sample, verdict in zip(samples, fixed, strict=True) if verdict is None]
        asked = iter((self._duels if reward.pairwise else self._ask)(occasion, reward, passed) if passed else ())
        return [verdict or next(asked) for verdict in fixed]

    def _duels(self, occasion: Occasion, reward: Reward, samples: list[Sample]) -> list[Verdict]:
        groups = _groups(samples)

        def duel(places: list[int], responses: list[str], rivals: list[str]) -> list[Verdict]:
            asked = zip(places, responses, rivals, strict=True)
            alone = [group[0]._replace(episode=None, reopened=False) for group in groups]
            return self._ask(occasion, reward, [alone[p]._replace(response=a, rivals=[b]) for p, a, b in asked])

        texts = [[sample.response for sample in group] for group in groups]
        rivals = [group[0].rivals for group in groups]
        return win_rates(reward.name, duel, texts, rivals, worst=float(reward.lower_is_better))

    def _ask(self, occasion: Occasion, reward: Reward, samples: list[Sample]) -> list[Verdict]:
        read = READS[reward.reads]
        before = [r.name for r in itertools.takewhile(lambda r: r is not reward, self.rewards)]

        def completion(sample: Sample) -> Any:
            text = sample.written if reward.reads == "response" else read(sample.response)
            if sample.episode and not isinstance(sample.example.prompt, str) and reward.reads == "response":
                return list(sample.episode.messages)
            return text if isinstance(sample.example.prompt, str) else [{"role": "assistant", "content": text}]

        def steps(sample: Sample) -> list[str]:
            if sample.episode:
                return [turn.text for turn in sample.episode.turns]
            return split_steps(sample.written, reward.separator)

        each: dict[str, Callable[[Sample], Any]] = {
            "prompts": lambda sample: sample.example.prompt,
            "completions": completion,
            "responses": lambda sample: sample.written if reward.stepwise else read(sample.response),
        }
        if reward.pairwise:
            each["rivals"] = lambda sample: read(sample.rivals[0])
        else:
            each |= {"completion_ids": lambda sample: sample.ids, "truncated": lambda sample: sample.truncated}
        named: dict[str, Callable[[Sample], Any]] = {
            "group_ids": lambda sample: sample.group,
            "other_scores": lambda sample: {name: sample.earlier[name] for name in before},
            "response_steps": steps,
            "episodes": lambda sample: sample.episode,
            "_records": lambda sample: self.record(sample.example),
        }
        arguments: dict[str, Any] = {
            name: [sample.example.row.get(name) for sample in samples] for name in reward.receives(self.columns)
        }
        for name in reward.receives([*each, "trainer_state"], IF_NAMED):
            if name == "judge":
                arguments[name] = reward.judge.at(occasion.policy, occasion.seed)
            else:
                whole = name == "trainer_state"
                arguments[name] = occasion.trainer_state if whole else list(map((each | named)[name], samples))
        return verdicts(reward, arguments, len(samples))

    def _warn_of_failures(self, reward: Reward, given: list[Verdict], final: list[Verdict]) -> None:
        for before, after in zip(given, final, strict=True):
            if not (before.note and math.isnan(before.score)):
                continue
            if not math.isnan(after.score):
                outcome = "which gets its worst score"
            else:
                outcome = "which is left out" if reward.counts else "which keeps its other scores"
            counter = f"reward/{reward.name}/{before.note}"
            self._warn_once(
                f"Reward {reward.name} could not score a response ({before.note}), {outcome}. {counter} counts these."
            )

    def _warn_of_gaps(self, reward: Reward, samples: list[Sample], given: list[Verdict]) -> None:
        """Whether a reward applies depends on the row, so a bare None beside a score is probably a failure."""
        asked = [(s.group, v) for s, v in zip(samples, given, strict=True) if _unasked(reward, s) is None]
        scored = {group for group, verdict in asked if not math.isnan(verdict.score)}
        if reward.counts and any(math.isnan(v.score) and not v.note and group in scored for group, v in asked):
            self._warn_once(
                f"Reward {reward.name} returned None for only some responses to a prompt. None means that the reward "
                "does not apply, which can be better than a low score. If it failed, return its lowest score instead."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            logging.getLogger(__name__).warning("%s", message)
            self._warned.add(message)


def _unasked(reward: Reward, sample: Sample) -> Verdict | None:
    """Return the verdict on a response for which the reward is not to be called, or None if it is to be called."""
    if sample.episode and sample.episode.failure:  # Before its first turn, the policy cannot have been the cause.
        return Verdict(math.nan, "broke_environment" if sample.episode.turns else "")
    if (gate := reward.gate) is None:
        return None
    if gate.name in sample.failures:
        return Verdict(math.nan, sample.failures[gate.name])
    if (seen := sample.earlier[gate.name]) is None:
        return Verdict(math.nan)
    if seen > gate.above:
        return None
    if not isinstance(gate.otherwise, str):
        return Verdict(math.nan if gate.otherwise is None else gate.otherwise)
    other = sample.earlier[gate.otherwise]
    return Verdict(math.nan, sample.failures.get(gate.otherwise, "")) if other is None else Verdict(other)


def _after(name: str, sample: Sample, given: Verdict, final: Verdict) -> Sample:
    """Return the sample with what later rewards may know of the reward `name`."""
    failure = {name: given.note} if given.note and math.isnan(given.score) else {}
    score = None if math.isnan(final.score) else final.score
    return sample._replace(earlier=sample.earlier | {name: score}, failures={**sample.failures, **failure})


def _groups(samples: list[Sample]) -> list[list[Sample]]:
    return [list(group) for _, group in itertools.groupby(samples, lambda sample: sample.group)]


def _cut(groups: list[list[Sample]], count: int) -> list[list[Sample]]:
    """Into at most `count` runs of whole groups."""
    ends = sorted({len(groups) * n // count for n in range(count + 1)})
    return [list(itertools.chain(*groups[start:stop])) for start, stop in itertools.pairwise(ends)]
