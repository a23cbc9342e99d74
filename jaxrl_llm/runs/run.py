"""Using a model outside the loop: text in, text or log-probs out.

What `train` returns, and what callbacks see.
"""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_llm.data.chat_templates import Chat, Renderer, is_prompt
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import Passage, prompt_passage, tokenise
from jaxrl_llm.data.row_formats import read_record
from jaxrl_llm.environments import Episode
from jaxrl_llm.errors import ConfigError, printable
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.passes import logp
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.parts import check_names
from jaxrl_llm.rewards.response_text import AFTERWORD
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.runs import oom
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.storage.compilation_cache import kept_programs

_EPISODES_AT_ONCE = 32
_QUEUED = 4096  # prompts that one call of the sampler takes
_SHORTEST_RESPONSE = 16


def generate(
    model: Model,
    prompts: Any,
    chat: Chat,
    sampling: Sampling,
    seed: int,
    episodes: Episodes | None = None,
    columns: Mapping[str, Any] | None = None,
    whole: bool = False,
) -> Any:
    """A response to one prompt, or a list of them to a list of prompts. With `whole`, an `Episode` for each."""
    if episodes is None and (columns or whole):
        raise ConfigError("columns and episodes are for tools or an environment, and there is neither. Leave them out.")
    model.check_writes()
    sampling.check_steer(model.decoder)
    single = is_prompt(prompts) or isinstance(prompts, str)
    ids = _prompt_ids(model, [prompts] if single else prompts, chat)
    _check_length(model, max(map(len, ids)) + sampling.max_new_tokens, "A prompt and max_new_tokens")
    with oom.generation(sampling):
        together = min(len(ids), _EPISODES_AT_ONCE if episodes else _QUEUED)
        sampler = Sampler(model, sampling, Demand(together, 1, max(map(len, ids)), sampling.max_new_tokens))
        texts = []
        if episodes:
            played = _played(episodes, sampler, [prompts] if single else prompts, ids, dict(columns or {}), chat, seed)
            found = [episode if whole else _answer(text, episode) for text, episode in played]
            return found[0] if single else found
        for start in range(0, len(ids), _QUEUED):
            chunk = ids[start : start + _QUEUED]
            keys = sample_keys(jax.random.key(seed), start + np.arange(len(chunk)), 1)
            samples = sampler.generate(chunk, keys)
            texts += [group[0] for group in sampler.texts(samples.tokens, samples.lengths)]
    texts = [text.partition(AFTERWORD)[0] for text in texts] if AFTERWORD in sampling.stop else texts
    return texts[0] if single else texts


def _played(
    episodes: Episodes, sampler: Sampler, prompts: Any, ids: list[list[int]], row: dict[str, Any], chat: Chat, seed: int
) -> Iterator[tuple[str, Episode]]:
    if missing := [name for name in episodes.needs if name not in row]:
        raise ConfigError(f"The environment takes {missing[0]!r}. Pass columns={{{missing[0]!r}: ...}}.")
    texts = [sampler.model.tokenizer.decode(own) if _is_ids(p) else p for p, own in zip(prompts, ids, strict=True)]
    examples = [Example(n, text, ids[n], row | {"prompt": text}, f"Prompt {n}") for n, text in enumerate(texts)]
    scorer = Scorer([], [], "prompt", chat.chat)
    actor = Actor(sampler, scorer, 1, jax.random.key(seed), TrainerState(0, 0, 0.0), chat=chat)
    for start in range(0, len(ids), _EPISODES_AT_ONCE):
        batch = episodes.play(actor, examples[start : start + _EPISODES_AT_ONCE])
        yield from zip(itertools.chain(*batch.responses), itertools.chain(*batch.episodes or ()), strict=True)


def _answer(text: str, episode: Episode) -> str:
    if episode.failure:
        message = "An episode failed with %s, so its answer is unfinished."
        logging.getLogger(__name__).warning(message, printable(episode.failure))
    return text


