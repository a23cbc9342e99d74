"""Memory and time by arithmetic on shapes.

Compiling the loop's own programs for devices that are not there.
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
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.runtime.compilation import Program
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import decoding_bytes, working_bytes
from jaxrl_llm.training.abstract_inputs import update_programs


def pool_bytes(sampler: Sampler) -> int:
    """Return the bytes per device of the KV cache."""
    return device_bytes(sampler.layout.abstract(sampler.sizes().pages))


def sampling_bytes(work: Workload, sampler: Sampler) -> dict[str, int]:
    """Return the bytes per device that feeding and decoding each add to what is resident."""
    sizes = sampler.sizes()
    held = decoding_bytes(sampler.network, work.decoder) + pool_bytes(sampler) + work.method_extras()["sampling"]
    return {
        "prefill": held + working_bytes(sampler.network, 0, sizes.feed_tokens),
        "decode": held + working_bytes(sampler.network, sizes.slots, 0),
    }


def estimated_memory(work: Workload) -> dict[str, int]:
    """Bytes per device that each phase adds to what is resident."""
    decoder, length = work.decoder, work.rows[0]
    gradients = device_bytes(decoder.abstract_params())
    activations = length // decoder.mesh.shape["sequence"] * costs.token_bytes(decoder, work.remat)
    activations, extras = activations * work.learner.rule.activation_copies, work.method_extras()  # with tangents
    sampling = sampling_bytes(work, work.sampler) if work.samples else {}
    phases = sampling | {"update": gradients + activations + costs.scratch_bytes(decoder) + extras["update"]}
    if state := work.offloaded().get("optimizer"):  # The compiler may bring all of it to the device at once.
        phases["optimizer"] = gradients + state + extras["update"]
    return phases | reference_memory(work)


def reference_memory(work: Workload) -> dict[str, int]:
    """Return the bytes per device that an offloaded reference's forward pass adds, if there is one."""
    if not (work.reference and (weights := work.offloaded().get("reference"))):
        return {}
    network = work.reference.decoder
    activations = work.rows[0] // network.mesh.shape["sequence"] * costs.working_bytes(network)
    # It may run while rewards do, when the sampler still has its weights.
    sampler = decoding_bytes(work.sampler.network, work.decoder) if work.samples else 0
    return {"reference": weights + activations + costs.scratch_bytes(network) + sampler}


def roofline(work: Workload) -> dict[str, float]:
    """Seconds of each phase, were it bound only by the peak rate of arithmetic, of memory or of the links."""
    config, chip, a, mesh = work.config, work.hardware.chip, work.decoder.architecture, work.decoder.mesh
    prompt, new, samples = work.prompt_tokens, config.rollout.max_new_tokens, config.batch_size * work.group_size
    weights = active_weights(work.decoder, work.decoder.table()) + a.vocab * a.width

    def forward(network: Network, tokens: float, seen: float) -> float:
        """For tokens that each see so many."""
        rate = mesh.size * chip.peak.flops / (1 if network.dtype == "bfloat16" else 6)  # float32 takes six passes
        keys = sum(min(seen, window or seen) for window in a.windows)
        return tokens * (2 * weights + 4 * keys * a.heads * a.head_size) / rate

    sampler = work.sampler.network
    prefill, prompts = (forward(n, config.batch_size * prompt, prompt / 2) for n in (sampler, work.decoder))
    responses = forward(sampler, samples * new, prompt + new / 2)
    trained = forward(work.decoder, config.batch_size * math.prod(work.trained), prompt + work.trained[1] / 2)
    sequences = math.ceil(config.batch_size / row_shards(sampler.mesh)) * work.group_size
    read = math.ceil(sequences / work.sampler.sizes().slots) * device_bytes(sampler.abstract_gathered())
    read += sequences * (prompt + new // 2) * work.sampler.layout.token_bytes  # Each reads its prompt's pages.
    updates = work.learner.updates
    extra = (work.reference is not None) + (updates.count > 1)  # forward passes
    backward = (1 if work.decoder.lora else 2) + (work.remat == "full")
    networks = 2 if work.learner.critic and work.learner.critic.reader else 1
    gathered = device_bytes(work.decoder.abstract_gathered()) if row_shards(mesh) * mesh.shape["sequence"] > 1 else 0
    # A pass gathers the weights twice, and the sum of their gradients moves twice as much.
    traffic = (
        ((2 if work.decoder.lora else 4) * updates.passes + extra)
        * updates.minibatches
        * work.rows[1]
        * gathered
        / chip.link
    )
    sampling = {"prefill": prefill, "decode": max(responses, new * read / chip.peak.bandwidth)}
    update = {"update": networks * max((updates.passes * (1 + backward) + extra) * (prompts + trained), traffic)}
    return sampling | update if work.learner.method.needs.rollout.samples else update


_TOO_LARGE = r"RESOURCE_EXHAUSTED.*?(?:hbm|HBM).*?(?:Used |\()([\d.]+)([KMGT])"
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Programs:
    """Gives the bytes per device that each phase adds to what is resident. `compiled` keeps the programs by name."""

    def __init__(self, work: Workload, starting: Callable[[str], None] = lambda name: None) -> None:
        self.work, self.starting = work, starting
        self.compiled: dict[str, Any] = {}

    def sampling(self) -> dict[str, int]:
        """With the whole pool, at the most slots."""
        work = self.work
        laying: dict[Any, int] = {}

        def run(function: Any, *arguments: Any) -> Any:
            program = Program(function.__name__.strip("_").replace("_", " "), function, arguments)
            if function not in laying:
                laying[function] = self._compile(program)
            return self.compiled[program.name].out_info

        needs = self._needs(work.sampler.programs(run), skipped="pool")
        held = decoding_bytes(work.sampler.network, work.decoder) + pool_bytes(work.sampler)
        held += work.method_extras()["sampling"]
        return {"prefill": max(held + needs["feed"], *laying.values()), "decode": held + needs["decode"]}

    def update(self) -> dict[str, int]:
        """On the longest rows."""
        work = self.work
        components = count_rewards(work.config, work.learner.method)
        programs = update_programs(work.learner, work.reference, work.view, components)
        needs = self._needs(programs, skipped="zeros")
        given = device_bytes(next(program for program in programs if program.name == "loss").arguments)
        gradient = device_bytes(work.decoder.abstract_params())
        return {"update": max(needs.values()) + gradient + given + work.method_extras()["update"]}

    def _needs(self, programs: list[Program], skipped: str) -> dict[str, int]:
        """Return the most that the programs of each name need. Of one function, only the first is compiled."""
        largest = {program.function: program for program in reversed(programs) if program.name != skipped}
        needs: dict[str, int] = {}
        for program in largest.values():
            needs[program.name] = max(needs.get(program.name, 0), self._compile(program))
        return needs

    def _compile(self, program: Program) -> int:
        """Return the bytes that a program needs beside its arguments."""
        name = program.name
        self.starting(name)
        try:
            self.compiled[name] = program.compile()
        except jax.errors.JaxRuntimeError as error:
            if not (used := re.search(_TOO_LARGE, str(error), re.DOTALL)):
                raise Error(f"The TPU compiler refused the {name} program ({summary(error)}).") from error
            raise TooLarge(name, int(float(used[1]) * _UNITS[used[2]])) from error
        sizes = self.compiled[name].memory_analysis()
        working = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
        return working + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class TooLarge(Error):
    """One program alone outgrows the device."""

    def __init__(self, program: str, size: int) -> None:
        super().__init__(f"The {program} program alone needs {size / 2**30:.2f} GiB.")
        self.program, self.size = program, size
