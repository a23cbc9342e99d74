"""`Run`, which `train` returns and callbacks see, and the use of a model outside the training loop.

`generate` and `logprobs` do the work of the public functions of the same names. Axes are P prompts, G responses to each
prompt and T tokens.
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

from jaxrl_llm.data.chat_templates import Chat, Prompt, Renderer, is_prompt
from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.data.dataset import located
from jaxrl_llm.data.examples import Example
from jaxrl_llm.data.passages import prompt_passage, tokenise
from jaxrl_llm.data.prompt_images import with_images
from jaxrl_llm.data.row_formats import Record, read_record
from jaxrl_llm.environments import Episode
from jaxrl_llm.errors import ConfigError, printable
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Params
from jaxrl_llm.models.passes import logp
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.parts import check_names
from jaxrl_llm.rewards.response_text import POST_COMPLETION
from jaxrl_llm.rewards.scoring import Scorer, TrainerState
from jaxrl_llm.rollouts.actor import Actor
from jaxrl_llm.rollouts.episodes import Episodes
from jaxrl_llm.runs import oom
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand
from jaxrl_llm.storage.compilation_cache import kept_programs

_EPISODES_AT_ONCE = 32
_PROMPTS_PER_CALL = 4096  # The most prompts that one call of the sampler takes.
_MIN_PADDED_LENGTH = 16  # Responses are padded to at least this many tokens for `logprobs`.


@dataclasses.dataclass
class Run:
    """A policy and its training history.

    While training goes on, each update reuses the parameters' memory. A callback must copy the parameters to keep them.

    Attributes:
        model: The policy.
        metrics: The lines of metrics.jsonl, each as a dict.
        step: The number of steps that the run has finished.
    """

    model: Model
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    step: int
    _chat: Chat = dataclasses.field(repr=False)
    _sampling: Sampling = dataclasses.field(repr=False)
    _episodes: Episodes | None = dataclasses.field(default=None, repr=False)

    @property
    def params(self) -> Params:
        """Return the policy's trained weights. With LoRA, these are its adapter."""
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
        """Answer a prompt, or a list of prompts, rendered as in training. Decoding is greedy by default.

        Pass `temperature` to sample. `max_new_tokens`, `top_k`, `top_p` and the other settings default to the run's.
        The run's tools or environment take part, and the environment's `reset` receives `columns` as its row. With
        `episodes=True`, each answer is a whole `Episode`.
        """
        check_names(Sampling, sampling)
        settings = dataclasses.replace(dataclasses.replace(self._sampling, temperature=0.0), **sampling)
        return generate(self.model, prompt, self._chat, settings, seed, self._episodes, columns, episodes)

    def save(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, adapter: bool = False, dtype: str = "float32"
    ) -> None:
        """Export the policy in Hugging Face format, with any LoRA adapter merged into the weights.

        With `adapter=True`, export only the adapter. `dtype` is "float32", "bfloat16" or "float16".
        """
        model = self.model.replace(files=self.model.files.with_stops(self._sampling.stop))
        model.save(folder, overwrite=overwrite, adapter=adapter, dtype=dtype)


def generate(
    model: Model,
    prompts: Any,
    chat: Chat,
    sampling: Sampling,
    seed: int,
    episodes: Episodes | None = None,
    columns: Mapping[str, object] | None = None,
    whole: bool = False,
) -> Any:
    """Return a response to one prompt, or a list of responses to a list of prompts.

    A prompt is text, messages or token ids. With `episodes`, each prompt is played against the tools or the
    environment, which receives `columns` as its row. With `whole`, each response is then an `Episode` and not text.
    """
    if episodes is None and (columns or whole):
        raise ConfigError("columns and episodes are for tools or an environment, and there is neither. Leave them out.")
    model.check_writes()
    sampling.check_steer(model.decoder)
    is_single = is_prompt(prompts) or isinstance(prompts, str)
    if is_single:
        prompts = [prompts]
    ids, prompts = _prompt_ids(model, prompts, chat)
    longest = max(map(len, ids))
    _check_length(model, longest + sampling.max_new_tokens, "A prompt and max_new_tokens")
    responses: Sequence[str | Episode]
    with oom.generation(sampling):
        at_once = min(len(ids), _EPISODES_AT_ONCE if episodes else _PROMPTS_PER_CALL)
        sampler = Sampler(model, sampling, Demand(at_once, 1, longest, sampling.max_new_tokens))
        if episodes:
            played = _play_episodes(episodes, sampler, prompts, ids, dict(columns or {}), chat, seed)
            responses = [episode if whole else _final_answer(text, episode) for text, episode in played]
        else:
            texts = _sample_texts(sampler, ids, seed)
            if POST_COMPLETION in sampling.stop:  # The text after this marker is post-completion text, not the answer.
                texts = [text.partition(POST_COMPLETION)[0] for text in texts]
            responses = texts
    return responses[0] if is_single else responses


