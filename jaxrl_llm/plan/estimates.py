"""The memory and time of a workload's step, phase by phase.

`estimated_memory` and `roofline` use arithmetic on shapes. For a TPU, `Programs` measures memory by compiling the
training loop's own programs for devices that need not be present.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import jax

from jaxrl_llm.config.reward_config import count_rewards
from jaxrl_llm.errors import Error, summary
from jaxrl_llm.models import costs
from jaxrl_llm.models.costs import active_weights
from jaxrl_llm.models.network import Network, Params
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.models.vision import tower_costs
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.runtime.compilation import Program
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import working_bytes
from jaxrl_llm.training.abstract_inputs import update_programs
from jaxrl_llm.training.reference import abstract_snapshot

# This finds the size in the TPU compiler's OOM message.
_OOM_SIZE = r"RESOURCE_EXHAUSTED.*?(?:hbm|HBM).*?(?:Used |\()([\d.]+)([KMGT])"
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
USABLE_SHARE = 0.95  # A phase may fill this much of a device. Other programs and gaps between arrays take the rest.
_FLOAT32_PASSES = 6  # A float32 product takes this many bfloat16 passes.


def pool_bytes(sampler: Sampler) -> int:
    """Return the bytes per device of the KV cache."""
    sizes = sampler.sizes()
    decoding_states = sizes.slots * sampler.layout.recurrent_bytes  # Decoding works on a copy of its slots' states.
    return (
        device_bytes(sampler.layout.with_rings(sizes.ring_pages).abstract(sizes.pages, sizes.states)) + decoding_states
    )


def sampling_bytes(work: Workload, sampler: Sampler) -> dict[str, int]:
    """Return the bytes per device that prefill and decoding each add to the resident memory."""
    sizes = sampler.sizes()
    held = work.decoding_bytes(sampler) + pool_bytes(sampler) + work.extra_sampling_bytes
    return {
        "prefill": held + working_bytes(sampler.network, 0, sizes.feed_tokens),
        "decode": held + working_bytes(sampler.network, sizes.slots, 0),
    }


def estimated_memory(work: Workload) -> dict[str, int]:
    """Return the bytes per device that each phase adds to the resident memory, by arithmetic on shapes."""
    decoder = work.decoder
    gradients = device_bytes(decoder.abstract_params())
    activations = work.device_tokens * costs.token_bytes(decoder, work.remat)
    activations *= work.learner.rule.activation_copies  # Some update rules also hold tangents.
    extra = work.extra_update_bytes

    phases = sampling_bytes(work, work.sampler) if work.samples else {}
    phases["update"] = gradients + activations + costs.scratch_bytes(decoder) + extra
    offloaded_state = work.offloaded().get("optimizer")
    if offloaded_state:  # The compiler may bring all of the optimizer's state to the device at once.
        phases["optimizer"] = gradients + offloaded_state + extra
    return phases | reference_memory(work) | tower_memory(work)


def tower_memory(work: Workload) -> dict[str, int]:
    """Return the bytes per device that the vision tower adds, if a prompt is one image and nothing else.

    The tower runs between the decoder's programs, so its memory adds to the KV cache's or to the gradient's.
    """
    decoder = work.decoder
    forward = tower_costs.working_bytes(decoder, work.prompt_tokens)
    if not forward:
        return {}
    sampling = work.decoding_bytes(work.sampler) + pool_bytes(work.sampler) if work.samples and not work.apart else 0
    in_update = tower_costs.working_bytes(decoder, work.prompt_tokens, backward=decoder.tower is not None)
    gradients = device_bytes(decoder.abstract_params()) + work.extra_update_bytes
    return {"images": max(sampling + forward, gradients + in_update)}


def reference_memory(work: Workload) -> dict[str, int]:
    """Return the bytes per device that an offloaded reference's forward pass adds, if there is one."""
    weights = work.offloaded().get("reference")
    if not work.reference or not weights:
        return {}
    network = work.reference.decoder
    activations = work.rows.length // network.mesh.shape["sequence"] * costs.working_bytes(network)
    # The reference may run while rewards are computed, when the sampler still holds its weights.
    sampler = work.decoding_bytes(work.sampler) if work.samples and not work.apart else 0
    return {"reference": weights + activations + costs.scratch_bytes(network) + sampler}


