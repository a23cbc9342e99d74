"""The sampler as the host calls it: lists of ids go in, and arrays come out."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxrl_llm.models.experts import UNROUTED, route_dtype
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Run, run_now
from jaxrl_llm.models.sharding import sharding
from jaxrl_llm.models.tuning import bucket
from jaxrl_llm.runtime import hosts
from jaxrl_llm.runtime.compilation import Program
from jaxrl_llm.sampler.engine import Engine, Usage, engine_programs
from jaxrl_llm.sampler.forking import Paths
from jaxrl_llm.sampler.kv_cache import PoolLayout
from jaxrl_llm.sampler.logit_processors import Blend, sharpened
from jaxrl_llm.sampler.programs import Hook, Samples, Settings
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.sampler.scheduler import Scheduler
from jaxrl_llm.sampler.sizes import Demand, Sizes, decoding_mesh, fitting_tokens, sampler_sizes
from jaxrl_llm.sampler.stop_strings import stop_table

_KEYS_AT_ONCE = 1024  # So that one program derives any number of keys.
_STOP_STATES = 32  # Rows of the table of stops, so that the usual stop strings need no program of their own.


def sample_keys(key: Array, prompt_numbers: np.ndarray, group_size: int) -> Array:
    """[P, G] keys, each decided by its prompt's number and its place in the group."""
    pairs = np.stack(np.meshgrid(prompt_numbers, np.arange(group_size), indexing="ij"), -1).astype(np.uint32)
    flat = pairs.reshape(-1, 2)
    blocks = np.pad(flat, ((0, -len(flat) % _KEYS_AT_ONCE), (0, 0))).reshape(-1, _KEYS_AT_ONCE, 2)
    data = np.concatenate([_folded(key, block) for block in blocks])[: len(flat)]
    return jax.random.wrap_key_data(jax.device_put(data.reshape(*pairs.shape[:2], -1)))


@jax.jit
def _folded(key: Array, pairs: Array) -> Array:
    of_prompts = jax.vmap(jax.random.fold_in, (None, 0))(key, pairs[:, 0])
    return jax.random.key_data(jax.vmap(jax.random.fold_in)(of_prompts, pairs[:, 1]))


def _one_response(sampling: Sampling) -> Demand:
    return Demand(1, 1, 1, sampling.max_new_tokens)


@dataclasses.dataclass(eq=False)
class KVCache:
    """What the model has computed of some prompts and of responses to them. Dropping it frees its pool."""

    prompts: list[list[int]]
    room: int  # The most tokens that a response may have.
    width: int  # The most responses to a prompt in one call, if the first call has fewer.
    scheduler: Scheduler | None = None  # The first call makes it, with the pool.


