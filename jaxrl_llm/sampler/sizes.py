"""The shapes of the sampler's programs. They follow from what a run expects to decode, and never from one batch.

Arranging the devices for decoding: the `rollout.mesh` key.

Training splits each weight over many devices and gathers it for every use. Decoding would pay that for every token,
so it has a mesh of its own, on which a device keeps all that it reads.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.sharding import AbstractMesh, Mesh

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models import costs
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import count_slices, device_bytes, reshaped, resolve, row_shards
from jaxrl_llm.models.tuning import bucket, tuning
from jaxrl_llm.sampler.kv_cache import PoolLayout

_SHORTEST_PROMPT = 64
_HOST_CACHE = 2**31  # Bytes that a CPU's cache may always take.
_KEPT_PER_SLOT = 4  # Sequences that wait between turns, for which a pool has room if the memory allows.
_LOGIT_COPIES = 4  # That a draw holds at once.
_MARGIN = 0.85  # Of the spare memory, since the compiler adds some and arrays leave gaps.
_FED_TOGETHER = 64  # The most sequences in one feed.


class Demand(NamedTuple):
    """What a sampler expects of one call. A larger call waits for slots and pages, and keeps the same shapes."""

    groups: int
    group_size: int
    prompt_tokens: int  # Of the longest prompt.
    new_tokens: int

    @property
    def group_tokens(self) -> int:
        """The most tokens that the cache holds of one group."""
        return bucket(self.prompt_tokens, _SHORTEST_PROMPT) + self.group_size * self.new_tokens


@dataclasses.dataclass(frozen=True)
class Sizes:
    """All are those of one replica."""

    replicas: int
    page_size: int  # In tokens.
    pages: int  # Of the pool.
    sequence_pages: int  # The width of a page table.
    widths: tuple[int, ...]  # The numbers of slots that have a decoding program, largest first.
    chunk: int  # The tokens that a slot draws before the host may give it to another sequence.
    feed_tokens: int
    feed_sequences: int

    @property
    def slots(self) -> int:
        """The most sequences that decode at once."""
        return self.widths[0]


def decoding_bytes(network: Network, home: Network) -> int:
    """Return the bytes of a device's copies of the weights. Away from `home`'s mesh, it holds two for a moment."""
    return device_bytes((network.abstract_gathered(), None if network.mesh == home.mesh else network.abstract_frozen()))


def working_bytes(network: Network, slots: int, feed_tokens: int) -> int:
    """Return what the sampler's programs need beside the weights and the pool: a feed's activations, or the logits."""
    logits = _LOGIT_COPIES * 4 * slots * network.architecture.vocab // network.mesh.shape["tensor"]
    return max(feed_tokens * costs.working_bytes(network) // 2, logits)


def fitting_tokens(network: Network, home: Network, token_bytes: int, reserved: int = 0) -> int:
    """Return the tokens whose keys and values fit on a device, with room left to train the model if that could fit.

    `home` is the network as its weights are stored, and `reserved` the bytes that a run's other models take. The
    result follows from the device's capacity and not from what is free, so that a resumed run decodes alike.
    """
    if not network.capacity:
        return max(_HOST_CACHE, 2 * decoding_bytes(network, home)) // token_bytes
    tuned = tuning(network.mesh)
    trained = device_bytes(home.abstract_params())
    frozen = device_bytes(home.abstract_base() if home.lora else home.abstract_frozen())
    spare = network.capacity - decoding_bytes(network, home) - working_bytes(network, tuned.slots, tuned.feed)
    beside_training = spare - costs.COPIES * trained - frozen - reserved
    alone = spare - trained - (frozen if home.lora else 0)
    return int(_MARGIN * max(beside_training, alone / 4, 0)) // token_bytes


def sampler_sizes(network: Network, demands: Sequence[Demand], own: Demand, slots: int | None, tokens: int) -> Sizes:
    """Return the shapes for decoding `own`, with at most `slots` slots and a cache of at most `tokens` tokens.

    A run's `demands` are training's and then evaluation's. They share every shape but the number of slots, so
    evaluation with the same network adds one program at most.
    """
    tuned = tuning(network.mesh)
    replicas = row_shards(network.mesh)
    most = slots or tuned.slots

    def groups(demand: Demand) -> int:
        return -(-demand.groups // replicas)

    def width(demand: Demand) -> int:
        return min(groups(demand) * demand.group_size, most)

    def pages(tokens: int) -> int:
        return -(-tokens // tuned.page)

    def wanted_pages(demand: Demand) -> int:
        sequences = min(groups(demand) * demand.group_size, _KEPT_PER_SLOT * most)
        prompts = -(-sequences // demand.group_size) + 1
        own_pages = pages(demand.new_tokens) + 1  # A response starts in a copy of its prompt's last page.
        return prompts * pages(bucket(demand.prompt_tokens, _SHORTEST_PROMPT)) + sequences * own_pages

    first = demands[0]
    longest = max(pages(bucket(each.prompt_tokens, _SHORTEST_PROMPT) + each.new_tokens) for each in demands)
    usable = max(min(max(map(wanted_pages, demands)), tokens // tuned.page), longest + 1)  # One may be copied from.
    tail = max(width(first) // 4, tuned.fewest_slots)
    narrower = {each for each in (width(first), tail) if each <= min(width(first), width(own))}
    feed_tokens = min(bucket(first.prompt_tokens * groups(first), _SHORTEST_PROMPT), tuned.feed)
    return Sizes(
        replicas=replicas,
        page_size=tuned.page,
        pages=usable + 1,  # With the spare page.
        sequence_pages=longest,
        widths=tuple(sorted({width(own), *narrower}, reverse=True)),
        chunk=min(tuned.chunk, first.new_tokens),
        feed_tokens=feed_tokens,
        feed_sequences=min(max(feed_tokens // 16, 1), _FED_TOGETHER),
    )


_EXCHANGE = 2**24  # bytes that a device reads while a layer's collectives cross twice as many devices: about 16 us


@dataclasses.dataclass(frozen=True)
class DecodingShape:
    """The mesh for [decoding](scale.md#decoding). One axis may be -1.

    Attributes:
        data: Copies of the model, each of which spans `expert` times `tensor` devices.
        expert: Splits a copy's experts.
        tensor: Splits a copy's heads, MLPs and vocabulary.
    """

    data: int = -1
    expert: int = 1
    tensor: int = 1

    def build(self, training: Mesh) -> Mesh:
        sizes = resolve(dataclasses.asdict(self), training.size, "rollout.mesh")
        if math.prod(sizes.values()) != training.size:
            raise ConfigError(
                f"rollout.mesh is {sizes}, but it must span mesh's {training.size} devices. Set data to -1."
            )
        apart = math.gcd(sizes["data"], training.shape["data"])  # copies that share no stored weights, such as slices
        return reshaped(training, sizes | {"data": apart, "fsdp": sizes["data"] // apart})


def shape_of(mesh: Mesh) -> DecodingShape:
    return DecodingShape(mesh.shape["data"] * mesh.shape["fsdp"], mesh.shape["expert"], mesh.shape["tensor"])


def cache_bytes(network: Network, demand: Demand, cache_dtype: str | None = None) -> int:
    """Return the bytes of keys and values on one device, if it held all of `demand` at once."""
    tokens = math.ceil(demand.groups / row_shards(network.mesh)) * demand.group_tokens
    return tokens * PoolLayout.of(network, cache_dtype).token_bytes


def decoding_mesh(network: Network, demand: Demand, domain: int | None = None) -> Mesh:
    """The layout in which a token takes least time: it is bound by reading weights and cache, and by collectives.

    A copy of the model stays within `domain` devices, by default a slice.
    """
    a, mesh = network.architecture, network.mesh
    if mesh.size == 1:
        return mesh
    domain = math.gcd(domain or 0, mesh.size) // (
        1 if isinstance(mesh, AbstractMesh) else count_slices(list(mesh.devices.flat))
    )

    def cost(shape: DecodingShape) -> float:
        placed = network.on(shape.build(mesh))
        exchanges = a.layers * _EXCHANGE * math.log2(shape.expert * shape.tensor)
        return device_bytes(placed.abstract_gathered()) + cache_bytes(placed, demand) + exchanges

    pairs = itertools.product(_divisors(a.experts or 1), _divisors(a.heads))
    return min((DecodingShape(-1, e, t) for e, t in pairs if domain % (e * t) == 0), key=cost).build(mesh)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