def roofline(work: Workload) -> dict[str, float]:
    """Return each phase's seconds if only the peak rate of arithmetic, memory or the interconnect limited it."""
    sampling = _sampling_seconds(work) if work.learner.method.needs.rollout.samples else {}
    transfer = {"transfer": _transfer_seconds(work, work.apart)} if work.apart else {}
    images = _tower_seconds(work)
    return ({"images": images} if images else {}) | sampling | {"update": _update_seconds(work)} | transfer


def step_seconds(phases: dict[str, float]) -> float:
    """Return the seconds of a step. After a transfer of the weights, sampling and the update run side by side."""
    if "transfer" not in phases:
        return sum(phases.values())
    return phases["transfer"] + max(phases["prefill"] + phases["decode"], phases["update"]) + phases.get("images", 0)


def _tower_seconds(work: Workload) -> float:
    """Return the seconds of the vision tower, if each prompt is one image that has not been seen before."""
    decoder = work.decoder
    devices = min(decoder.mesh.size, work.hardware.devices_per_host)  # Every host runs a frozen tower for itself.
    forwards = 1
    if decoder.tower:
        updates = work.learner.updates
        devices = decoder.mesh.size
        forwards = work.learner.method.needs.rollout.samples + (work.reference is not None) + (updates.count > 1)
        # An update encodes an image, and its backward pass runs the tower again and recomputes each layer.
        forwards += updates.passes * (4 if decoder.lora else 5)
    passes = 1 if decoder.dtype == "bfloat16" else _FLOAT32_PASSES
    flops = forwards * work.config.batch_size * tower_costs.forward_flops(decoder, work.prompt_tokens)
    return passes * flops / (devices * work.hardware.chip.peak.flops)


def _transfer_seconds(work: Workload, apart: Network) -> float:
    """Return the seconds in which the weights reach the sampling devices, in the parts that `send_weights` makes.

    The time in which those devices then pass the parts among themselves is not counted.
    """
    parts = math.gcd(work.decoder.mesh.size, apart.mesh.size)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(abstract_snapshot(apart)))
    return size / parts / work.hardware.transfer_rate