class Sampler:
    """One policy's weights, laid out for decoding when first used. Drop it before the update, to free them.

    Args:
        model: The policy.
        sampling: How tokens are drawn.
        demand: What a call is expected to hold, which decides the programs' shapes. By default each call decides.
        mesh: The layout for decoding. By default the fastest for `demand`.
        routes: Whether samples say which experts they met.
        shared: The demands of all the samplers that are to share programs, training's first.
        reserved: The bytes of a device that a run's other models take.
    """

    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        demand: Demand | None = None,
        mesh: Mesh | None = None,
        routes: bool = False,
        shared: Sequence[Demand] = (),
        reserved: int = 0,
    ) -> None:
        self.model = model
        self.sampling = sampling
        self.demand = demand
        self.routes = routes
        self.shared = shared
        self.usage = Usage()
        self._caches: weakref.WeakSet[KVCache] = weakref.WeakSet()
        mesh = mesh or decoding_mesh(model.decoder, demand or _one_response(sampling))
        self.network = sampling.steered(model.decoder.on(mesh))
        self.decoder: Any = self.network  # Or a blend of it with another.
        self.layout = PoolLayout.of(self.network, sampling.cache_dtype)
        fitting = fitting_tokens(self.network, model.decoder, self.layout.token_bytes, reserved)
        self.cache_tokens = sampling.cache_tokens or fitting

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.model.files.stop_ids + tuple(stop for stop in self.sampling.stop if isinstance(stop, int))

    @functools.cached_property
    def weights(self) -> Any:
        self.model.check_writes()
        return self._laid_out(run_now)

    @functools.cached_property
    def stops(self) -> Any:
        strings = tuple(stop for stop in self.sampling.stop if isinstance(stop, str))
        return stop_table(self.model.tokenizer, self.network.architecture.vocab, self.stop_ids, strings)

    def generate(
        self, prompts: Sequence[Sequence[int]], keys: Array, budgets: np.ndarray | None = None, hook: Hook | None = None
    ) -> Samples:
        """A group of responses to each prompt, one for each of `keys` [P, G], as NumPy arrays."""
        nothing = np.zeros((*keys.shape, 0), np.int32)
        return self.extend(self.cache(prompts), nothing, np.zeros(keys.shape, np.int32), keys, budgets, hook)

    def cache(self, prompts: Sequence[Sequence[int]], room: int | None = None, width: int = 1) -> KVCache:
        """Return an empty cache for responses to these prompts, each of up to `room` tokens."""
        return KVCache([np.asarray(prompt).tolist() for prompt in prompts], room or self.sampling.max_new_tokens, width)

    def extend(
        self,
        cache: KVCache,
        tokens: np.ndarray,
        lengths: np.ndarray,
        keys: Array,
        budgets: np.ndarray | None = None,
        hook: Hook | None = None,
    ) -> Samples:
        """Continue the first `lengths` [P, G] of `tokens` [P, G, T], until each stops or spends its budget or room.

        Only the tokens that `cache` lacks go through the model first. So to fork a response, or to insert a tool's
        output, a caller only changes `tokens`.
        """
        limit = self.sampling.max_new_tokens
        most = np.minimum(cache.room - lengths, limit)
        budgets = most if budgets is None else np.clip(budgets, 0, most)
        if cache.scheduler is None:
            cache.scheduler = self._scheduler(cache, budgets)
            self._caches.add(cache)
        engine: Any = cache.scheduler.loader
        settings = hosts.place(self._settings(self.stops), sharding(self.network.mesh))
        decode = functools.partial(engine.decode, settings=settings, hook=self._hooked(hook))
        return cache.scheduler.sample(tokens, lengths, np.asarray(jax.random.key_data(keys)), budgets, limit, decode)

    def paths(self, prompts: Sequence[Sequence[int]], room: int | None = None, width: int = 1) -> Paths:
        """The root of a tree for each prompt: one empty path, to be forked into up to `width`."""
        return Paths.start(self, self.cache(prompts, room, width))

    def sizes(self, demand: Demand | None = None, *more: Demand) -> Sizes:
        """Return the shapes for `demand`, by default its own, with a pool that has room for `more` too."""
        demand = demand or self.demand or _one_response(self.sampling)
        demands = [*self.shared, demand, *more]
        return sampler_sizes(self.network, demands, demand, self.sampling.slots, self.cache_tokens)

    def programs(self, run: Run) -> list[Program]:
        """Return the programs for its demand. The model's weights may be abstract, and `run` lays them out."""
        stops = np.zeros((1, self.network.architecture.vocab), np.int32)
        weights = self._laid_out(run)
        settings = self._settings(stops)
        return engine_programs(self.decoder, weights, self.layout, self.sizes(), settings, self._hooked(None))

    def blank_route(self) -> np.ndarray | None:
        """Return [layers, active experts] for a token that met no expert, or None if routes are not recorded."""
        a = self.network.architecture
        return np.full((a.layers, a.active_experts), UNROUTED, route_dtype(a)) if self.routes else None

    def release(self) -> None:
        """Free the decoding layout and every cache's pool. They are made again if they are used."""
        vars(self).pop("weights", None)
        for cache in self._caches:
            cache.scheduler = None

    def greedy(self) -> "Sampler":
        """The same weights, decoded at temperature 0."""
        return self._with(dataclasses.replace(self.sampling, temperature=0.0))

    def pausing(self, pause: str) -> "Sampler":
        """The same weights, with one more stop string."""
        twin = self._with(dataclasses.replace(self.sampling, stop=(*self.sampling.stop, pause)))
        vars(twin).pop("stops", None)
        return twin

    def dividing(self, caches: int) -> "Sampler":
        """The same weights, for one of so many caches that are held at once within the limit on memory."""
        twin = self._with(self.sampling)
        twin.cache_tokens = self.cache_tokens // caches
        return twin

    def blended(self, other: "Sampler", mix: float) -> "Sampler":
        """Draws each token from (1 - mix) times these logits plus `mix` times those of a model of the same shape."""
        both = self.dividing(2)
        both.weights = (self.weights, other.weights)
        both.decoder = Blend(self.network, other.network, mix)
        both.layout = dataclasses.replace(self.layout, layers=self.layout.layers + other.layout.layers)
        both.routes = False
        return both

    def texts(self, tokens: np.ndarray, lengths: np.ndarray) -> list[list[str]]:
        """Each response as text, without the stop id that ended it or any special token."""

        def text(tokens: np.ndarray, length: int) -> str:
            length -= length > 0 and tokens[length - 1] in self.stop_ids
            return self.model.tokenizer.decode(
                tokens[:length].tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False
            )

        return [list(map(text, *group)) for group in zip(tokens, lengths.tolist(), strict=True)]

    def _with(self, sampling: Sampling) -> "Sampler":
        twin = copy.copy(self)
        twin.weights = self.weights
        twin.sampling = sampling
        return twin

    def _laid_out(self, run: Run) -> Any:
        moved = self.network.moved(self.model.weights, self.model.decoder.mesh, run)
        return self.network.decoding_weights(moved, run)

    def _scheduler(self, cache: KVCache, budgets: np.ndarray) -> Scheduler:
        longest = max(map(len, cache.prompts))
        demand = self.demand or Demand(len(budgets), budgets.shape[1], longest, cache.room)
        demand = demand._replace(group_size=max(demand.group_size, budgets.shape[1], cache.width))
        sizes = self.sizes(demand)
        if longest + cache.room > sizes.sequence_pages * sizes.page_size:  # A rollout has made its prompts longer.
            sizes = self.sizes(demand, demand._replace(prompt_tokens=longest, new_tokens=cache.room))
        engine = Engine(self.decoder, self.weights, self.layout, sizes, self.routes, self.usage)
        return Scheduler(cache.prompts, sizes, engine, self.blank_route())

    def _settings(self, stops: np.ndarray) -> Settings:
        sampling = self.sampling
        padded = np.pad(stops, ((0, bucket(len(stops), _STOP_STATES) - len(stops)), (0, 0)))
        top_k = min(sampling.top_k or 0, stops.shape[1])
        return Settings(np.float32(sampling.temperature), np.int32(top_k), np.float32(sampling.top_p), padded)

    def _hooked(self, hook: Hook | None) -> Hook | None:
        if not self.sampling.sharpen:
            return hook
        return jax.tree_util.Partial(sharpened, hook, self.sampling.sharpen, self.sampling.entropy_floor)
