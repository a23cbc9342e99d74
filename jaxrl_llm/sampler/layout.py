"""Arranging the devices for decoding: the `rollout.mesh` key.

Training splits each weight over many devices and gathers it for every use. Decoding would pay that for every token,
so it has a mesh of its own, on which a device keeps all that it reads.
"""

import dataclasses
import itertools
import math

from jax.sharding import AbstractMesh, Mesh

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.mesh import count_slices, reshaped, resolve
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.sampler.pool import PoolLayout
from jaxrl_llm.sampler.sizes import Demand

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
