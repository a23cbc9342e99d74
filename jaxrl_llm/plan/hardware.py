"""The hardware that a plan can name: its makers' peak figures, and meshes of devices to compile for."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.models.costs import PEAKS, Peak
from jaxrl_llm.models.sharding import MeshShape, resolve
from jaxrl_llm.runtime import process_settings


class Chip(NamedTuple):
    """The figures of one kind of accelerator, per JAX device."""

    device_kind: str  # This is the name that JAX reports.
    peak: Peak
    link: float  # This is the bandwidth to its neighbours in one direction, in bytes per second.
    memory: float = 0  # This is a GPU's memory in bytes. The TPU compiler knows a TPU's memory.
    axes: int = 0  # A TPU's torus has 2 or 3 axes. The name of a slice with 3 axes counts cores, two per chip.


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
_NAME = re.compile(r"(?:(?P<slices>[1-9]\d{0,2})x)?(?P<kind>[a-z0-9]+)(?:-(?P<count>[1-9]\d{0,4}))?")
_GPUS_PER_HOST = 8
_TPUS_PER_HOST = 4
_MOST_CHIPS = 8192
# A plan assumes these rates, in bytes per second for each device, between GPU hosts and between TPU slices.
_GPU_NETWORK = 50e9
_TPU_NETWORK = 6.25e9


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A number of accelerators of one kind, as `--hardware` names them."""

    name: str
    kind: str  # This is a key of `_CHIPS`.
    chips: int  # Each slice has this many chips.
    slices: int

    @classmethod
    def named(cls, name: str) -> "Hardware":
        """Parse a name as clouds spell it: v5e-256, v5p-256 (which counts cores), h100-8, or 2xv5e-256 for 2 slices."""
        match = _NAME.fullmatch(name.lower().replace("litepod", "e"))
        if not match or match["kind"] not in _CHIPS:
            hint = suggest(match["kind"] if match else name, _CHIPS)
            raise ConfigError(
                f"hardware is {name!r}, which a plan does not know. Name a chip and a count, such as v5e-256 or "
                f"h100-8. {hint}"
            )
        slices = int(match["slices"] or 1)
        kind = match["kind"]
        count = int(match["count"] or 1)
        axes = _CHIPS[kind].axes
        if not axes:  # GPUs have no slices.
            return cls(name, kind, count * slices, 1)

        if axes == 2:
            chips = count
            in_range = chips == 1 or 4 <= chips <= 256
            allowed = "1, or a power of 2 from 4 to 256"
        else:
            chips = count // 2
            in_range = 4 <= chips <= _MOST_CHIPS
            allowed = f"a power of 2 from 8 to {2 * _MOST_CHIPS}"
        if count.bit_count() != 1 or not in_range:
            raise ConfigError(
                f"hardware is {name!r}, but a plan cannot describe a {kind} slice of size {count}. Give a size that is "
                f"{allowed}."
            )
        return cls(name, kind, chips, slices)

    @property
    def chip(self) -> Chip:
        """The figures of one device."""
        return _CHIPS[self.kind]

    @property
    def is_tpu(self) -> bool:
        """Whether the devices are TPUs."""
        return self.chip.axes > 0

    @property
    def gpu_capacity(self) -> int:
        """The bytes of one GPU that JAX may allocate."""
        return int(process_settings.gpu_share() * self.chip.memory)

    @property
    def domain(self) -> int | None:
        """The number of GPUs that share fast links, or None for TPUs, whose mesh knows its own slices."""
        if self.is_tpu:
            return None
        return next(size for size in range(_GPUS_PER_HOST, 0, -1) if self.chips % size == 0)

    @property
    def device_count(self) -> int:
        """The number of devices that JAX sees. Each of a TPU7x's two cores is a device."""
        return self.chips * self.slices * (2 if self.kind == "tpu7x" else 1)

    @property
    def devices_per_host(self) -> int:
        """The devices of a full host."""
        return _TPUS_PER_HOST * self.device_count // (self.chips * self.slices) if self.is_tpu else _GPUS_PER_HOST

    @property
    def devices_that_move_together(self) -> int:
        """The step in which devices can go from training to sampling: a host's, or 1 if there is only one host."""
        return self.devices_per_host if self.device_count > self.devices_per_host else 1

    @property
    def transfer_rate(self) -> float:
        """The bytes per second at which a training device sends weights to a sampling device."""
        if self.is_tpu:
            return _TPU_NETWORK if self.slices > 1 else self.chip.link
        return _GPU_NETWORK if self.chips > _GPUS_PER_HOST else self.chip.link

    def mesh(self, shape: MeshShape, span: slice = slice(None)) -> Any:
        """Return a mesh of TPUs that can be compiled for but not run on, or an abstract mesh of GPUs.

        `span` selects some of the devices.
        """
        if self.is_tpu:
            return shape.build(self._devices()[span])
        chips = len(range(self.chips)[span])
        sizes = resolve(dataclasses.asdict(shape), chips, "mesh")
        if chips > _GPUS_PER_HOST and math.prod(sizes.values()) < chips:
            raise ConfigError(f"mesh is {sizes}, which leaves some of the {chips} devices out. Set an axis to -1.")
        return dataclasses.replace(self, chips=chips).abstract_mesh(shape)

    def abstract_mesh(self, shape: MeshShape) -> AbstractMesh:
        """Return a mesh that only describes its devices. Programs can be lowered for it with no compiler installed."""
        sizes = resolve(dataclasses.asdict(shape), self.chips * self.slices, "mesh")
        device = AbstractDevice(self.chip.device_kind, 1, "tpu" if self.is_tpu else "cuda")
        axis_types = (AxisType.Auto,) * len(sizes)  # A real mesh has these axis types too.
        return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types, abstract_device=device)

    def _devices(self) -> list[jax.Device]:
        """Return libtpu's description of the TPUs, on a torus whose sides are as equal as possible."""
        if importlib.util.find_spec("libtpu") is None:
            raise ConfigError(
                f"A plan for {self.name} needs the TPU compiler, which is not installed. The compiler works without "
                "a TPU. Run: pip install 'jax[tpu]'"
            )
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
        options: dict[str, object] = {}
        if self.slices > 1:
            options["num_slices"] = self.slices
        if self.chips == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        if self.kind == "v4":
            options["chip_config_name"] = "megacore"
        try:
            return topologies.get_topology_desc(f"{self.kind}:{'x'.join(map(str, sides))}", "tpu", **options).devices
        except RuntimeError as error:
            raise ConfigError(f"This libtpu does not know {self.name} ({summary(error)}). Upgrade jax[tpu].") from error
