"""The sampling settings as a user gives them, and their checks."""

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
        max_new_tokens: The most tokens in a response. In an episode, the limit covers all turns and all that the policy
            is told.
        temperature: The temperature of the sampler, the policy and the reference alike. 0 is greedy decoding.
        top_k: Draw from only this many of the likeliest tokens. By default there is no limit.
        top_p: Draw from the likeliest tokens that together have this much probability, among those that `top_k` kept. A
            policy gradient is then that of the [truncated distribution](rollouts.md#top-k-and-top-p).
        stop: Stop strings and stop token ids, besides the model's end tokens. A stop string stays in the response.
        steer: The weight of [Q heads](preferences.md#q-learning) in decoding. By default it is the model's own.
        sharpen: The number of gradient steps that [lower each token's entropy](rewards.md#a-methods-own-reward) as the
            token is drawn.
        entropy_floor: The entropy in nats below which the `sharpen` steps stop.
        slots: The most responses that one replica of the model decodes at once, under continuous batching. The rest
            wait. The default is 64 on a CPU and 256 elsewhere.
        cache_tokens: The size of a replica's KV cache in tokens, though the cache always holds one whole sequence. By
            default it is what fits on the device, or on a CPU the larger of 2 GiB and twice the weights. Any
            [states](models.md#recurrent-and-sliding-layers) are taken from the same bytes.
        cache_dtype: Set `float8` to keep the KV cache in [8 bits](scale.md#decoding). By default the cache has the
            dtype of decoding.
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
            self._require(name, isinstance(getattr(self, name), numbers.Integral), "a whole number")
        self._require("max_new_tokens", self.max_new_tokens >= 1, "1 or more")
        self._require("temperature", self.temperature >= 0, "0 (greedy) or more")
        self._require("top_k", self.top_k is None or self.top_k >= 0, "1 or more, or null for no limit")
        self._require("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        self._require("steer", self.steer is None or self.steer >= 0, "0 or more")
        self._require("sharpen", self.sharpen >= 0, "0 or more")
        self._require("entropy_floor", self.entropy_floor >= 0, "0 or more")
        self._require("slots", self.slots is None or self.slots >= 1, "1 or more, or null for the default")
        has_cache = self.cache_tokens is None or self.cache_tokens >= 1
        self._require("cache_tokens", has_cache, "1 or more, or null for what fits")
        known_dtype = self.cache_dtype in (None, *CACHE_DTYPES)
        self._require("cache_dtype", known_dtype, "float8, or null for the dtype of decoding")
        self._require("stop", "" not in self.stop, "token ids and strings that are not empty")

    def _require(self, name: str, valid: bool, rule: str) -> None:
        """Raise a ConfigError that states `rule` if the setting `name` is not valid."""
        if not valid:
            raise ConfigError(f"{name} is {getattr(self, name)!r}. It must be {rule}.")

    @property
    def truncation(self) -> Truncation | None:
        """The top-k and top-p truncation of each draw, or None if nothing is truncated."""
        if self.temperature == 0 or (not self.top_k and self.top_p == 1):
            return None
        return Truncation(self.top_k or 0, self.top_p)

    def steered(self, decoder: Network) -> Network:
        """Return `decoder` with `steer` as the weight of its Q heads, if both exist."""
        if self.steer is None or decoder.heads is None:
            return decoder
        return dataclasses.replace(decoder, heads=dataclasses.replace(decoder.heads, steer=self.steer))

    def check_steer(self, decoder: Network) -> None:
        """Raise a ConfigError if `steer` is set and `decoder` has no Q heads."""
        if self.steer is not None and (decoder.heads is None or decoder.classifies):
            raise ConfigError(f"steer is {self.steer}, but the model has no Q heads to steer with. Remove steer.")
