"""The shapes of the sampler's programs, the size of its KV cache, and the mesh that it decodes on.

Shapes follow from what a run expects to decode and never from one batch, so that a new batch compiles nothing.

Training shards each weight over many devices and gathers it for every use. Decoding would pay for that gather at every
token, so decoding has its own mesh (the `rollout.mesh` key), on which a device keeps every weight that it reads.
"""

import contextlib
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
from jaxrl_llm.models.vision import tower_costs
from jaxrl_llm.models.vision.image_inputs import two_way_tokens
from jaxrl_llm.sampler.kv_cache import PoolLayout

_SHORTEST_PROMPT = 64  # Prompt lengths are rounded up to buckets, and this is the smallest bucket.
_CPU_CACHE_BYTES = 2**31  # On a CPU, the KV cache may always take this much.
_KEPT_PER_SLOT = 4  # If memory allows, a pool holds this many sequences per slot, because some wait between turns.
_LOGIT_COPIES = 4  # Sampling holds this many copies of the logits at once.
_MARGIN = 0.85  # The cache takes this share of spare memory, because the compiler needs some and arrays leave gaps.
_MAX_PREFILL_SEQUENCES = 64
_RING_SAVING = 2  # Rings are used where they are this many times smaller than whole sequences.
_FEWEST_STATES = 2  # One sequence must fit beside the snapshot that it starts from.
# Doubling the devices that a layer's collectives span costs about 16 us, in which a device reads this many bytes.
_COLLECTIVE_BYTES = 2**24


class Demand(NamedTuple):
    """The expected size of one sampler call. A larger call keeps the same shapes, and waits for slots and pages."""

    groups: int
    group_size: int
    prompt_tokens: int  # This is the length of the longest prompt.
    new_tokens: int

    @property
    def group_tokens(self) -> int:
        """The most tokens that one prompt and its responses take in the KV cache."""
        return bucket(self.prompt_tokens, _SHORTEST_PROMPT) + self.group_size * self.new_tokens


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The static shapes of the sampler's programs. All but `replicas` describe one replica."""

    replicas: int
    page_size: int  # A page holds this many tokens.
    pages: int  # The pool has this many pages.
    sequence_pages: int  # This is the width of a page table.
    widths: tuple[int, ...]  # Each of these slot counts, largest first, has a decode program.
    chunk: int  # A slot draws up to this many tokens before the host may give it to another sequence.
    feed_tokens: int  # One prefill call takes at most this many tokens.
    feed_sequences: int  # One prefill call takes at most this many sequences.
    states: int = 0  # The pool has this many states, if the model has recurrent layers or there are rings.
    ring_pages: int = 0  # A state has this many pages for each sliding layer. With 0, those layers share pages.
    two_way_tokens: int = 0  # This many tokens of an image see each other, so one prefill call must take them all.

    @property
    def slots(self) -> int:
        """The most sequences that decode at once."""
        return self.widths[0]


def decoding_bytes(network: Network, stored: Network) -> int:
    """Return the bytes per device of the weights as `network` lays them out for decoding.

    `stored` is the network as its weights are stored. If its mesh differs, a device briefly holds two copies.
    """
    resharded = None if network.mesh == stored.mesh else network.abstract_frozen()
    return device_bytes((network.abstract_gathered(), resharded))


