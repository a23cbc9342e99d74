"""What every search needs: its prompts, a sampler, and judges of whole and partial responses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.chat_templates import Chat, Renderer, is_prompt
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import prompt_ids
from jaxrl_llm.data.row_formats import RESPONSE_COLUMNS, read_record
from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import check_names, name_of, spec_of
from jaxrl_llm.rewards.calling import adapted
from jaxrl_llm.rewards.reward_model import RewardModel, trained_prompting
from jaxrl_llm.rewards.scoring import Occasion, Sample, Scorer, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.actor import opens_thinking, reopened
from jaxrl_llm.runs.run import Run
from jaxrl_llm.sampler.forking import Paths
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

_OF_A_RUN = ("rivals", "judge", "other_scores")


class Prefix(NamedTuple):
    """A response as far as it has got."""

    ids: list[int]
    text: str
    stopped: bool
    ended: bool  # stopped, or out of tokens
    score: float  # NaN if nothing judged it


class Searcher:
    """`value` judges the responses that go on, and `reward` those that have stopped."""

    def __init__(
        self,
        model: Model | Run,
        prompts: Sequence[Any],
        value: Any,
        reward: Any,
        separator: str,
        batch_size: int,
        width: int,
        seed: int,
        settings: Mapping[str, Any],
    ) -> None:
        if not isinstance(model, Model | Run):
            raise ConfigError(f"model is {model!r}. Pass a run, or what jr.load returns.")
        if not separator or not isinstance(separator, str):
            raise ConfigError(f"separator is {separator!r}. Give the text that ends a step.")
        whole_numbers(1, batch_size=batch_size)
        model, rendering = model.model if isinstance(model, Run) else model, ("chat", "system", "template_args")
        check_names(Sampling, drawing := {name: x for name, x in settings.items() if name not in rendering})
        chat = Chat(settings.get("chat", True), settings.get("system"), settings.get("template_args") or {})
        sampling, render = Sampling(**drawing), Renderer(model.tokenizer, chat)
        if sampling.temperature == 0 or sampling.top_k == 1:
            raise ConfigError("temperature is 0 or top_k is 1, so every branch would be the same. Raise it.")
        model.check_writes()
        sampling.check_steer(model.decoder)
        self.examples = _examples(prompts, render, model.decoder.architecture.context - sampling.max_new_tokens)
        self.batch_size = min(batch_size, len(self.examples))
        longest = max(len(example.ids) for example in self.examples)
        self.sampler = Sampler(model, sampling, Demand(self.batch_size, width, longest, sampling.max_new_tokens))
        self.separator, self.key = separator, jax.random.key(seed)
        self.occasion = Occasion(TrainerState(0, 0, 0.0), model, seed)

        def scorer(name: str, judge: Any) -> Scorer:
            return Scorer([_reward(name, judge, separator)], [self.examples], "prompt", render.wraps)

        self.value = None if value is None else scorer("value", value)
        self.reward = self.value if reward is None else scorer("reward", reward)

    def chunks(self) -> Iterator[tuple[list[Example], Paths]]:
        """The prompts that are searched together, and their roots."""
        for at in range(0, len(self.examples), self.batch_size):
            examples = self.examples[at : at + self.batch_size]
            yield examples, self.sampler.paths([example.ids for example in examples])

    def step(
        self, examples: list[Example], paths: Paths, used: np.ndarray, turn: int, to_the_end: np.ndarray
    ) -> list[dict[int, Prefix]]:
        """One more step of the `used` paths [P, W], or all the rest for the groups [P] that go `to_the_end`.

        It returns each group's by their places. A prompt's draws depend only on its number and on `turn`.
        """
        numbers = np.array([example.index for example in examples])
        keys = sample_keys(jax.random.fold_in(self.key, turn), numbers, used.shape[1])
        for chosen, pause in ((~to_the_end, self.separator), (to_the_end, None)):
            if (active := used & chosen[:, None]).any():
                paths.grow(keys, active * paths.room, pause)
        texts, stopped, ended = self.sampler.texts(paths.trail.tokens, paths.lengths), paths.stopped, paths.ended
        found: list[dict[int, Prefix]] = [{} for _ in examples]
        for scorer, judged in ((self.value, ~ended), (self.reward, stopped), (None, ended & ~stopped)):
            places = np.argwhere(used & judged).tolist()
            ids = [paths.trail.tokens[p, w, : paths.lengths[p, w]].tolist() for p, w in places]
            samples = [
                Sample(examples[p], p, texts[p][w], own, False, [], {}) for (p, w), own in zip(places, ids, strict=True)
            ]
            samples = [self._as_read(sample) for sample in samples]
            for (p, w), own, score in zip(places, ids, self._scores(scorer, samples), strict=True):
                found[p][w] = Prefix(own, texts[p][w], bool(stopped[p, w]), bool(ended[p, w]), score)
        return found

    def _as_read(self, sample: Sample) -> Sample:
        """Return the sample with the `<think>` that its prompt opened, if it has not closed that."""
        tokenizer = self.sampler.model.tokenizer
        text = reopened(tokenizer, sample.response, sample.ids, opens_thinking(tokenizer, sample.example))
        return sample._replace(response=text, reopened=text != sample.response)

    def _scores(self, scorer: Scorer | None, samples: list[Sample]) -> list[float]:
        """A reward that scores each step gives its last."""
        if scorer is None or not samples:
            return [math.nan] * len(samples)
        (verdicts,) = scorer(samples, self.occasion, None).values()
        return [verdict.steps[-1] if verdict.steps else verdict.score for verdict in verdicts]


def row(example: Example, ranked: Sequence[Prefix]) -> dict[str, Any]:
    """With the distinct responses that stopped and were scored, in their order."""
    scores: dict[str, float] = {}
    for prefix in ranked:
        if prefix.stopped and not math.isnan(prefix.score):
            scores.setdefault(prefix.text, prefix.score)
    kept = {name: value for name, value in example.row.items() if name not in RESPONSE_COLUMNS}  # or they would win
    return {**kept, "completions": list(scores), "scores": list(scores.values())}


def _examples(prompts: Sequence[Any], render: Renderer, room: int) -> list[Example]:
    if isinstance(prompts, str | Mapping) or len(prompts) == 0:
        raise ConfigError("prompts must be a list with at least one prompt or row in it.")
    examples = []
    for number, given in enumerate(prompts):
        columns = dict(given) if isinstance(given, Mapping) else {"prompt": given}
        if not is_prompt(prompt := columns.get("prompt", "")):
            raise ConfigError(
                f"Prompt {number} is {given!r}. Give text, messages, or a row that has those as 'prompt'."
            )
        ids = prompt_ids(render, read_record(columns, "prompt", render.wraps, only_prompt=True))
        if len(ids) > room:
            raise ConfigError(
                f"Prompt {number} has {len(ids)} tokens, but max_new_tokens leaves {max(room, 0)} of the model's "
                "context. Shorten either."
            )
        examples.append(Example(number, prompt, ids, columns, f"Prompt {number}"))
    return examples


def _reward(name: str, judge: Any, separator: str) -> Reward:
    if isinstance(judge, Model | Run):
        loaded = judge.model if isinstance(judge, Run) else judge
        model = RewardModel(loaded.files, lambda: loaded, trained_prompting(loaded.files).as_chat(), separator, "last")
        return Reward(name, model.function, separator=separator, model=model)
    if not callable(judge):
        raise ConfigError(f"{name} is {judge!r}. Pass a reward function, or a reward model from jr.load.")
    if wanted := [each for each in _OF_A_RUN if each in spec_of(judge).parameters]:
        raise ConfigError(f"{name} is {name_of(judge)}, which takes {wanted[0]}. A search has none: pass another.")
    return Reward(name, adapted(judge), separator=separator)
