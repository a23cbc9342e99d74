"""Memory and time by arithmetic on shapes."""

import math

from jaxrl_llm.methods import demands
from jaxrl_llm.models import memory
from jaxrl_llm.models.flops import active_weights
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import decoding_bytes, working_bytes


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
    activations = length // decoder.mesh.shape["sequence"] * memory.token_bytes(decoder, work.remat)
    activations, extras = activations * (2 if work.learner.method.step else 1), work.method_extras()  # with tangents
    sampling = sampling_bytes(work, work.sampler) if work.samples else {}
    phases = sampling | {"update": gradients + activations + memory.scratch_bytes(decoder) + extras["update"]}
    if state := work.offloaded().get("optimizer"):  # The compiler may bring all of it to the device at once.
        phases["optimizer"] = gradients + state + extras["update"]
    return phases | reference_memory(work)


def reference_memory(work: Workload) -> dict[str, int]:
    """Return the bytes per device that an offloaded reference's forward pass adds, if there is one."""
    if not (work.reference and (weights := work.offloaded().get("reference"))):
        return {}
    network = work.reference.decoder
    activations = work.rows[0] // network.mesh.shape["sequence"] * memory.working_bytes(network)
    # It may run while rewards do, when the sampler still has its weights.
    sampler = decoding_bytes(work.sampler.network, work.decoder) if work.samples else 0
    return {"reference": weights + activations + memory.scratch_bytes(network) + sampler}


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
    return sampling | update if demands.declared(work.learner.method).samples else update