def working_bytes(network: Network, slots: int, feed_tokens: int) -> int:
    """Return the bytes per device of prefill's activations or decoding's logits, whichever are larger."""
    logits = _LOGIT_COPIES * 4 * slots * network.architecture.vocab // network.mesh.shape["tensor"]
    return max(feed_tokens * costs.working_bytes(network) // 2, logits)


def fitting_tokens(network: Network, stored: Network, token_bytes: int, reserved: int = 0) -> int:
    """Return how many tokens of KV cache fit on a device, leaving room to train the model if that can fit.

    `stored` is the network as its weights are stored, and `reserved` is the bytes that a run's other models take. The
    result depends on the device's capacity and not on its free memory, so that a resumed run decodes identically.
    """
    if not network.capacity:
        return max(_CPU_CACHE_BYTES, 2 * decoding_bytes(network, stored)) // token_bytes
    tuned = tuning(network.mesh)
    trained = device_bytes(stored.abstract_params())
    frozen = device_bytes(stored.abstract_base() if stored.lora else stored.abstract_frozen())
    spare = network.capacity - decoding_bytes(network, stored) - working_bytes(network, tuned.slots, tuned.feed)
    spare -= tower_costs.weight_bytes(stored)
    with_training = spare - costs.TRAINING_COPIES * trained - frozen - reserved
    without_training = spare - trained - (frozen if stored.lora else 0)
    return int(_MARGIN * max(with_training, without_training / 4, 0)) // token_bytes


def sampler_sizes(
    network: Network, demands: Sequence[Demand], current: Demand, slots: int | None, tokens: int, layout: PoolLayout
) -> Sizes:
    """Return the shapes for decoding `current`, with at most `slots` slots and `tokens` tokens of KV cache.

    `demands` are those of a whole run, training's and then evaluation's. They share every shape except the number of
    slots, so evaluation with the same network adds at most one program. The pool's states and its pages together take
    the bytes that `tokens` tokens would take in all the layers of attention.
    """
    tuned = tuning(network.mesh)
    replicas = row_shards(network.mesh)
    max_slots = slots or tuned.slots

    def groups(demand: Demand) -> int:
        return -(-demand.groups // replicas)

    def width(demand: Demand) -> int:
        return min(groups(demand) * demand.group_size, max_slots)

    def pages(tokens: int) -> int:
        return -(-tokens // tuned.page)

    def kept(demand: Demand) -> tuple[int, int]:
        """Return how many prompts and how many sequences the pool should hold."""
        sequences = min(groups(demand) * demand.group_size, _KEPT_PER_SLOT * max_slots)
        return -(-sequences // demand.group_size) + 1, sequences

    def wanted_pages(demand: Demand) -> int:
        prompts, sequences = kept(demand)
        response_pages = pages(demand.new_tokens) + 1  # A response starts in a copy of its prompt's last page.
        return prompts * pages(bucket(demand.prompt_tokens, _SHORTEST_PROMPT)) + sequences * response_pages

    first = demands[0]
    longest = max(pages(bucket(demand.prompt_tokens, _SHORTEST_PROMPT) + demand.new_tokens) for demand in demands)
    image_tokens = 0
    with contextlib.suppress(ConfigError, OSError, KeyError):  # A model whose tower's files are gone still takes text.
        image_tokens = two_way_tokens(network)
    feed_tokens = min(bucket(first.prompt_tokens * groups(first), _SHORTEST_PROMPT), tuned.feed)
    feed_tokens = max(feed_tokens, image_tokens)
    ring_pages = _ring_pages(layout, first, feed_tokens)
    wanted = max(map(wanted_pages, demands))
    states = 0
    if ring_pages or layout.state_bytes:
        wanted_states = max(sum(kept(demand)) for demand in demands)
        budget = tokens * layout.token_bytes
        states, tokens = _divide(budget, layout.with_rings(ring_pages), wanted_states, wanted * tuned.page)
        max_slots = min(max_slots, states * first.group_size // (first.group_size + 1))  # Each prompt takes a state.
    affordable = min(wanted, tokens // tuned.page)
    usable = max(affordable, longest + 1)  # The longest sequence must fit, beside a page that it copies from.
    tail = max(width(first) // 4, tuned.fewest_slots)  # A narrower program decodes the last sequences of a batch.
    narrower = {count for count in (width(first), tail) if count <= min(width(first), width(current))}
    return Sizes(
        replicas=replicas,
        page_size=tuned.page,
        pages=usable + 1,  # The extra page is the spare page.
        sequence_pages=longest,
        widths=tuple(sorted({width(current), *narrower}, reverse=True)),
        chunk=min(tuned.chunk, first.new_tokens),
        feed_tokens=feed_tokens,
        feed_sequences=min(max(feed_tokens // 16, 1), _MAX_PREFILL_SEQUENCES),
        states=states + 1 if states else 0,  # The extra state is the spare state.
        ring_pages=ring_pages,
        two_way_tokens=image_tokens,
    )


def _ring_pages(layout: PoolLayout, demand: Demand, feed_tokens: int) -> int:
    """Return the pages of a ring that holds a sliding window and a prefill call's tokens, or 0 if it saves too little.

    Each response has a ring of its own, whereas a group shares its prompt's pages. So short responses need no rings.
    """
    window = max(cache.window or 0 for cache in layout.paged)
    page_size = layout.paged[0].page.tokens
    pages = -(-(window + feed_tokens) // page_size) + 1
    group_tokens = (demand.group_size + 1) * pages * page_size
    return pages if window and _RING_SAVING * group_tokens <= demand.group_tokens else 0


def _divide(budget: int, layout: PoolLayout, states: int, tokens: int) -> tuple[int, int]:
    """Return how many of the wanted `states` and `tokens` of pages fit together in `budget` bytes.

    A sequence needs its state from the start, but on average only half of its pages, so pages give way first.
    """
    state_bytes = layout.state_bytes + layout.recurrent_bytes  # Decoding works on a copy of the recurrent states.
    share = min(budget / (states * state_bytes + tokens * layout.token_bytes / 2), 1)
    states = max(int(share * states), _FEWEST_STATES)
    return states, max(budget - states * state_bytes, 0) // layout.token_bytes if layout.token_bytes else tokens


@dataclasses.dataclass(frozen=True)
class DecodingShape:
    """The mesh for [decoding](scale.md#decoding). One axis may be -1.

    Attributes:
        data: The number of replicas of the model. Each replica spans `expert` times `tensor` devices.
        expert: The number of devices that a replica's experts are split over.
        tensor: The number of devices that a replica's heads, MLPs and vocabulary are split over.
    """

    data: int = -1
    expert: int = 1
    tensor: int = 1

    def build(self, training: Mesh) -> Mesh:
        """Return a mesh of this shape over the devices of the `training` mesh."""
        sizes = resolve(dataclasses.asdict(self), training.size, "rollout.mesh")
        if math.prod(sizes.values()) != training.size:
            raise ConfigError(
                f"rollout.mesh is {sizes}, but it must span mesh's {training.size} devices, because decoding uses the "
                "devices that train. Set rollout.mesh.data to -1."
            )
        # The data axis keeps apart the replicas that share no stored weights, such as those on different slices.
        independent = math.gcd(sizes["data"], training.shape["data"])
        return reshaped(training, sizes | {"data": independent, "fsdp": sizes["data"] // independent})


def decoding_shape_of(mesh: Mesh) -> DecodingShape:
    """Return the `rollout.mesh` setting that describes a decoding mesh."""
    return DecodingShape(mesh.shape["data"] * mesh.shape["fsdp"], mesh.shape["expert"], mesh.shape["tensor"])


def cache_bytes(network: Network, demand: Demand, cache_dtype: str | None = None) -> int:
    """Return the bytes per device of a KV cache that holds all of `demand` at once."""
    layout = PoolLayout.of(network, cache_dtype)
    group_bytes = demand.group_tokens * layout.token_bytes + demand.group_size * layout.state_bytes
    return math.ceil(demand.groups / row_shards(network.mesh)) * group_bytes


def decoding_mesh(network: Network, demand: Demand, domain: int | None = None) -> Mesh:
    """Return the mesh with the least estimated time per token, counting memory reads and collectives.

    A replica stays within `domain` devices, which by default is one slice.
    """
    architecture = network.architecture
    mesh = network.mesh
    if mesh.size == 1:
        return mesh
    slices = 1 if isinstance(mesh, AbstractMesh) else count_slices(list(mesh.devices.flat))
    domain = math.gcd(domain or 0, mesh.size) // slices

    def cost(shape: DecodingShape) -> float:
        placed = network.on(shape.build(mesh))
        collectives = architecture.depth * _COLLECTIVE_BYTES * math.log2(shape.expert * shape.tensor)
        return device_bytes(placed.abstract_gathered()) + cache_bytes(placed, demand) + collectives

    heads = math.gcd(*(layer.mixer.heads for layer in architecture.layers))
    splits = itertools.product(_divisors(architecture.experts or 1), _divisors(heads))
    shapes = [DecodingShape(-1, expert, tensor) for expert, tensor in splits if domain % (expert * tensor) == 0]
    return min(shapes, key=cost).build(mesh)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
