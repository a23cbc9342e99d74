"""How a model is computed: choices that change speed, memory and rounding, and not what it means."""

import dataclasses
import logging
from typing import Any

from jax.sharding import Mesh

from jaxrl_llm.errors import ConfigError, suggest
from jaxrl_llm.models.architecture import Dimensions
from jaxrl_llm.models.attention import KERNELS
from jaxrl_llm.models.decoder import REMAT, Decoder
from jaxrl_llm.models.memory import capacity
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.tuning import default_attention, tuning

_CHOICES = {"dtype": ("float32", "bfloat16"), "attention": KERNELS, "remat": tuple(REMAT)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compute:
    """How a model computes. None takes the hardware's default.

    Attributes:
        dtype: Of computation: `float32`, the default on a CPU, or `bfloat16`, the default elsewhere. See
            [precision](models.md#precision).
        attention: `flash`, the chip's [kernels](accelerator-kernels.md), the default on TPUs and Hopper GPUs; or
            `blockwise`, plain XLA, for a GPU's experts too. Both skip what the mask hides.
        remat: `light`, the default if it fits, keeps the products' results; `full` keeps each layer's input alone,
            for a third more arithmetic. See [memory](scale.md#memory).
    """

    dtype: str | None = None
    attention: str | None = None
    remat: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"{name} is {value!r}, which is not supported. {suggest(value, choices)}")

    def settings(self, dimensions: Dimensions, mesh: Mesh) -> dict[str, Any]:
        """A network's fields."""
        check_mesh(dimensions, mesh, "mesh")
        return {
            "architecture": dimensions,
            "mesh": mesh,
            "capacity": capacity(mesh),
            "dtype": self.dtype or tuning(mesh).dtype,
            "attention": self.attention or default_attention(mesh),
            "remat": self.remat,
        }

    def decoder(self, architecture: Dimensions, mesh: Mesh) -> Decoder:
        return Decoder(**self.settings(architecture, mesh))

    def place(self, network: Network, mesh: Mesh) -> Network:
        """A loaded model's network on another mesh. It keeps what is not set here."""
        if self.remat and not isinstance(network, Decoder):
            raise ConfigError("model.remat is set, but a Flax NNX module's layers are its own. Leave it out.")
        kept = {name: getattr(self, name) or getattr(network, name) for name in _CHOICES}
        return dataclasses.replace(network, **self.settings(network.architecture, mesh) | kept)


def check_mesh(dimensions: Dimensions, mesh: Mesh, key: str) -> None:
    experts, tensor = mesh.shape["expert"], mesh.shape["tensor"]
    if (dimensions.experts or 1) % experts:
        raise ConfigError(
            f"{key}.expert is {experts}, but the model has {dimensions.experts or 'no'} experts. "
            f"Set it to {'a divisor of that' if dimensions.experts else 1}."
        )
    if dimensions.heads % tensor:
        message = "%s.tensor is %d, which does not divide the model's %d heads, so its devices will repeat attention."
        logging.getLogger(__name__).warning(message, key, tensor, dimensions.heads)
