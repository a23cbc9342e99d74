"""The settings of sampling, as a user gives them."""

import dataclasses
import numbers

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.truncation import Truncation
from jaxrl_llm.sampler.kv_cache import CACHE_DTYPES


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How responses are drawn. A model's own sampling defaults are never used.

    Attributes:
        max_new_tokens: Of a response; or of a whole episode, with all that the policy is told.
        temperature: Applies to the sampler, the policy and the reference alike. 0 is greedy.
        top_k: Draw from only so many of the likeliest tokens. By default from all.
        top_p: Draw from the likeliest tokens that have this much probability. It judges what `top_k` left.
            A policy gradient is that of the [truncated distribution](rollouts.md#top-k-and-top-p).
        stop: Strings and token ids, added to the model's end tokens. A stop string stays in the response.
        steer: The weight of [Q heads](preferences.md#q-learning) in decoding. By default the model's own.
        sharpen: Gradient steps that [lower each token's entropy](rewards.md#a-methods-own-reward) as it is drawn.
        entropy_floor: In nats, below which those steps stop.
        slots: Responses that a replica of the model decodes at once; the rest wait. By default 64 on a CPU, else 256.
        cache_tokens: Tokens whose keys and values a replica may hold, though always one whole sequence. By default what
            fits, or on a CPU the larger of 2 GiB and twice the weights.
        cache_dtype: `float8` keeps keys and values in [8 bits](scale.md#decoding). By default they have the dtype
            of decoding.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: tuple[str | int, ...] = ()
    steer: float | None = None
    sharpen: int = 0
    entropy_floor: float = 0.3
    slots: int | None = None
    cache_tokens: int | None = None
    cache_dtype: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str | int) else tuple(self.stop))
        for name in ("max_new_tokens", "sharpen"):
            if not isinstance(getattr(self, name), numbers.Integral):
                raise ConfigError(f"{name} is {getattr(self, name)!r}. It must be a whole number.")
        for name, valid, rule in (
            ("max_new_tokens", self.max_new_tokens >= 1, "1 or more"),
            ("temperature", self.temperature >= 0, "0 (greedy) or more"),
            ("top_k", self.top_k is None or self.top_k >= 0, "1 or more, or null for no limit"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("steer", self.steer is None or self.steer >= 0, "0 or more"),
            ("sharpen", self.sharpen >= 0, "0 or more"),
            ("entropy_floor", self.entropy_floor >= 0, "0 or more"),
            ("slots", self.slots is None or self.slots >= 1, "1 or more, or null for the default"),
            ("cache_tokens", self.cache_tokens is None or self.cache_tokens >= 1, "1 or more, or null for what fits"),
            ("cache_dtype", self.cache_dtype in (None, *CACHE_DTYPES), "float8, or null for the dtype of decoding"),
            ("stop", "" not in self.stop, "token ids and strings that are not empty"),
        ):
            if not valid:
                raise ConfigError(f"{name} is {getattr(self, name)!r}. It must be {rule}.")

    @property
    def truncation(self) -> Truncation | None:
        """What top-k and top-p do to each draw, or None if they do nothing."""
        if self.temperature == 0 or (not self.top_k and self.top_p == 1):
            return None
        return Truncation(self.top_k or 0, self.top_p)

    def steered(self, decoder: Network) -> Network:
        if self.steer is None or decoder.heads is None:
            return decoder
        return dataclasses.replace(decoder, heads=dataclasses.replace(decoder.heads, steer=self.steer))

    def check_steer(self, decoder: Network) -> None:
        if self.steer is not None and (decoder.heads is None or decoder.classifies):
            raise ConfigError("steer is set, but the model has no Q heads. Leave it out.")
