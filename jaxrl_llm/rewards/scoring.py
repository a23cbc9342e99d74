"""The scoring stage of a step: running all of a run's rewards over a batch of responses.

`Scorer` runs the rewards in stages, so that a reward can read the scores of earlier ones. Within a stage the rewards
run concurrently where they can, and each receives the arguments that it names. A pairwise reward, which takes
`rivals`, says how likely a response is to be preferred to an opponent, and `win_rates` turns that into a score.
"""

import dataclasses
import functools
import itertools
import logging
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.data.dataset_summary import summary_of
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.row_formats import Record, read_record
from jaxrl_llm.data.transcripts import Episode
from jaxrl_llm.errors import ConfigError, RewardError
from jaxrl_llm.rewards.calling import RewardResult, call_reward
from jaxrl_llm.rewards.failures import IDENTICAL, OutageMonitor, is_responses_fault, with_worst_scores
from jaxrl_llm.rewards.reporting import numeric_means
from jaxrl_llm.rewards.response_text import split_steps
from jaxrl_llm.rewards.specification import (
    READS,
    SUPPLIED,
    SUPPLIED_IF_NAMED,
    Reward,
    check_columns,
    check_dataset,
    reward_stages,
)
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.waiting import in_daemon_thread, waiting_for

if TYPE_CHECKING:
    from jaxrl_llm.models.model import Model
    from jaxrl_llm.rewards.early_scores import EarlyScores

RewardResults = dict[str, list[RewardResult]]  # By reward, a result for each response.
# Takes (group indices, first texts, second texts), and returns the probability that each first text is preferred.
Compare = Callable[[list[int], list[str], list[str]], list[RewardResult]]
DeviceWork = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """Training progress, under the names that TRL's reward functions read."""

    global_step: int  # The number of steps finished.
    max_steps: int
    epoch: float


class ScoringContext(NamedTuple):
    """What the rewards may need to know about the run when they score a batch.

    Attributes:
        trainer_state: The run's progress.
        policy: The model that wrote the responses, which may also be their judge.
        seed: The seed of a local judge's samples.
    """

    trainer_state: TrainerState
    policy: "Model"
    seed: int


class Sample(NamedTuple):
    """One response to be scored.

    Attributes:
        example: The row whose prompt the response answers.
        group: The index of that prompt in the batch. The samples of a group must be adjacent.
        response: The response's text.
        ids: The response's tokens.
        truncated: Whether the response was cut off at the token limit.
        rivals: The opponents: the texts with which a pairwise reward compares the response.
        earlier: The scores of the rewards that have already run.
        episode: The multi-turn episode, if the response is one.
        decoded: The response's text before any `<think>` tags were restored, if it is known.
        failures: The notes of the earlier rewards that could not score the response.
    """

    example: Example
    group: int
    response: str
    ids: list[int]
    truncated: bool
    rivals: list[str]
    earlier: dict[str, float | None]
    episode: Episode | None = None
    decoded: str | None = None
    failures: Mapping[str, str] = types.MappingProxyType({})

    @property
    def written(self) -> str:
        """Return the response as it was sampled."""
        return self.response if self.decoded is None else self.decoded