def _sampling_seconds(work: Workload) -> dict[str, float]:
    """Return the seconds of prefill and of decoding, which is bound by arithmetic or by reading memory."""
    network = work.sampler.network
    prompts = work.config.batch_size
    prompt_tokens = work.prompt_tokens
    new_tokens = work.config.rollout.max_new_tokens
    prefill = _forward_seconds(work, network, prompts * prompt_tokens, prompt_tokens / 2)
    compute = _forward_seconds(work, network, prompts * work.group_size * new_tokens, prompt_tokens + new_tokens / 2)

    sequences = math.ceil(prompts / row_shards(network.mesh)) * work.group_size
    weight_bytes = math.ceil(sequences / work.sampler.sizes().slots) * device_bytes(network.abstract_gathered())
    # Each sequence reads its prompt's pages, even though its group shares them.
    cache_bytes = sequences * int(work.sampler.layout.bytes_read(prompt_tokens + new_tokens // 2))
    reading = new_tokens * (weight_bytes + cache_bytes) / work.hardware.chip.peak.bandwidth
    return {"prefill": prefill, "decode": max(compute, reading)}


def _update_seconds(work: Workload) -> float:
    """Return the seconds of the update, which is bound by arithmetic or by communication."""
    decoder = work.decoder
    updates = work.learner.updates
    prompts = work.config.batch_size
    prompt_tokens = work.prompt_tokens
    group_size, response_tokens = work.response_shape

    forward = _forward_seconds(work, decoder, prompts * prompt_tokens, prompt_tokens / 2)
    context = prompt_tokens + response_tokens / 2
    forward += _forward_seconds(work, decoder, prompts * group_size * response_tokens, context)
    # The reference and the old policy each take one more forward pass.
    extra_forwards = (work.reference is not None) + (updates.count > 1)
    backward_cost = (1 if decoder.lora else 2) + (work.remat == "full")  # This is in forward passes.
    compute = (updates.passes * (1 + backward_cost) + extra_forwards) * forward

    is_sharded = row_shards(decoder.mesh) * decoder.mesh.shape["sequence"] > 1
    gathered = device_bytes(decoder.abstract_gathered()) if is_sharded else 0
    # A pass gathers the weights twice, and summing their gradients moves as much again.
    transfers = (2 if decoder.lora else 4) * updates.passes + extra_forwards
    communication = transfers * updates.minibatches * work.rows.microbatches * gathered / work.hardware.chip.link

    networks = 2 if work.learner.critic and work.learner.critic.model_passes else 1
    return networks * max(compute, communication)


def _forward_seconds(work: Workload, network: Network, tokens: float, context: float) -> float:
    """Return the seconds of a forward pass at peak FLOP/s, over `tokens` tokens that each attend to `context`."""
    decoder = work.decoder
    architecture = decoder.architecture
    weights = active_weights(decoder, decoder.table()) + architecture.vocab * architecture.width
    passes = 1 if network.dtype == "bfloat16" else _FLOAT32_PASSES
    rate = network.mesh.size * work.hardware.chip.peak.flops / passes
    mixing = sum(layer.mixer.flops(1, context) for layer in architecture.layers)
    return tokens * (2 * weights + mixing) / rate


class CompiledMemory:
    """A measurement of the bytes per device that each phase adds to the resident memory, by compilation.

    `compiled` keeps the compiled programs by name. `on_compile` is called with a program's name before it is compiled.
    """

    def __init__(self, work: Workload, on_compile: Callable[[str], None] = lambda name: None) -> None:
        self.work = work
        self.on_compile = on_compile
        self.compiled: dict[str, jax.stages.Compiled] = {}

    def sampling(self) -> dict[str, int]:
        """Return the bytes of prefill and of decoding, with the whole KV cache and the most slots."""
        work = self.work
        layout_bytes: dict[jax.stages.Wrapped, int] = {}

        def run(function: Any, *arguments: object) -> Params:
            """Compile a program that lays out the weights for decoding, and return its abstract result."""
            program = Program(function.__name__.strip("_").replace("_", " "), function, arguments)
            if function not in layout_bytes:
                layout_bytes[function] = self._compile(program)
            return self.compiled[program.name].out_info

        working = self._working_bytes(work.sampler.programs(run), skipped="pool")
        held = work.decoding_bytes(work.sampler) + pool_bytes(work.sampler)
        held += work.extra_sampling_bytes
        return {"prefill": max(held + working["feed"], *layout_bytes.values()), "decode": held + working["decode"]}

    def update(self) -> dict[str, int]:
        """Return the bytes of the update, on the longest rows."""
        work = self.work
        components = count_rewards(work.config, work.learner.method)
        programs = update_programs(work.learner, work.reference, work.view, components)
        working = self._working_bytes(programs, skipped="zeros")
        inputs = device_bytes(next(program for program in programs if program.name == "loss").arguments)
        gradient = device_bytes(work.decoder.abstract_params())
        return {"update": max(working.values()) + gradient + inputs + work.extra_update_bytes}

    def _working_bytes(self, programs: list[Program], skipped: str) -> dict[str, int]:
        """Return the most bytes that a program of each name needs. Only a function's first is compiled."""
        first_programs = {program.function: program for program in reversed(programs) if program.name != skipped}
        working: dict[str, int] = {}
        for program in first_programs.values():
            working[program.name] = max(working.get(program.name, 0), self._compile(program))
        return working

    def _compile(self, program: Program) -> int:
        """Return the bytes that a program needs beside its arguments."""
        name = program.name
        self.on_compile(name)
        try:
            self.compiled[name] = program.compile()
        except jax.errors.JaxRuntimeError as error:
            used = re.search(_OOM_SIZE, str(error), re.DOTALL)
            if not used:
                raise Error(
                    f"The TPU compiler refused the {name} program ({summary(error)}), so its memory cannot be measured."
                ) from error
            raise TooLarge(name, int(float(used[1]) * _UNITS[used[2]])) from error
        sizes: Any = self.compiled[name].memory_analysis()
        working = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
        return working + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class TooLarge(Error):
    """The error for a program that does not fit on the device even by itself."""

    def __init__(self, program: str, size: int) -> None:
        super().__init__(f"The {program} program alone needs {size / 2**30:.2f} GiB.")
        self.program = program
        self.size = size
