"""The search for the value of `rollout.devices` at which sampling and training wait least for each other."""

import dataclasses
from typing import NamedTuple

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.plan.estimates import USABLE_SHARE, estimated_memory, roofline, step_seconds
from jaxrl_llm.plan.workload import Workload

_MOST_SPLITS = 16  # On large hardware, only this many evenly spaced splits are tried.


class Split(NamedTuple):
    """The estimates for one value of `rollout.devices`."""

    sampling_devices: int
    training_devices: int
    seconds: dict[str, float]  # The roofline time of each phase.
    fits: bool  # Whether both sides fit in memory, by arithmetic on shapes.


def compared_splits(work: Workload) -> list[Split]:
    """Return the workload's own split, and the others into whole hosts for which its meshes can be built."""
    config = work.config
    total = work.hardware.device_count
    unit = work.hardware.devices_that_move_together
    stride = unit * max(total // unit // _MOST_SPLITS, 1)
    splits = []
    for count in sorted({config.rollout.devices or stride, *range(stride, total, stride)}):
        changed = dataclasses.replace(config, rollout=dataclasses.replace(config.rollout, devices=count))
        try:
            other = work if count == config.rollout.devices else Workload.of(changed, work.hardware, work.prompt_tokens)
        except ConfigError:  # `mesh` or `rollout.mesh` does not suit this split.
            continue
        peak = max(other.with_resident(estimated_memory(other)).values())
        fits = peak <= USABLE_SHARE * (other.decoder.capacity or 0)
        splits.append(Split(count, other.decoder.mesh.size, roofline(other), fits))
    return splits


def fastest(splits: list[Split]) -> Split | None:
    """Return the split with the shortest step among those that fit, or None if none fits."""
    return min((split for split in splits if split.fits), key=lambda split: step_seconds(split.seconds), default=None)
