"""A plan's verdict, and what to change if it is no."""

import dataclasses
from collections.abc import Callable

from jaxrl_llm.config.device_config import why_useless
from jaxrl_llm.models import transfers
from jaxrl_llm.plan.estimates import (
    Programs,
    TooLarge,
    estimated_memory,
    pool_bytes,
    reference_memory,
    roofline,
    sampling_bytes,
)
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.runtime import process_settings
from jaxrl_llm.sampler.sizes import shape_of

_PHASES = dict.fromkeys(
    ("gradient", "forward", "optimizer", "reference", "curvature", "zeros", "norm", "loss"), "update"
)
_PHASES |= dict.fromkeys(("pool", "copy", "decode", "narrow decode"), "decode")
_FULL = 0.95  # of a device, since the other programs and gaps between arrays take room too


@dataclasses.dataclass(frozen=True)
class Plan:
    work: Workload
    peaks: dict[str, int]  # bytes per device in each phase, with what is resident
    refused: tuple[str, ...] = ()  # phases of which the compiler found one program too large by itself

    @classmethod
    def of(cls, work: Workload, starting: Callable[[str], None] = lambda name: None) -> "Plan":
        resident = sum(work.resident().values())
        if not work.hardware.is_tpu or resident > (work.decoder.capacity or 0):
            return cls(
                work, _with_evaluation(work, {name: resident + size for name, size in estimated_memory(work).items()})
            )
        programs, refused = Programs(work, starting), []
        peaks: dict[str, int] = {}
        for measure in [programs.sampling] * work.samples + [programs.update]:
            try:
                peaks |= {phase: resident + size for phase, size in measure().items()}
            except TooLarge as error:
                refused.append(_PHASES.get(error.program, "prefill"))
                peaks[refused[-1]] = error.size
        peaks |= {phase: resident + size for phase, size in reference_memory(work).items()}
        return cls(work, peaks if refused else _with_evaluation(work, peaks), tuple(refused))

    @property
    def capacity(self) -> int:
        return self.work.decoder.capacity or 0

    @property
    def over(self) -> list[str]:
        return [phase for phase, size in self.peaks.items() if size > _FULL * self.capacity or phase in self.refused]

    def text(self) -> str:
        work, seconds = self.work, roofline(self.work)
        (length, microbatches), decoder, resident = work.rows, work.decoder, work.resident()
        compiled = work.hardware.is_tpu and sum(resident.values()) <= self.capacity
        how = "by the TPU compiler" if compiled else "estimated from shapes; nothing was compiled"
        lines = [
            f"{work.hardware.name}: {decoder.mesh.size} device(s) with {_gib(self.capacity)} each for JAX",
            f"The largest step: {work.config.batch_size} prompts of {work.prompt_tokens} tokens, each with "
            f"{work.trained[0]} responses of {work.trained[1]}",
            f"Update: mesh {_sizes(decoder.mesh.shape)}, {microbatches} microbatch(es) of "
            f"{length // decoder.mesh.shape['sequence']} tokens a device, {work.remat} remat"
            + f", {decoder.attention} attention"
            * work.hardware.is_tpu,
            *[self._decoding()] * work.samples,
            "",
            f"Memory per device ({how})",
            *(f"  {name:<20}{_gib(size):>12}" for name, size in resident.items() if size),
            *(
                f"  {f'peak in {phase}':<20}{_gib(size):>12}{' or more' * (phase in self.refused)}"
                for phase, size in self.peaks.items()
            ),
            *(f"  {f'{part} on host':<20}{_gib(size):>12}" for part, size in work.offloaded().items()),
            "",
            f"Step time, estimated: {sum(seconds.values()):.3g} s ("
            + ", ".join(f"{phase} {time:.3g} s" for phase, time in seconds.items())
            + ")",
            "That is a roofline estimate at peak rates, without scoring. Expect a real step to be slower.",
            "",
            "It does not fit. What to change:" if self.over else "It fits.",
            *(f"  - {advice}" for advice in self._advice()),
        ]
        return "\n".join(lines)

    def _decoding(self) -> str:
        sampler = self.work.sampler
        sizes = sampler.sizes()
        return (
            f"Decoding: rollout.mesh {_sizes(dataclasses.asdict(shape_of(sampler.network.mesh)))}, {sizes.slots} slots "
            f"and a cache of {(sizes.pages - 1) * sizes.page_size} tokens a replica"
        )

    def _advice(self) -> list[str]:
        work, mesh, advice = self.work, self.work.decoder.mesh, []
        if self.over and sum(work.resident().values()) > self.capacity / 2:
            ways = ["move mesh.data into mesh.fsdp"] * (mesh.shape["data"] > 1)
            ways += ["set model.lora"] * (not work.decoder.lora) + ["take more chips"]
            advice.append(f"Weights and optimizer take over half of the memory: {', or '.join(ways)}.")
        if offloading := self._offloading():
            advice.append(offloading)
        if whole := " and the ".join(part for part in transfers.PARTS if part in self.over):
            advice.append(f"What is offloaded must fit while it is in use. For the {whole}, take more chips.")
        if "update" in self.over:
            tokens, longest = work.rows[0] // mesh.shape["sequence"], work.prompt_tokens + work.view[2]
            ways = [f"set microbatch_tokens={tokens // 2}"] * (work.rows[0] >= 2 * longest and tokens >= 256)
            ways += ["set model.remat=full"] * (work.remat == "light")
            advice.append(f"For the update, {', or '.join([*ways, 'raise mesh.tensor or mesh.sequence'])}.")
        if {"prefill", "decode"} & set(self.over):
            ways = ["lower rollout.cache_tokens, rollout.slots or rollout.max_new_tokens"]
            ways += ["set rollout.cache_dtype=float8"] * (not work.config.rollout.cache_dtype)
            ways += ["raise rollout.mesh.tensor"]
            advice.append(f"For sampling, whose cache takes {_gib(pool_bytes(work.sampler))}, {', or '.join(ways)}.")
        if "evaluation" in self.over:
            advice.append("For evaluation, lower eval.batch_size.")
        if self.over and not work.hardware.is_tpu and process_settings.gpu_share() < process_settings.GPU_SHARE:
            advice.append(
                f"Your environment gives JAX {process_settings.gpu_share():.0%} of each GPU. Unset {process_settings.MEMORY_FRACTION} "
                f"and {process_settings.DEPRECATED_FRACTION} for the default of {process_settings.GPU_SHARE:.0%}."
            )
        return advice

    def _offloading(self) -> str | None:
        """Return the advice to offload more, if that would make room in a phase that does not fit."""
        work = self.work
        run = work.config, work.learner.method, work.decoder, work.learner.policy.optimizer
        parts = [part for part in transfers.PARTS if not why_useless(part, *run)]
        sizes = {"optimizer": work.resident()["optimizer"], "reference": work.reference_bytes}
        freed = sum(sizes[part] for part in parts if part not in work.config.offload)
        if not freed or not set(self.over) - set(transfers.PARTS):
            return None
        return f"Set offload=[{','.join(parts)}] to move {_gib(freed)} of each device to host memory."


def _with_evaluation(work: Workload, peaks: dict[str, int]) -> dict[str, int]:
    """It is the same sampler with other slots, and in the model's dtype."""
    if work.evaluating is None or not work.samples:
        return peaks
    training, evaluating = (sampling_bytes(work, each)["decode"] for each in (work.sampler, work.evaluating))
    return peaks | {"evaluation": peaks["decode"] - training + evaluating}


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _sizes(shape: dict[str, int]) -> str:
    return "{" + ", ".join(f"{axis}: {size}" for axis, size in shape.items() if size > 1) + "}"
