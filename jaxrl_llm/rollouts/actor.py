"""Thinking that the prompt opened and the response never closed, which by its text alone looks like an answer.

What a rollout part acts through: it may generate and score as often as it likes.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.profiler import TraceAnnotation

from jaxrl_llm.data.chat_templates import Chat, Prompt, Renderer, with_note
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import prompt_ids
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.kernels import Origin
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.packing import Routes
from jaxrl_llm.models.passes import logp
from jaxrl_llm.rewards.judges.judge import is_still_thinking
from jaxrl_llm.rewards.response_text import THINK
from jaxrl_llm.rewards.scoring import Occasion, Sample, Scorer, TrainerState
from jaxrl_llm.rollouts.batch import Batch
from jaxrl_llm.rollouts.reward_arrays import with_verdicts
from jaxrl_llm.runtime.hosts import Aside
from jaxrl_llm.sampler.generate import Sampler, sample_keys

_LAST_TOKENS = 32  # enough for the tag spelled in single bytes, and the space after it


def opens_thinking(tokenizer: Any, example: Example) -> bool:
    """Return whether the response starts inside a think block. A prompt that only mentions the tag opens none."""
    last = example.prompt[-1] if isinstance(example.prompt, list) and example.prompt else {}
    if last.get("role") == "assistant" and is_still_thinking(str(last.get("content"))):
        return True
    ending = tokenizer.decode(list(example.ids[-_LAST_TOKENS:]), skip_special_tokens=False)
    return bool(ending.rstrip().endswith(THINK))


def reopened(tokenizer: Any, response: str, ids: Sequence[int], opened: bool) -> str:
    """Return the response with `<think>` in front if it ends inside thinking and its own text does not show that.

    `opened` says whether the prompt opened the block. A tokenizer that has the tags as special tokens leaves them out
    of the text, and an episode's text is only its last turn, so the tags are looked for in `ids`.
    """
    if THINK in response or "</think>" in response:
        return response
    if opened or THINK in tokenizer.all_special_tokens:
        whole = THINK * opened + tokenizer.decode(list(ids), skip_special_tokens=False)
        return THINK + response if is_still_thinking(whole) else response
    return response


@dataclasses.dataclass
class Actor:
    """One step's policy. For trees and turns, `sampler` offers a KV cache and `keys` the randomness."""

    sampler: Sampler
    scorer: Scorer
    group_size: int
    key: Array
    trainer_state: TrainerState
    seed: int = 0
    microbatch_tokens: int | None = None
    room: tuple[int, int] = (0, 0)  # [G, T] for the responses that the data gives
    chat: Chat = dataclasses.field(default_factory=Chat)
    judge: Any = None  # the run's, for a rollout that declares `judged`
    progress: float = 0.0  # the share of the run that is done
    max_prompt_tokens: int | None = None
    ref_logp: Callable[[Batch], np.ndarray] | None = None  # for the devices to compute while rewards run on the host
    exact: Model | None = None  # the policy, where the sampler's is a narrower one
    lag: int = 0  # steps by which the weights are older than those that will train on the batch
    update: Aside | None = None  # for the devices to do, once, when it has first generated
    groups_drawn: int = 0
    seconds_scoring: float = 0.0

    @functools.cached_property
    def _render(self) -> Renderer:
        return Renderer(self.sampler.model.tokenizer, self.chat)

    @property
    def model(self) -> Model:
        return self.exact or self.sampler.model

    @property
    def version(self) -> int:
        """The steps that its weights have had."""
        return self.trainer_state.global_step - self.lag

    @property
    def prompt_room(self) -> int:
        """The most tokens that a prompt which the rollout makes may have."""
        room = self.sampler.model.decoder.architecture.context - self.sampler.sampling.max_new_tokens
        return min(room, self.max_prompt_tokens or room)

    def keys(self, groups: int, group_size: int | None = None) -> Array:
        """[groups, G] PRNG keys that no earlier call has given."""
        self.groups_drawn += groups
        numbers = np.arange(self.groups_drawn - groups, self.groups_drawn)
        return sample_keys(self.key, numbers, group_size or self.group_size)

    def random(self, keys: Array | None = None) -> np.random.Generator:
        """For choices on the host, seeded by `keys` or by a new one."""
        return np.random.default_rng(np.asarray(jax.random.key_data(self.keys(1, 1) if keys is None else keys)).ravel())

    def seeds(self, keys: Array) -> list[int]:
        """One for each group of `keys`, for a user's code."""
        return (np.asarray(jax.random.key_data(keys))[:, 0, -1] % 2**31).tolist()

    def lasting_keys(self, examples: list[Example]) -> Array:
        """[P, G] PRNG keys that depend only on the run's seed and the example."""
        key = jax.random.fold_in(jax.random.key(self.seed), 2**32 - 1)  # which no step's number reaches
        return sample_keys(key, np.array([example.index for example in examples]), self.group_size)

    def logp(self, examples: list[Example], tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The policy's log-probs of given responses [P, G, T], at the sampling temperature."""
        prompts, temperature = [example.ids for example in examples], self.sampler.sampling.temperature or 1.0
        return np.asarray(logp(self.model, prompts, tokens, mask, temperature, self.microbatch_tokens))

    def generate(
        self,
        examples: list[Example],
        budgets: np.ndarray | None = None,
        *,
        group_size: int | None = None,
        keys: Array | None = None,
        greedy: bool = False,
        sampler: Sampler | None = None,
    ) -> Batch:
        """Continue each example's ids G times, each for at most its budget [P, G] of tokens."""
        keys = self.keys(len(examples), group_size) if keys is None else keys
        sampler = (sampler or self.sampler).greedy() if greedy else sampler or self.sampler
        self._take_back()
        with TraceAnnotation("generate"):
            samples = sampler.generate([example.ids for example in examples], keys, budgets)
        self._hand_over()
        sampled = np.arange(samples.tokens.shape[-1]) < samples.lengths[..., None]
        routes = None
        if sampler.routes:
            padded = zip(samples.prompt_routes, examples, strict=True)
            routes = Routes([chosen[: len(example.ids) - 1] for chosen, example in padded], samples.routes)
        return Batch.sampled(
            examples,
            samples.tokens,
            self.version,
            origin=np.where(sampled, Origin.SAMPLED, Origin.PADDING).astype(np.int8),
            sampler_logp=samples.logp,
            sampler_entropy=samples.entropy,
            truncated=~samples.stopped,
            responses=sampler.texts(samples.tokens, samples.lengths),
            routes=routes,
        )

    def given(self, examples: list[Example]) -> Batch:
        """The data's own responses, with its rewards."""
        return Batch.given(examples, self.room)

    def with_note(self, example: Example, note: str) -> Example:
        """With a paragraph added to its prompt."""
        return self.with_prompt(example, with_note(example.prompt, note))

    def with_prompt(self, example: Example, prompt: Prompt) -> Example:
        """With another prompt, under its row's system turn and tools."""
        record = dataclasses.replace(self.scorer.record(example), prompt=prompt)
        return dataclasses.replace(example, prompt=prompt, ids=prompt_ids(self._render, record))

    def example(self, row: dict[str, Any], index: int = -1) -> Example:
        """A new prompt, from a row whose "prompt" is text or messages. Rewards see those of the data's columns."""
        row = row | {self.scorer.prompt_column: row["prompt"]}
        record = read_record(row, self.scorer.prompt_column, self._render.wraps, only_prompt=True)
        return Example(index, record.prompt or "", prompt_ids(self._render, record), row, "a generated row")

    def occasion(self) -> Occasion:
        seed = (int(np.asarray(jax.random.key_data(self.key))[-1]) + self.groups_drawn) % 2**31
        return Occasion(self.trainer_state, self.model, seed)

    def texts(self, batch: Batch) -> list[list[str]]:
        """Return the responses as rewards read them."""
        return responses_as_read(self.sampler.model.tokenizer, batch)

    def score(self, batch: Batch, rivals: list[list[str]] | None = None) -> Batch:
        """Each host scores its share of the groups, and all get every score.

        A pairwise reward sets each response against its group's `rivals`: by default the group itself or, for a group
        of one, the row's own answer.
        """
        start, scorer, early = self._clock(), self.scorer, dict[str, Any]()
        self._hand_over()
        texts = self.texts(batch)
        if rivals is None:
            alone = batch.keep.shape[1] == 1 and any(reward.pairwise for reward in scorer.rewards)
            rivals = list(map(scorer.own_answer, batch.examples)) if alone else texts
        samples = []
        for (p, g), length in np.ndenumerate(batch.lengths):
            ids = batch.tokens[p, g, :length].tolist()
            sample = Sample(batch.examples[p], p, texts[p][g], ids, bool(batch.truncated[p, g]), rivals[p], {})
            samples.append(sample._replace(reopened=texts[p][g] != batch.responses[p][g]))
        if batch.episodes:
            played = itertools.chain(*batch.episodes)
            samples = [sample._replace(episode=episode) for sample, episode in zip(samples, played, strict=True)]

        def meanwhile() -> None:
            if self.ref_logp:
                early["ref_logp"] = self.ref_logp(batch)
            if self.update and not self.update.started:  # between the rewards that need the devices
                self.sampler.release()
                self.update.result()

        with TraceAnnotation("score"):
            found = scorer(samples, self.occasion(), meanwhile)
            batch = with_verdicts(batch.replace(**early), scorer.rewards, found, self.sampler.model.tokenizer)
        self._take_back()
        self.seconds_scoring += self._clock() - start
        return batch

    def _clock(self) -> float:
        """It stands still while waiting for the update."""
        return time.perf_counter() - (self.update.waited if self.update else 0)

    def _hand_over(self) -> None:
        """Start the update, unless a reward needs the devices."""
        if self.update and not self.update.started and not any(reward.on_mesh for reward in self.scorer.rewards):
            self.sampler.release()
            self.update.start()

    def _take_back(self) -> None:
        if self.update and self.update.started:
            self.update.result()


def responses_as_read(tokenizer: Any, batch: Batch) -> list[list[str]]:
    """Return the batch's responses. One that never closes its prompt's `<think>` starts with that tag."""
    opened = [opens_thinking(tokenizer, example) for example in batch.examples]
    texts = [list(group) for group in batch.responses]
    lengths = batch.lengths
    for p, g in np.argwhere((batch.origin == Origin.SAMPLED).any(-1)):  # The data's own responses are whole.
        ids = batch.tokens[p, g, : lengths[p, g]].tolist()
        texts[p][g] = reopened(tokenizer, texts[p][g], ids, opened[p])
    return texts
