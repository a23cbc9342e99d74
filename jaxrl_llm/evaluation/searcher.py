"""What beam search and MCTS share: the prompts, a sampler, and the scorers of partial and finished responses.

Axes are P prompts that are searched together, and W paths (candidate responses) for each prompt.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_llm.data.chat_templates import Chat, Renderer, is_prompt
from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import prompt_ids
from jaxrl_llm.data.prompt_images import with_images
from jaxrl_llm.data.row_formats import RESPONSE_COLUMNS, read_record
from jaxrl_llm.errors import ConfigError, whole_numbers
from jaxrl_llm.models.model import Model
from jaxrl_llm.parts import check_names, name_of, spec_of
from jaxrl_llm.rewards.calling import adapt_verl_reward
from jaxrl_llm.rewards.reward_model import RewardModel, trained_prompting
from jaxrl_llm.rewards.scoring import Sample, Scorer, ScoringContext, TrainerState
from jaxrl_llm.rewards.specification import Reward
from jaxrl_llm.rollouts.actor import opens_thinking, reopened
from jaxrl_llm.runs.folder import JsonObject
from jaxrl_llm.runs.run import Run
from jaxrl_llm.sampler.forking import Paths
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

_TRAINING_ONLY_INPUTS = ("rivals", "judge", "other_scores")  # The inputs of a reward that a search cannot supply.
_CHAT_SETTINGS = ("chat", "system", "template_args")

Guide = Model | Run | Callable[..., object]  # What scores responses in a search: a reward model or a reward function.


class Prefix(NamedTuple):
    """A partial or finished response."""

    ids: list[int]
    text: str
    stopped: bool  # Whether the response reached a stop of its own.
    ended: bool  # Whether the response has stopped or has run out of tokens.
    score: float  # NaN if nothing scored the response.


class Searcher:
    """The sampler and scorers of a search. `value` scores partial responses, and `reward` those that stopped."""

    def __init__(
        self,
        model: Model | Run,
        prompts: Sequence[object],
        value: Guide | None,
        reward: Guide | None,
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
        if isinstance(model, Run):
            model = model.model
        sampling_settings = {name: setting for name, setting in settings.items() if name not in _CHAT_SETTINGS}
        check_names(Sampling, sampling_settings)
        chat = Chat(settings.get("chat", True), settings.get("system"), settings.get("template_args") or {})
        sampling = Sampling(**sampling_settings)
        render = Renderer(model.tokenizer, chat, vision=model.decoder.vision)
        if sampling.temperature == 0 or sampling.top_k == 1:
            raise ConfigError(
                "temperature is 0 or top_k is 1, so every branch would be the same. Set temperature above 0, and top_k "
                "above 1 if you set it."
            )
        model.check_writes()
        sampling.check_steer(model.decoder)
        self.examples = _examples(prompts, render, model.decoder.architecture.context - sampling.max_new_tokens)
        self.batch_size = min(batch_size, len(self.examples))
        longest = max(len(example.ids) for example in self.examples)
        self.sampler = Sampler(model, sampling, Demand(self.batch_size, width, longest, sampling.max_new_tokens))
        self.separator = separator
        self.key = jax.random.key(seed)
        self.context = ScoringContext(TrainerState(0, 0, 0.0), model, seed)

        def scorer(name: str, guide: Guide) -> Scorer:
            return Scorer([_as_reward(name, guide, separator)], [self.examples], "prompt", render.wraps)

        self.value = None if value is None else scorer("value", value)
        self.reward = self.value if reward is None else scorer("reward", reward)

    def chunks(self) -> Iterator[tuple[list[Example], Paths]]:
        """Yield each chunk of prompts that is searched together, with one empty path for each prompt."""
        for start in range(0, len(self.examples), self.batch_size):
            examples = self.examples[start : start + self.batch_size]
            yield examples, self.sampler.paths([example.ids for example in examples])

    def step(
        self, examples: list[Example], paths: Paths, used: np.ndarray, turn: int, to_the_end: np.ndarray
    ) -> list[dict[int, Prefix]]:
        """Extend paths by one step and score them. A prompt's draws depend only on its index and on `turn`.

        Args:
            examples: The P prompts.
            paths: The paths, which grow in place.
            used: [P, W] which paths to extend.
            turn: The number of this round of the search.
            to_the_end: [P] the prompts whose paths run to their end, and do not pause at the separator.

        Returns:
            For each prompt, its extended paths by their index along W.
        """
        numbers = np.array([example.index for example in examples])
        keys = sample_keys(jax.random.fold_in(self.key, turn), numbers, used.shape[1])
        for prompts, pause in ((~to_the_end, self.separator), (to_the_end, None)):
            active = used & prompts[:, None]
            if active.any():
                paths.grow(keys, active * paths.room, pause)
        texts = self.sampler.texts(paths.trail.tokens, paths.lengths)
        stopped = paths.stopped
        ended = paths.ended
        prefixes: list[dict[int, Prefix]] = [{} for _ in examples]
        # A path that ran out of tokens gets no score.
        for scorer, selected in ((self.value, ~ended), (self.reward, stopped), (None, ended & ~stopped)):
            indices = np.argwhere(used & selected).tolist()
            ids = [paths.trail.tokens[p, w, : paths.lengths[p, w]].tolist() for p, w in indices]
            samples = [
                self._as_read(Sample(examples[p], p, texts[p][w], tokens, False, [], {}))
                for (p, w), tokens in zip(indices, ids, strict=True)
            ]
            for (p, w), tokens, score in zip(indices, ids, self._scores(scorer, samples), strict=True):
                prefixes[p][w] = Prefix(tokens, texts[p][w], bool(stopped[p, w]), bool(ended[p, w]), score)
        return prefixes

    def _as_read(self, sample: Sample) -> Sample:
        """Return the sample with the `<think>` that its prompt opened, if the response has not closed it."""
        tokenizer = self.sampler.model.tokenizer
        text = reopened(tokenizer, sample.response, sample.ids, opens_thinking(tokenizer, sample.example))
        return sample._replace(response=text, decoded=sample.response)

    def _scores(self, scorer: Scorer | None, samples: list[Sample]) -> list[float]:
        """Return each sample's score. With a reward that scores every step, that is the last step's score."""
        if scorer is None or not samples:
            return [math.nan] * len(samples)
        (results,) = scorer(samples, self.context, None).values()
        return [result.steps[-1] if result.steps else result.score for result in results]


def row(example: Example, ranked: Sequence[Prefix]) -> JsonObject:
    """Return the example's row with the distinct responses that stopped and were scored, in the order of `ranked`."""
    scores: dict[str, float] = {}
    for prefix in ranked:
        if prefix.stopped and not math.isnan(prefix.score):
            scores.setdefault(prefix.text, prefix.score)
    # The row's own response columns are dropped, because training would read them in place of the completions.
    kept = {name: value for name, value in example.row.items() if name not in RESPONSE_COLUMNS}
    return {**kept, "completions": list(scores), "scores": list(scores.values())}