def logprobs(
    model: Model, prompts: Sequence[Any], responses: Sequence[Any], chat: Chat, temperature: float, add_eos: bool
) -> tuple[Array, Array]:
    if isinstance(prompts, str) or isinstance(responses, str) or len(prompts) != len(responses):
        raise ConfigError("prompts and responses must be lists of one length: a response, or a list of them, each.")
    if temperature <= 0:
        raise ConfigError(f"temperature is {temperature}. Log-probs need one above 0.")
    end = list(model.files.stop_ids[:1]) if add_eos else []

    def response_ids(response: Any) -> list[int]:
        is_text = isinstance(response, str)
        return [
            *(model.tokenizer.encode(response, add_special_tokens=False) if is_text else _ids(model, response)),
            *end,
        ]

    ids = _prompt_ids(model, prompts, chat)
    groups = [[response_ids(r) for r in ([g] if isinstance(g, str) or _is_ids(g) else g)] for g in responses]
    longest = max(1, 0, *(len(response) for group in groups for response in group))
    shape = (len(groups), max(1, *map(len, groups)), bucket(longest, _SHORTEST_RESPONSE))
    tokens, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for p, group in enumerate(groups):
        for g, response in enumerate(group):
            _check_length(model, len(ids[p]) + len(response), f"Prompt {p} and its response")
            tokens[p, g, : len(response)], mask[p, g, : len(response)] = response, True
    return logp(model, ids, tokens, mask, temperature, None)[..., :longest], jnp.asarray(mask[..., :longest])


def _is_ids(value: Any) -> bool:
    if hasattr(value, "ndim"):
        return value.ndim == 1 and len(value) > 0 and np.issubdtype(value.dtype, np.integer)
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], int | np.integer)


def _ids(model: Model, value: Any) -> list[int]:
    """A device would clamp an id that is out of range, in silence."""
    ids, vocab = [int(token) for token in np.asarray(value)], model.decoder.architecture.vocab
    if wrong := [token for token in ids if not 0 <= token < vocab]:
        raise ConfigError(f"{wrong[0]} is not a token id of this model. Its ids run from 0 to {vocab - 1}.")
    return ids


def _prompt_ids(model: Model, prompts: Sequence[Any], chat: Chat) -> list[list[int]]:
    if len(prompts) == 0:
        raise ConfigError("There are no prompts. Give at least one.")
    render = Renderer(model.tokenizer, chat)
    passages = [_passage(render, number, prompt) for number, prompt in enumerate(prompts) if not _is_ids(prompt)]
    tokenised = tokenise(render, passages)
    return [_ids(model, prompt) if _is_ids(prompt) else next(tokenised).ids.tolist() for prompt in prompts]


def _passage(render: Renderer, number: int, prompt: Any) -> Passage:
    """As training reads a row that has only this prompt."""
    if not is_prompt(prompt):
        raise ConfigError(f"Prompt {number} is {prompt!r}. Give text that is not blank, messages or token ids.")
    try:
        record = read_record({"prompt": prompt}, "prompt", render.wraps, only_prompt=True)
    except ConfigError as error:
        raise ConfigError(f"Prompt {number} {error}") from None
    return prompt_passage(render, record)


def _check_length(model: Model, length: int, what: str) -> None:
    if length > (context := model.decoder.architecture.context):
        raise ConfigError(f"{what} come to {length} tokens, but the model's context is {context}. Shorten either.")


@dataclasses.dataclass
class Run:
    """A policy and its history. While training goes on, each update reuses the parameters' memory: copy to keep.

    Attributes:
        model: The policy.
        metrics: The lines of metrics.jsonl, a dict each.
        step: How many steps it has finished.
    """

    model: Model
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    step: int
    _chat: Chat = dataclasses.field(repr=False)
    _sampling: Sampling = dataclasses.field(repr=False)
    _episodes: Episodes | None = dataclasses.field(default=None, repr=False)

    @property
    def params(self) -> Params:
        """The policy's trained weights; with LoRA, its adapter."""
        return self.model.params

    @kept_programs()
    def generate(
        self,
        prompt: Any,
        *,
        seed: int = 0,
        columns: Mapping[str, Any] | None = None,
        episodes: bool = False,
        **sampling: Any,
    ) -> Any:
        """Answer a prompt, or a list of them, rendered as in training. Greedy unless `temperature` is given.

        It also takes `max_new_tokens`, `top_k`, `top_p` and the other settings of sampling, which default to the run's.
        The run's tools or environment take part, and `reset` gets `columns` for a row. With `episodes`, each answer
        is a whole `Episode`.
        """
        check_names(Sampling, sampling)
        settings = dataclasses.replace(dataclasses.replace(self._sampling, temperature=0.0), **sampling)
        return generate(self.model, prompt, self._chat, settings, seed, self._episodes, columns, episodes)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False, adapter: bool = False) -> None:
        """Export the policy in Hugging Face format, with any LoRA adapter merged; or with `adapter`, that alone."""
        model = self.model.replace(files=self.model.files.with_stops(self._sampling.stop))
        model.save(folder, overwrite=overwrite, adapter=adapter)
