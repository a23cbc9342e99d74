"""The result of a plan: each phase's peak memory, whether the step fits, and what to change if it does not."""

import dataclasses
from collections.abc import Callable, Mapping

from jaxrl_llm.config.device_config import why_useless
from jaxrl_llm.models import transfers
from jaxrl_llm.plan.estimates import (
    USABLE_SHARE,
    CompiledMemory,
    TooLarge,
    estimated_memory,
    pool_bytes,
    reference_memory,
    roofline,
    sampling_bytes,
    step_seconds,
    tower_memory,
)
from jaxrl_llm.plan.splits import compared_splits, fastest
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.runtime import process_settings
from jaxrl_llm.sampler.sizes import decoding_shape_of

# These name the compiled programs of two phases. Every other program belongs to prefill.
_UPDATE_PROGRAMS = ("gradient", "forward", "optimizer", "reference", "curvature", "zeros", "norm", "loss")
_DECODE_PROGRAMS = ("pool", "copy", "decode", "narrow decode")


@dataclasses.dataclass(frozen=True)
class Plan:
    """The peak memory of each phase of a workload's step."""

    work: Workload
    peaks: dict[str, int]  # These are bytes per device, including the resident memory.
    refused: tuple[str, ...] = ()  # In these phases, the compiler found one program too large even by itself.

    @classmethod
    def of(cls, work: Workload, on_compile: Callable[[str], None] = lambda name: None) -> "Plan":
        """Return the plan of a workload. `on_compile` is called with the name of each program that is compiled.

        Memory is measured by the compiler on a TPU whose resident memory fits, and otherwise estimated from shapes.
        """
        resident = sum(work.resident().values())
        if not work.hardware.is_tpu or resident > (work.decoder.capacity or 0):
            return cls(work, _with_evaluation(work, work.with_resident(estimated_memory(work))))

        programs = CompiledMemory(work, on_compile)
        measurements = [programs.sampling, programs.update] if work.samples else [programs.update]
        peaks: dict[str, int] = {}
        refused = []
        for measure in measurements:
            try:
                peaks |= work.with_resident(measure())
            except TooLarge as error:
                phase = _phase_of(error.program)
                refused.append(phase)
                peaks[phase] = error.size
        peaks |= work.with_resident(reference_memory(work) | tower_memory(work))
        return cls(work, peaks if refused else _with_evaluation(work, peaks), tuple(refused))

    @property
    def capacity(self) -> int:
        """The bytes of one device that JAX may allocate."""
        return self.work.decoder.capacity or 0

    @property
    def over(self) -> list[str]:
        """The phases that do not fit."""
        limit = USABLE_SHARE * self.capacity
        return [phase for phase, size in self.peaks.items() if size > limit or phase in self.refused]

    def text(self) -> str:
        """Return the report that the command prints."""
        verdict = ["It does not fit. What to change:" if self.over else "It fits."]
        verdict += [f"  - {advice}" for advice in self._advice()]
        sections = [self._setup_lines(), self._memory_lines(), self._time_lines(), self._split_lines(), verdict]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _setup_lines(self) -> list[str]:
        work = self.work
        decoder = work.decoder
        group_size, response_tokens = work.response_shape
        update = (
            f"Update: mesh {_format_mesh(decoder.mesh.shape)}, {work.rows.microbatches} microbatch(es) of "
            f"{work.device_tokens} tokens a device, {work.remat} remat"
        )
        if work.hardware.is_tpu:
            update += f", {decoder.attention} attention"
        devices = f"{decoder.mesh.size} device(s)"
        if work.apart:
            devices += f" that train and {work.apart.mesh.size} that sample,"
        lines = [
            f"{work.hardware.name}: {devices} with {_gib(self.capacity)} each for JAX",
            f"The largest step: {work.config.batch_size} prompts of {work.prompt_tokens} tokens, each with "
            f"{group_size} responses of {response_tokens}",
            update,
        ]
        if work.samples:
            lines.append(self._decoding_line())
        return lines

    def _memory_lines(self) -> list[str]:
        resident = self.work.resident()
        compiled = self.work.hardware.is_tpu and sum(resident.values()) <= self.capacity
        source = "by the TPU compiler" if compiled else "estimated from shapes; nothing was compiled"
        lines = [f"Memory per {'training ' if self.work.apart else ''}device ({source})"]
        lines += self._memory_rows(resident, apart=False)
        lines += [_memory_row(f"{part} on host", size) for part, size in self.work.offloaded().items()]
        if self.work.apart:
            lines += ["Memory per sampling device", *self._memory_rows(self.work.resident_apart(), apart=True)]
        return lines

    def _memory_rows(self, resident: dict[str, int], apart: bool) -> list[str]:
        """Return the rows of the devices that train, or of those that only sample."""
        rows = [_memory_row(name, size) for name, size in resident.items() if size]
        for phase, size in self.peaks.items():
            if self.work.is_apart(phase) == apart:
                suffix = " or more" if phase in self.refused else ""
                rows.append(_memory_row(f"peak in {phase}", size) + suffix)
        return rows

    def _time_lines(self) -> list[str]:
        seconds = roofline(self.work)
        phases = ", ".join(f"{phase} {time:.3g} s" for phase, time in seconds.items())
        return [
            f"Step time, estimated: {step_seconds(seconds):.3g} s ({phases})",
            "That is a roofline estimate at peak rates, without scoring. Expect a real step to be slower.",
        ]

    def _split_lines(self) -> list[str]:
        """Return the comparison of values of `rollout.devices`, if that is set."""
        if not self.work.apart:
            return []
        splits = compared_splits(self.work)
        rate = self.work.hardware.transfer_rate / 1e9
        lines = [
            f"Splits, estimated in seconds, if each device sends weights at {rate:.3g} GB/s",
            "  sampling : training    sample    update  transfer      step",
        ]
        for split in splits:
            seconds = split.seconds
            times = (seconds["prefill"] + seconds["decode"], seconds["update"], seconds["transfer"])
            row = f"  {split.sampling_devices:>8} : {split.training_devices:<8}"
            row += "".join(f"{time:>10.3g}" for time in (*times, step_seconds(seconds)))
            lines.append(row if split.fits else f"{row}  does not fit")
        best = fastest(splits)
        if best is None:
            return [*lines, "None of these splits fits in memory, as estimated from shapes."]
        return [
            *lines,
            f"Suggested: rollout.devices={best.sampling_devices}. That is an estimate for responses that all reach "
            "their limit, without tools or scoring.",
            "In a real run, move devices to the slower side: compare time/generate plus time/score with time/update.",
        ]

    def _decoding_line(self) -> str:
        sampler = self.work.sampler
        sizes = sampler.sizes()
        mesh = _format_mesh(dataclasses.asdict(decoding_shape_of(sampler.network.mesh)))
        return (
            f"Decoding: rollout.mesh {mesh}, {sizes.slots} slots "
            f"and a cache of {(sizes.pages - 1) * sizes.page_size} tokens a replica"
        )

    def _advice(self) -> list[str]:
        """Return one suggestion for each cause of a step that does not fit."""
        if not self.over:
            return []
        work = self.work
        advice = []
        if sum(work.resident().values()) > self.capacity / 2:
            advice.append(self._resident_advice())
        offload_advice = self._offload_advice()
        if offload_advice:
            advice.append(offload_advice)
        offloaded = " and the ".join(part for part in transfers.PARTS if part in self.over)
        if offloaded:
            advice.append(f"What is offloaded must fit while it is in use. For the {offloaded}, take more chips.")
        if "update" in self.over:
            advice.append(self._update_advice())
        if "prefill" in self.over or "decode" in self.over:
            advice.append(self._sampling_advice())
        if "images" in self.over:
            advice.append("For the vision tower, lower the images' resolution with data.image_processor.")
        if "evaluation" in self.over:
            advice.append("For evaluation, lower eval.batch_size.")
        if not work.hardware.is_tpu and process_settings.gpu_share() < process_settings.GPU_SHARE:
            advice.append(
                f"Your environment gives JAX {process_settings.gpu_share():.0%} of each GPU. Unset "
                f"{process_settings.MEMORY_FRACTION} and {process_settings.DEPRECATED_FRACTION} for the default of "
                f"{process_settings.GPU_SHARE:.0%}."
            )
        return advice

    def _resident_advice(self) -> str:
        decoder = self.work.decoder
        options = []
        if decoder.mesh.shape["data"] > 1:
            options.append("move mesh.data into mesh.fsdp")
        if not decoder.lora:
            options.append("set model.lora")
        elif not decoder.quantize:
            options.append("set model.quantize")
        options.append("take more chips")
        return f"Weights and optimizer take over half of the memory: {', or '.join(options)}."

    def _update_advice(self) -> str:
        work = self.work
        longest_sequence = work.prompt_tokens + work.response_shape[1]
        options = []
        if work.rows.length >= 2 * longest_sequence and work.device_tokens >= 256:
            options.append(f"set microbatch_tokens={work.device_tokens // 2}")
        if work.remat == "light":
            options.append("set model.remat=full")
        options.append("raise mesh.tensor or mesh.sequence")
        return f"For the update, {', or '.join(options)}."

    def _sampling_advice(self) -> str:
        options = ["lower rollout.cache_tokens, rollout.slots or rollout.max_new_tokens"]
        if not self.work.config.rollout.cache_dtype:
            options.append("set rollout.cache_dtype=float8")
        options.append("raise rollout.mesh.tensor")
        return f"For sampling, whose cache takes {_gib(pool_bytes(self.work.sampler))}, {', or '.join(options)}."

    def _offload_advice(self) -> str | None:
        """Return the advice to offload more, if that would make room in a phase that does not fit."""
        work = self.work
        method = work.learner.method
        optimizer = work.learner.policy.optimizer
        parts = [
            part for part in transfers.PARTS if not why_useless(part, work.config, method, work.decoder, optimizer)
        ]
        sizes = {"optimizer": work.resident()["optimizer"], "reference": work.reference_bytes}
        freed = sum(sizes[part] for part in parts if part not in work.config.offload)
        if not freed or not set(self.over) - set(transfers.PARTS):
            return None
        return f"Set offload=[{','.join(parts)}] to move {_gib(freed)} of each device to host memory."


def _with_evaluation(work: Workload, peaks: dict[str, int]) -> dict[str, int]:
    """Return `peaks` with evaluation's peak, which is decoding's with other slots and in the model's own dtype."""
    if work.eval_sampler is None or not work.samples:
        return peaks
    evaluation = sampling_bytes(work, work.eval_sampler)["decode"]
    if work.apart:  # Evaluation runs on the devices that train.
        return peaks | work.with_resident({"evaluation": evaluation})
    training = sampling_bytes(work, work.sampler)["decode"]
    return peaks | {"evaluation": peaks["decode"] - training + evaluation}


def _phase_of(program: str) -> str:
    if program in _UPDATE_PROGRAMS:
        return "update"
    return "decode" if program in _DECODE_PROGRAMS else "prefill"


def _memory_row(label: str, size: int) -> str:
    return f"  {label:<20}{_gib(size):>12}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _format_mesh(shape: Mapping[str, int]) -> str:
    return "{" + ", ".join(f"{axis}: {size}" for axis, size in shape.items() if size > 1) + "}"