def _examples(prompts: Sequence[object], render: Renderer, room: int) -> list[Example]:
    """Return the prompts as tokenized examples. Raise `ConfigError` if a prompt has more than `room` tokens."""
    if isinstance(prompts, str | Mapping) or len(prompts) == 0:
        raise ConfigError("prompts must be a list with at least one prompt or row in it.")
    examples = []
    for number, entry in enumerate(prompts):
        columns: JsonObject = dict(entry) if isinstance(entry, Mapping) else {"prompt": entry}
        prompt = columns.get("prompt", "")
        if not is_prompt(prompt):
            raise ConfigError(
                f"Prompt {number} is {entry!r}. Give text, messages, or a row that has those as 'prompt'."
            )
        record = read_record(columns, "prompt", render.wraps, only_prompt=True)
        if render.vision and record.prompt:
            record.prompt = with_images(record.prompt, columns)
            prompt = record.prompt if images_in(record.prompt) else prompt
        ids = prompt_ids(render, record)
        if len(ids) > room:
            raise ConfigError(
                f"Prompt {number} has {len(ids)} tokens, but max_new_tokens leaves {max(room, 0)} of the model's "
                "context. Shorten the prompt, or lower max_new_tokens."
            )
        examples.append(Example(number, prompt, ids, columns, f"Prompt {number}"))
    return examples


def _as_reward(name: str, guide: Guide, separator: str) -> Reward:
    """Return the `Reward` for the search argument `name`, which is a reward model or a reward function."""
    if isinstance(guide, Model | Run):
        loaded = guide.model if isinstance(guide, Run) else guide
        model = RewardModel(loaded.files, lambda: loaded, trained_prompting(loaded.files).as_chat(), separator, "last")
        return Reward(name, model.function, separator=separator, model=model)
    if not callable(guide):
        raise ConfigError(f"{name} is {guide!r}. Pass a reward function, or a reward model from jr.load.")
    for parameter in _TRAINING_ONLY_INPUTS:
        if parameter in spec_of(guide).parameters:
            raise ConfigError(
                f"{name} is {name_of(guide)}, which takes {parameter}. A search cannot supply that input, so pass a "
                "function that does not take it."
            )
    return Reward(name, adapt_verl_reward(guide), separator=separator)
