"""Hardware by name: its makers' peak figures, and devices to compile for."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.models.costs import PEAKS, Peak
from jaxrl_llm.models.sharding import MeshShape, resolve
from jaxrl_llm.runtime import process_settings


class Chip(NamedTuple):
    """Per JAX device."""

    device_kind: str  # as JAX reports it
    peak: Peak
    link: float  # to its neighbours, one way
    memory: float = 0  # of a GPU; a TPU's compiler knows its own
    axes: int = 0  # of a TPU's torus. Those with three are named by their cores, two to a chip


_CHIPS = {
    "v4": Chip("TPU v4", PEAKS["v4"], 270e9, axes=3),
    "v5e": Chip("TPU v5 lite", PEAKS["v5e"], 180e9, axes=2),
    "v5p": Chip("TPU v5", PEAKS["v5p"], 540e9, axes=3),
    "v6e": Chip("TPU v6 lite", PEAKS["v6e"], 360e9, axes=2),
    "tpu7x": Chip("TPU7x", PEAKS["tpu7x"], 270e9, axes=3),
    "a100": Chip("NVIDIA A100-SXM4-80GB", PEAKS["a100"], 300e9, memory=80 * 2**30),
    "h100": Chip("NVIDIA H100 80GB HBM3", PEAKS["h100"], 450e9, memory=80 * 2**30),
    "h200": Chip("NVIDIA H200", PEAKS["h200"], 450e9, memory=140 * 2**30),
    "b200": Chip("NVIDIA B200", PEAKS["b200"], 900e9, memory=179 * 2**30),
}
_GPUS_PER_HOST = 8
_MOST_CHIPS = 8192


@dataclasses.dataclass(frozen=True)
class Hardware:
    name: str
    kind: str
    chips: int  # per slice
    slices: int

    @classmethod
    def named(cls, name: str) -> "Hardware":
        """As clouds spell it: v5e-256, v5p-256 (which counts cores), h100-8; and 2xv5e-256 for two slices."""
        match = re.fullmatch(
            r"(?:([1-9]\d{0,2})x)?([a-z0-9]+)(?:-([1-9]\d{0,4}))?", name.lower().replace("litepod", "e")
        )
        if not match or match[2] not in _CHIPS:
            hint = suggest(match[2] if match else name, _CHIPS)
            raise ConfigError(f"hardware is {name!r}. Name a chip and a count, such as v5e-256 or h100-8. {hint}")
        slices, kind, count = int(match[1] or 1), match[2], int(match[3] or 1)
        axes = _CHIPS[kind].axes
        chips = count // 2 if axes == 3 else count
        if not axes:
            return cls(name, kind, chips * slices, 1)
        if count & (count - 1) or not ((chips, axes) == (1, 2) or 4 <= chips <= (256 if axes == 2 else _MOST_CHIPS)):
            sizes = "1, or a power of 2 from 4 to 256" if axes == 2 else f"a power of 2 from 8 to {2 * _MOST_CHIPS}"
            raise ConfigError(f"hardware is {name!r}, but a plan's {kind} slice must have a size that is {sizes}.")
        return cls(name, kind, chips, slices)

    @property
    def chip(self) -> Chip:
        return _CHIPS[self.kind]

    @property
    def is_tpu(self) -> bool:
        return self.chip.axes > 0

    @property
    def gpu_capacity(self) -> int:
        return int(process_settings.gpu_share() * self.chip.memory)

    @property
    def domain(self) -> int | None:
        """GPUs with fast links among them. A TPU mesh knows its own slices."""
        return None if self.is_tpu else next(n for n in range(_GPUS_PER_HOST, 0, -1) if self.chips % n == 0)

    def mesh(self, shape: MeshShape) -> Any:
        """Of devices that can be compiled for and not run on; or for GPUs, of none."""
        if self.is_tpu:
            return shape.build(self._devices())
        sizes = resolve(dataclasses.asdict(shape), self.chips, "mesh")
        if self.chips > _GPUS_PER_HOST and math.prod(sizes.values()) < self.chips:
            raise ConfigError(f"mesh is {sizes}, which leaves some of the {self.chips} devices out. Set an axis to -1.")
        return self.abstract_mesh(shape)

    def abstract_mesh(self, shape: MeshShape) -> AbstractMesh:
        """Return a mesh that only describes its devices. Programs can be lowered for it with no compiler installed."""
        sizes = resolve(dataclasses.asdict(shape), self.chips * self.slices, "mesh")
        device = AbstractDevice(self.chip.device_kind, 1, "tpu" if self.is_tpu else "cuda")
        axis_types = (AxisType.Auto,) * len(sizes)  # as a real mesh has
        return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types, abstract_device=device)

    def _devices(self) -> list[Any]:
        if importlib.util.find_spec("libtpu") is None:
            raise ConfigError(f"A plan for {self.name} needs the TPU compiler, and no TPU. Run: pip install 'jax[tpu]'")
        # Without these, libtpu asks the cloud's metadata service what it runs on, and locks the machine's own chips.
        os.environ |= {
            "TPU_SKIP_MDS_QUERY": "1",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
        }
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        sides = [1] * self.chip.axes
        for _ in range(self.chips.bit_length() - 1):
            smallest = [axis for axis, side in enumerate(sides) if side == min(sides)]
            sides[smallest[0 if min(sides) == 1 else -1]] *= 2
        options: dict[str, Any] = {"num_slices": self.slices} if self.slices > 1 else {}
        options |= {"chips_per_host_bounds": (1, 1, 1)} if self.chips == 1 else {}
        options |= {"chip_config_name": "megacore"} if self.kind == "v4" else {}
        try:
            return topologies.get_topology_desc(f"{self.kind}:{'x'.join(map(str, sides))}", "tpu", **options).devices
        except RuntimeError as error:
            raise ConfigError(f"This libtpu does not know {self.name} ({summary(error)}). Upgrade jax[tpu].") from error