def logprobs(
    model: Model, prompts: Sequence[object], responses: Sequence[Any], chat: Chat, temperature: float, add_eos: bool
) -> tuple[Array, Array]:
    """Return the log-prob of each response token, and the mask of the tokens that exist. Both are [P, G, T].

    `responses` holds one response, or a list of responses, for each prompt. A response is text or token ids.
    """
    if isinstance(prompts, str) or isinstance(responses, str) or len(prompts) != len(responses):
        raise ConfigError(
            "prompts and responses must be lists of one length. Give one response, or a list of responses, for each "
            "prompt."
        )
    if temperature <= 0:
        raise ConfigError(f"temperature is {temperature}, but log-probs divide the logits by it. Set it above 0.")
    eos = list(model.files.stop_ids[:1]) if add_eos else []

    def response_ids(response: object) -> list[int]:
        if isinstance(response, str):
            return [*model.tokenizer.encode(response, add_special_tokens=False), *eos]
        return [*_checked_ids(model, response), *eos]

    ids, _holding_images = _prompt_ids(model, prompts, chat)
    groups = []
    for entry in responses:
        is_single = isinstance(entry, str) or _is_ids(entry)
        groups.append([response_ids(response) for response in ([entry] if is_single else entry)])
    longest = max([1, *(len(response) for group in groups for response in group)])
    shape = (len(groups), max(1, *map(len, groups)), bucket(longest, _MIN_PADDED_LENGTH))
    tokens = np.zeros(shape, np.int32)
    mask = np.zeros(shape, bool)
    for p, group in enumerate(groups):
        for g, response in enumerate(group):
            _check_length(model, len(ids[p]) + len(response), f"Prompt {p} and its response")
            tokens[p, g, : len(response)] = response
            mask[p, g, : len(response)] = True
    return logp(model, ids, tokens, mask, temperature, None)[..., :longest], jnp.asarray(mask[..., :longest])


def _sample_texts(sampler: Sampler, ids: list[list[int]], seed: int) -> list[str]:
    """Return one single-turn response to each prompt."""
    texts = []
    for start in range(0, len(ids), _PROMPTS_PER_CALL):
        chunk = ids[start : start + _PROMPTS_PER_CALL]
        keys = sample_keys(jax.random.key(seed), start + np.arange(len(chunk)), 1)
        samples = sampler.generate(chunk, keys)
        texts += [group[0] for group in sampler.texts(samples.tokens, samples.lengths)]
    return texts


def _play_episodes(
    episodes: Episodes,
    sampler: Sampler,
    prompts: Sequence[Prompt],
    ids: list[list[int]],
    row: dict[str, object],
    chat: Chat,
    seed: int,
) -> Iterator[tuple[str, Episode]]:
    """Play one episode for each prompt, and yield its response text with the episode."""
    missing = [name for name in episodes.needs if name not in row]
    if missing:
        raise ConfigError(f"The environment takes {missing[0]!r}. Pass columns={{{missing[0]!r}: ...}}.")
    examples = []
    for number, (prompt, tokens) in enumerate(zip(prompts, ids, strict=True)):
        text = sampler.model.tokenizer.decode(tokens) if _is_ids(prompt) else prompt
        examples.append(Example(number, text, tokens, row | {"prompt": text}, f"Prompt {number}"))
    scorer = Scorer([], [], "prompt", chat.chat)
    actor = Actor(sampler, scorer, 1, jax.random.key(seed), TrainerState(0, 0, 0.0), chat=chat)
    for start in range(0, len(ids), _EPISODES_AT_ONCE):
        batch = episodes.play(actor, examples[start : start + _EPISODES_AT_ONCE])
        played = (episode._replace(environment=None) for episode in itertools.chain(*batch.episodes or ()))
        yield from zip(itertools.chain(*batch.responses), played, strict=True)


def _final_answer(text: str, episode: Episode) -> str:
    """Return an episode's response text, with a warning if the episode failed."""
    if episode.failure:
        message = "An episode failed with %s, so its answer is unfinished."
        logging.getLogger(__name__).warning(message, printable(episode.failure))
    return text


def _is_ids(value: Any) -> bool:
    """Return whether a value is a non-empty list or 1-D array of token ids."""
    if hasattr(value, "ndim"):
        return value.ndim == 1 and len(value) > 0 and np.issubdtype(value.dtype, np.integer)
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], int | np.integer)


def _checked_ids(model: Model, value: object) -> list[int]:
    """Return token ids as a list. Raise if an id is out of range, because a device would silently clamp it."""
    ids = [int(token) for token in np.asarray(value)]
    vocab = model.decoder.architecture.vocab
    for token in ids:
        if not 0 <= token < vocab:
            raise ConfigError(f"{token} is not a token id of this model. Its ids run from 0 to {vocab - 1}.")
    return ids


def _prompt_ids(model: Model, prompts: Sequence[object], chat: Chat) -> tuple[list[list[int]], list[Any]]:
    """Return the token ids of each prompt, and the prompts with their images read. Hold those while using the ids.

    Text and messages are rendered, and ids are only checked.
    """
    if len(prompts) == 0:
        raise ConfigError("There are no prompts. Give at least one.")
    render = Renderer(model.tokenizer, chat, vision=model.decoder.vision)
    records = {number: _record(render, number, prompt) for number, prompt in enumerate(prompts) if not _is_ids(prompt)}
    tokenised = tokenise(render, [prompt_passage(render, record) for record in records.values()])
    ids = [_checked_ids(model, prompt) if _is_ids(prompt) else next(tokenised).ids.tolist() for prompt in prompts]
    pictured = {number: record.prompt for number, record in records.items() if images_in(record.prompt or "")}
    return ids, [pictured.get(number, prompt) for number, prompt in enumerate(prompts)]


def _record(render: Renderer, number: int, prompt: object) -> Record:
    """Read a prompt as training would read a row that has only this prompt."""
    if not is_prompt(prompt):
        raise ConfigError(f"Prompt {number} is {prompt!r}. Give text that is not blank, messages or token ids.")
    try:
        record = read_record({"prompt": prompt}, "prompt", render.wraps, only_prompt=True)
        if render.vision and record.prompt:
            record.prompt = with_images(record.prompt, {})
    except ConfigError as error:
        raise located(f"Prompt {number}", error) from None
    return record


def _check_length(model: Model, length: int, what: str) -> None:
    context = model.decoder.architecture.context
    if length > context:
        raise ConfigError(f"{what} come to {length} tokens, but the model's context is {context}. Shorten either.")
