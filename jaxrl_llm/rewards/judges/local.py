"""A model on the mesh as a judge. Every host calls it together, with the same conversations."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.passes import logp
from jaxrl_llm.models.sharding import row_shards
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.rewards.judges.judge import THINKING_TOKENS, Conversation, Judge, Reply, is_still_thinking, readable
from jaxrl_llm.rewards.judges.questions import escaping
from jaxrl_llm.sampler.generate import Sampler, sample_keys
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.sizes import Demand

_TOO_LONG = Reply(None, "too_long")
_FEWEST_AT_ONCE = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Local(Judge):
    """A model as a judge. A conversation that does not fit its context gives None, noted "too_long".

    Args:
        model: From `jr.load`, or a run's.
        chat: Whether to apply its chat template. If not, or if it has none, the turns' texts are joined.
        template_args: Variables for that template.
        batch_size: Conversations at once. By default 32, or 4 for each device that takes rows if that is more.
        seed: Of its samples. A run gives its own.
    """

    model: Model
    _: dataclasses.KW_ONLY
    chat: bool = True
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None
    seed: int = 0

    on_mesh = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise ConfigError(f"model is of type {type(self.model).__name__}. Pass what jr.load returns, or run.model.")
        if self.batch_size is not None and self.batch_size < 1:
            raise ConfigError(f"batch_size is {self.batch_size}. It must be 1 or more.")
        self.model.check_writes()

    def write(
        self,
        conversations: Sequence[Conversation],
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        draw: int = 0,
    ) -> list[Reply]:
        """A reply that reaches the limit while it is still thinking is written again, with room for the thinking."""
        rendered = self._rendered(conversations, self.template_args)
        opened = ["<think>" if text.rstrip().endswith("<think>") else "" for text, _ in rendered]
        prompts = [ids for _, ids in rendered]
        replies = self._written(prompts, Sampling(max_new_tokens, temperature, top_p=top_p), draw)
        cut = (place for place, reply in enumerate(replies) if reply.note == "cut")
        if thinking := [place for place in cut if is_still_thinking(opened[place] + replies[place].value)]:
            room = min(max_new_tokens + THINKING_TOKENS, self._context - min(len(prompts[n]) for n in thinking))
            longer = self._written(prompts, Sampling(room, temperature, top_p=top_p), draw, only=thinking)
            for place in thinking:
                replies[place] = longer[place]
        for place, (text, note) in enumerate(replies):
            if text is not None and is_still_thinking(opened[place] + text):  # Show readers that it has no verdict.
                replies[place] = Reply(opened[place] + text, note)
        return replies

    def _written(
        self, prompts: list[list[int]], sampling: Sampling, draw: int, only: list[int] | None = None
    ) -> list[Reply]:
        """Return a reply to each prompt, or to `only` those places. A sample depends on its place and on `draw`."""
        max_new_tokens = sampling.max_new_tokens
        replies = [_TOO_LONG] * len(prompts)
        size = min(bucket(len(only or prompts), _FEWEST_AT_ONCE), self._at_once)
        demand = Demand(size, 1, max(map(len, prompts), default=1), max_new_tokens)
        sampler = Sampler(self.model, sampling, demand)
        key = jax.random.fold_in(jax.random.key(self.seed), draw)
        for places in [only] if only else self._batches(prompts, 1, max(len(prompts), 1)):
            rooms = [min(max_new_tokens, self._context - len(prompts[place])) for place in places]
            samples = sampler.generate(
                [prompts[place] for place in places], sample_keys(key, np.array(places), 1), np.array(rooms)[:, None]
            )
            texts = sampler.texts(samples.tokens, samples.lengths)
            for row, place in enumerate(places):
                ended = samples.tokens[row, 0, samples.lengths[row, 0] - 1] in sampler.stop_ids
                replies[place] = Reply(texts[row][0], "" if ended else "cut")
        return replies

    def chances(self, conversations: Sequence[Conversation], labels: Sequence[str]) -> list[Reply]:
        """From one pass, without thinking. If one label starts another, as "1" does "10", each must end the turn."""
        if not conversations:
            return []
        rendered = self._rendered(conversations, self.template_args | {"enable_thinking": False}, close=True)
        prompts, replies = [ids for _, ids in rendered], [_TOO_LONG] * len(rendered)
        owners, spellings = zip(*self._spellings(rendered[0][0], labels), strict=True)
        tokens = np.zeros((self._at_once, len(spellings), max(map(len, spellings))), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for number, ids in enumerate(spellings):
            tokens[:, number, : len(ids)], mask[:, number, : len(ids)] = ids, True
        for places in self._batches(prompts, tokens.shape[2], len(tokens)):
            wanted = mask & (np.arange(len(tokens)) < len(places))[:, None, None]
            found = logp(self.model, [prompts[place] for place in places], tokens, wanted, 1.0, None)
            for place, sums in zip(places, np.asarray(found, np.float64).sum(-1), strict=False):
                weights = np.bincount(owners, np.exp(sums - sums.max()))
                replies[place] = readable((weights / weights.sum()).tolist() if np.isfinite(weights).all() else None)
        return replies

    def length(self, text: str) -> int:
        return len(self._encode(text))

    @property
    def _context(self) -> int:
        return self.model.decoder.architecture.context

    @property
    def _at_once(self) -> int:
        return self.batch_size or max(32, 4 * row_shards(self.model.decoder.mesh))

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.model.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _batches(self, prompts: list[list[int]], room: int, size: int) -> Iterator[list[int]]:
        """The places of those that leave `room`, with like lengths together."""
        fitting = (place for place, ids in enumerate(prompts) if len(ids) + room <= self._context)
        ordered = sorted(fitting, key=lambda place: len(prompts[place]))
        return (ordered[start : start + size] for start in range(0, len(ordered), size))

    def _rendered(
        self, conversations: Sequence[Conversation], arguments: dict[str, Any], close: bool = False
    ) -> list[tuple[str, list[int]]]:
        """Each as text and ids. With `close`, thinking that the template opens is left empty."""
        render = Renderer(self.model.tokenizer, Chat(self.chat, None, arguments))
        escape = _own_escape(self.model.tokenizer)

        def one(conversation: Conversation) -> tuple[str, list[int]]:
            turns = [message | {"content": escape(message["content"])} for message in conversation]
            text = render.text(turns) if render.wraps else "\n\n".join(turn["content"] for turn in turns)
            text += "\n</think>\n\n" if close and text.rstrip().endswith("<think>") else ""
            return text, [*([] if render.wraps else render.bos), *self._encode(text)]

        return list(map(one, conversations))

    def _spellings(self, prompt: str, labels: Sequence[str]) -> list[tuple[int, tuple[int, ...]]]:
        """Each label's place, with the ids of each way to write it. They are those that it has after the prompt."""
        start, gap = self._encode(prompt), "" if prompt[-1:].isspace() or prompt.endswith(">") else " "

        def ids(text: str) -> tuple[int, ...]:
            whole = self._encode(prompt + gap + text)
            return whole[len(start) :] if whole[: len(start)] == start else self._encode(text)

        cases = [(n, text) for n, label in enumerate(labels) for text in (label, label.lower(), label.capitalize())]
        found = list(dict.fromkeys((place, ids(text)) for place, text in dict.fromkeys(cases)))
        if not any(len(a) < len(b) and b[: len(a)] == a for (_, a), (_, b) in itertools.permutations(found, 2)):
            return found
        ends: list[tuple[int, ...]] = [(end,) for end in self.model.files.stop_ids]
        ends += [] if self.chat and self.model.tokenizer.chat_template else [self._encode("a\n")[-1:]]
        return [(place, spelling + end) for place, spelling in found for end in dict.fromkeys(ends)]


@functools.lru_cache(maxsize=8)
def _own_escape(tokenizer: Any) -> Callable[[str], str]:
    """Of its special tokens, and the added ones that its template writes: in a message, they would become their ids."""
    template, added = str(tokenizer.chat_template or ""), tokenizer.added_tokens_decoder.values()
    reserved = [token.content for token in added if token.special or token.content in template]
    return escaping("|".join(re.escape(text) for text in reserved if text.strip()) or "(?!)")