class Scorer:
    """The rewards of a run, ready to score responses to the prompts of `datasets`.

    Building a scorer raises `ConfigError` if the datasets lack what a reward needs.
    """

    def __init__(
        self, rewards: Sequence[Reward], datasets: Sequence[Sequence[Example]], prompt_column: str, chat: bool
    ) -> None:
        self.rewards = rewards
        self.stages = reward_stages(rewards)  # The rewards, in the stages in which they run.
        self.prompt_column = prompt_column
        self.chat = chat
        columns = list(dict.fromkeys(name for examples in datasets for name in summary_of(examples).columns))
        self.columns = [name for name in columns if name not in SUPPLIED]
        self._warned: set[str] = set()
        self._outages = OutageMonitor()
        check_columns(rewards, columns, prompt_column)
        for examples in datasets:
            if examples:
                check_dataset(rewards, examples, self.columns)

    def __call__(
        self,
        samples: list[Sample],
        context: ScoringContext,
        meanwhile: DeviceWork | None,
        early: "EarlyScores | None" = None,
    ) -> RewardResults:
        """Return every reward's result for every sample. All hosts call this together, and all get every result.

        `meanwhile` is device work to overlap with the rewards. It runs once if any reward runs in the background, and
        otherwise not at all. `early` has the rewards that were started on each of this host's groups as it ended.
        """
        results: RewardResults = {}
        for stage in self.stages:
            if any(reward.in_background for reward in stage):
                results |= self._score_stage(stage, samples, context, meanwhile, early)
                meanwhile = None
            else:
                results |= self._score_stage(stage, samples, context, None, None)
            for reward in stage:
                raw = results[reward.name]
                called = [_result_without_call(reward, sample) is None for sample in samples]
                self._outages.observe(reward, raw, called, context.trainer_state.global_step)
                final = with_worst_scores(reward, raw, called)
                self._warn_of_failures(reward, raw, final)
                self._warn_of_partial_none(reward, samples, raw, called)
                samples = list(map(functools.partial(_with_result, reward.name), samples, raw, final))
                results[reward.name] = final
        return results

    def record(self, example: Example) -> Record:
        """Return the example's prompt as a record, with its row's system prompt and tools."""
        return dataclasses.replace(read_record(example.row, self.prompt_column, self.chat), prompt=example.prompt)

    def own_answer(self, example: Example) -> list[str]:
        """Return a list of the row's own response, or an empty list. It is the opponent of a lone sampled response."""
        record = read_record(example.row, self.prompt_column, self.chat)
        content = record.single() or next((answer.content for answer in record.pair()), None)
        if content is None:
            return []
        return [content if isinstance(content, str) else str(content[-1]["content"])]

    def check_rivals(self, datasets: Iterable[Sequence[Example]]) -> None:
        """Raise `ConfigError` if all rewards are pairwise, and a dataset's rows have no response to compare with.

        Call this for the datasets whose prompts get one sampled response each.
        """
        counting = [reward for reward in self.rewards if reward.counts]
        if not counting or not all(reward.pairwise for reward in counting):
            return
        for examples in datasets:
            if not any(map(self.own_answer, examples)):
                raise ConfigError(
                    f"Reward {counting[0].name} compares two responses, but {examples[0].where} and the rows after "
                    "it get one response each, and have no 'completion' or 'chosen' to compare it with. "
                    "Add one of those columns, or a reward that scores a single response."
                )

    def _score_stage(
        self,
        stage: list[Reward],
        samples: list[Sample],
        context: ScoringContext,
        meanwhile: DeviceWork | None,
        early: "EarlyScores | None",
    ) -> RewardResults:
        """Run one stage. A reward on the mesh scores all samples, and the other rewards split the groups by host."""
        groups = _split_groups(samples)
        host_groups = [groups[index] for index in hosts.share(len(groups))]
        score = functools.partial(self.score, context)

        pending: list[tuple[str, Future[list[RewardResult]]]] = []
        for reward in stage:
            if early and reward.name in early.futures:
                pending += [(reward.name, early.futures[reward.name][group[0].group]) for group in host_groups]
            elif reward.in_background:
                for chunk in _chunks(host_groups, reward.threads or 1):
                    pending.append((reward.name, in_daemon_thread(functools.partial(score, reward, chunk), "reward")))

        results: RewardResults = {}
        for reward in stage:
            if reward.on_mesh:
                with waiting_for(f"reward {reward.name}", may_abandon=False):
                    results[reward.name] = hosts.agreed(functools.partial(score, reward, samples))
        if meanwhile:
            meanwhile()

        def finish_on_this_host() -> RewardResults:
            host_results: RewardResults = {}
            for reward in stage:
                if not reward.on_mesh and not reward.in_background:
                    with waiting_for(f"reward {reward.name}"):
                        host_results[reward.name] = score(reward, list(itertools.chain(*host_groups)))
            for name, future in pending:
                with waiting_for(f"reward {name}"):
                    host_results.setdefault(name, []).extend(future.result())
            return host_results

        by_host = hosts.gather(hosts.agreed(finish_on_this_host))
        for reward in stage:
            if not reward.on_mesh:  # Results travel between hosts as JSON, which turns each into a plain list.
                results[reward.name] = [
                    RewardResult(*fields) for host in by_host for fields in host.get(reward.name, ())
                ]
        return results

    def score(self, context: ScoringContext, reward: Reward, samples: list[Sample]) -> list[RewardResult]:
        """Return one reward's result for each sample, calling the reward only for the samples that pass its gate."""
        decided = [_result_without_call(reward, sample) for sample in samples]
        passed = [sample for sample, result in zip(samples, decided, strict=True) if result is None]
        score = self._score_pairwise if reward.pairwise else self._call
        scored = iter(score(context, reward, passed) if passed else ())
        return [next(scored) if result is None else result for result in decided]

    def _score_pairwise(self, context: ScoringContext, reward: Reward, samples: list[Sample]) -> list[RewardResult]:
        """Return each sample's win rate under a pairwise reward."""
        groups = _split_groups(samples)
        templates = [group[0]._replace(episode=None, decoded=None) for group in groups]

        def compare(group_indices: list[int], firsts: list[str], seconds: list[str]) -> list[RewardResult]:
            pairs = [
                templates[index]._replace(response=first, rivals=[second])
                for index, first, second in zip(group_indices, firsts, seconds, strict=True)
            ]
            return self._call(context, reward, pairs)

        texts = [[sample.response for sample in group] for group in groups]
        opponents = [group[0].rivals for group in groups]
        return win_rates(reward.name, compare, texts, opponents, worst=float(reward.lower_is_better))

    def _call(self, context: ScoringContext, reward: Reward, samples: list[Sample]) -> list[RewardResult]:
        """Call the reward once, with the columns and supplied arguments that it takes."""
        read = READS[reward.reads]
        earlier_rewards = list(itertools.takewhile(lambda other: other is not reward, self.rewards))
        per_sample: dict[str, Callable[[Sample], object]] = {
            "prompts": lambda sample: sample.example.prompt,
            "completions": lambda sample: _completion(reward, sample),
            "responses": lambda sample: sample.written if reward.stepwise else read(sample.response),
            "rivals": lambda sample: read(sample.rivals[0]),
            "completion_ids": lambda sample: sample.ids,
            "truncated": lambda sample: sample.truncated,
            "group_ids": lambda sample: sample.group,
            "other_scores": lambda sample: {other.name: sample.earlier[other.name] for other in earlier_rewards},
            "episodes": lambda sample: sample.episode,
            "environments": lambda sample: _environment(reward, sample),
            "_records": lambda sample: self.record(sample.example),
        }
        by_kind = ["rivals"] if reward.pairwise else ["completion_ids", "truncated"]
        offered = ["prompts", "completions", "responses", *by_kind, "trainer_state"]
        steps = [_steps(reward, sample) for sample in samples] if reward.stepwise else []

        arguments: dict[str, object] = {}
        for name in reward.receives(self.columns):
            arguments[name] = [sample.example.row.get(name) for sample in samples]
        for name in reward.receives(offered, SUPPLIED_IF_NAMED):
            if name == "judge":
                assert reward.judge is not None, "The config gives a judge to every reward that takes one."
                arguments[name] = reward.judge.at(context.policy, context.seed)
            elif name == "trainer_state":
                arguments[name] = context.trainer_state
            elif name == "response_steps":
                arguments[name] = steps
            else:
                arguments[name] = [per_sample[name](sample) for sample in samples]
        return call_reward(reward, arguments, len(samples), list(map(len, steps)))

    def _warn_of_failures(self, reward: Reward, raw: list[RewardResult], final: list[RewardResult]) -> None:
        """Warn once of each kind of failure, and say what became of the response."""
        for before, after in zip(raw, final, strict=True):
            if not before.failed:
                continue
            if after.has_score:
                outcome = "which gets its worst score"
            elif reward.counts:
                outcome = "which is left out"
            else:
                outcome = "which keeps its other scores"
            metric = f"reward/{reward.name}/{before.note}"
            self._warn_once(
                f"Reward {reward.name} could not score a response ({before.note}), {outcome}. "
                f"The metric {metric} counts these."
            )

    def _warn_of_partial_none(
        self, reward: Reward, samples: list[Sample], raw: list[RewardResult], called: list[bool]
    ) -> None:
        """Warn if a group has both a bare None and a score.

        Whether a reward applies depends on the row, so that None is probably a failure.
        """
        pairs = list(itertools.compress(zip(samples, raw, strict=True), called))
        groups_with_score = {sample.group for sample, result in pairs if result.has_score}
        groups_with_none = {sample.group for sample, result in pairs if result.not_applicable}
        if reward.counts and groups_with_score & groups_with_none:
            self._warn_once(
                f"Reward {reward.name} returned None for only some responses to a prompt. None means that the reward "
                "does not apply, which can be better than a low score. If it failed, return its lowest score instead."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            logging.getLogger(__name__).warning("%s", message)
            self._warned.add(message)


def win_rates(
    name: str, compare: Compare, groups: Sequence[Sequence[str]], rivals: Sequence[Sequence[str]], worst: float = 0.0
) -> list[RewardResult]:
    """Return each response's mean probability of beating its group's opponents, `rivals`, under the reward `name`.

    Each pair of texts is judged once in each order, so that a judge's position bias cancels. An opponent with the same
    text counts as a tie of 0.5 and is not judged. A response gets the first note of its comparisons, and the mean of
    the numbers that they logged.

    A failed comparison that either text may have caused counts as `worst` for both, so that a losing response gains
    nothing by breaking the judge. A comparison that failed because of a service is left out. If every comparison
    failed, the judge is broken, and no text is blamed.
    """
    compared = _compare_in_both_orders(compare, groups, rivals)
    for result in compared.values():
        if result.score < 0 or result.score > 1:
            raise RewardError(
                f"Reward {name} takes rivals and returned {result.score:g}. It must return probabilities, from 0 to 1."
            )
    judge_works = any(result.has_score for result in compared.values())

    def win_probability(result: RewardResult, shown_first: bool) -> float:
        if judge_works and is_responses_fault(result.score, result.note):
            return worst
        return result.score if shown_first else 1 - result.score

    def win_rate(group: int, response: str) -> RewardResult:
        others = [opponent for opponent in rivals[group] if opponent != response]
        ties = rivals[group].count(response)
        if ties and not others:
            return RewardResult(0.5, IDENTICAL)
        comparisons = [(compared[group, response, other], compared[group, other, response]) for other in others]
        wins = [[win_probability(first, True), win_probability(second, False)] for first, second in comparisons]
        by_order = np.array(wins).reshape(-1, 2)  # [opponents, 2]
        by_order = by_order[~np.isnan(by_order).all(-1)]
        score = np.nan
        if len(by_order):
            score = float(np.nanmean(by_order, -1).sum() + ties / 2) / (len(by_order) + ties)
        note = next((result.note for result in itertools.chain(*comparisons) if result.note), "")
        logged = [first.logged for first, _ in comparisons if first.logged]
        return RewardResult(score, note, logged=logged[0] | numeric_means(logged) if logged else None)

    return [win_rate(group, response) for group, responses in enumerate(groups) for response in responses]


def _compare_in_both_orders(
    compare: Compare, groups: Sequence[Sequence[str]], opponents: Sequence[Sequence[str]]
) -> dict[tuple[int, str, str], RewardResult]:
    """Return the result for each distinct (group, first text, second text), from one call of `compare`."""
    forward = []
    for group, responses in enumerate(groups):
        for response in responses:
            forward += [(group, response, opponent) for opponent in opponents[group] if opponent != response]
    if not forward:
        return {}
    backward = [(group, second, first) for group, first, second in forward]
    pairs = list(dict.fromkeys(forward + backward))
    group_indices, firsts, seconds = zip(*pairs, strict=True)
    return dict(zip(pairs, compare(list(group_indices), list(firsts), list(seconds)), strict=True))


def _completion(reward: Reward, sample: Sample) -> Prompt:
    """Return the response in the form of TRL's `completions`: text after a text prompt, and otherwise messages."""
    reads_all = reward.reads == "response"
    text = sample.written if reads_all else READS[reward.reads](sample.response)
    if isinstance(sample.example.prompt, str):
        return text
    if sample.episode and reads_all:
        return list(sample.episode.messages)
    return [{"role": "assistant", "content": text}]


def _environment(reward: Reward, sample: Sample) -> object:
    """Return an episode's environment as the user wrote it, without any adapter around it."""
    environment = sample.episode and sample.episode.environment
    if environment is None:
        raise RewardError(
            f"Reward {reward.name} takes environments, but this response was not played in an environment. Set "
            "environment, or leave that parameter out."
        )
    return getattr(environment, "wrapped", environment)


def _steps(reward: Reward, sample: Sample) -> list[str]:
    """Return the steps that a process reward scores. In an episode, each turn is a step."""
    if sample.episode:
        return [turn.text for turn in sample.episode.turns]
    return split_steps(sample.written, reward.separator)


def _result_without_call(reward: Reward, sample: Sample) -> RewardResult | None:
    """Return the result that a failed environment or the reward's gate decides, or None if the reward must run."""
    if sample.episode and sample.episode.failure:
        # If the environment failed before the policy's first turn, the policy cannot have been the cause.
        return RewardResult(math.nan, "broke_environment" if sample.episode.turns else "")
    gate = reward.gate
    if gate is None:
        return None
    if gate.name in sample.failures:
        return RewardResult(math.nan, sample.failures[gate.name])
    gate_score = sample.earlier[gate.name]
    if gate_score is None:
        return RewardResult(math.nan)
    if gate_score > gate.above:
        return None
    if not isinstance(gate.otherwise, str):
        return RewardResult(math.nan if gate.otherwise is None else gate.otherwise)
    fallback_score = sample.earlier[gate.otherwise]
    if fallback_score is None:
        return RewardResult(math.nan, sample.failures.get(gate.otherwise, ""))
    return RewardResult(fallback_score)


def _with_result(name: str, sample: Sample, raw: RewardResult, final: RewardResult) -> Sample:
    """Return the sample with the score and any failure of the reward `name`, for later rewards to read."""
    failure = {name: raw.note} if raw.failed else {}
    score = final.score if final.has_score else None
    return sample._replace(earlier=sample.earlier | {name: score}, failures={**sample.failures, **failure})


def _split_groups(samples: list[Sample]) -> list[list[Sample]]:
    return [list(group) for _, group in itertools.groupby(samples, lambda sample: sample.group)]


def _chunks(groups: list[list[Sample]], count: int) -> list[list[Sample]]:
    """Return the samples in at most `count` consecutive chunks of whole groups."""
    bounds = sorted({len(groups) * index // count for index in range(count + 1)})
    return [list(itertools.chain(*groups[start:stop])) for start, stop in itertools.pairwise(bounds)]
