"""The real scheduler on accelerator-sized workloads, over stub programs. It needs no accelerator and times nothing.

Answers have log-normal lengths whose mean is 0.36 of the limit. Prompts have about 150 tokens, or up to 4,096.
"""

import collections
import dataclasses
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from shapes import SHAPES, write_config

from jaxrl_llm.models.decoder import Compute
from jaxrl_llm.models.files import ModelFiles
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.sampler.batch_scheduler import BatchScheduler
from jaxrl_llm.sampler.kv_cache import PoolLayout
from jaxrl_llm.sampler.paged.ragged_batch import PagedBatch
from jaxrl_llm.sampler.programs import Samples, Slots
from jaxrl_llm.sampler.sizes import Demand, Sizes, decoding_mesh, fitting_tokens, sampler_sizes
from jaxrl_llm.sampler.stop_strings import STOPPED

GROUP = 8
V5E_MEMORY = int(15.75 * 2**30)
SPREAD = 0.7  # Of the logarithm of an answer's length.


class Case(NamedTuple):
    model: str
    hardware: str
    prompts: int
    limit: int
    long_prompts: bool = False


CASES = [
    Case("Qwen3-0.6B", "h100", 32, 2048),
    Case("Qwen3-0.6B", "h100", 32, 4096, long_prompts=True),
    Case("Qwen3-0.6B", "h100", 32, 16_384),
    Case("Qwen3-8B", "h100-8", 64, 16_384),
    Case("Qwen3-8B", "v5e-64", 64, 4096, long_prompts=True),
]


class Stub:
    """In place of the programs. A sample's key holds its number and the length at which it stops."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.counts = collections.Counter[str]()
        self.widths: set[int] = set()

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self.counts["copies"] += np.count_nonzero(targets)

    def feed(self, tokens: np.ndarray, batch: PagedBatch, spans: object) -> None:
        self.counts["fed"] += int(batch.starts[:, -1].sum())

    def decode(self, slots: Slots) -> tuple[Samples, np.ndarray]:
        """A kernel reads the whole pages that a sequence's tokens are in, and nothing for an idle slot."""
        left = slots.keys[..., 1].astype(int) - slots.numbers + 1
        counts = np.clip(left, 0, slots.budgets)
        steps = np.arange(self.sizes.chunk)
        live = (slots.cached[..., None] + steps + 1) * (steps < counts[..., None])
        self.counts["live"] += int(live.sum())
        self.counts["read"] += int((live + -live % self.sizes.page_size).sum())
        self.counts["drawn"] += int(counts.sum())
        self.counts["slots"] += counts.size * int(counts.max() if len(counts) == 1 else slots.budgets.max())
        self.widths.add(counts.shape[1])
        tokens = np.broadcast_to(slots.keys[..., :1], live.shape).astype(np.int32)
        stopped = counts == left
        return Samples(tokens, tokens, tokens, counts, stopped), np.where(stopped, STOPPED, 0)


def sizes_for(case: Case, longest_prompt: int) -> Sizes:
    """Return the shapes that a run with full fine-tuning would have."""
    hardware = Hardware.named(case.hardware)
    with tempfile.TemporaryDirectory() as folder:
        files = ModelFiles.open(write_config(Path(folder), SHAPES[case.model]), with_tokenizer=False)
    network = Compute().decoder(files.architecture, hardware.abstract_mesh(MeshShape()))
    network = dataclasses.replace(network, capacity=V5E_MEMORY if hardware.is_tpu else hardware.gpu_capacity)
    demand = Demand(case.prompts, GROUP, longest_prompt, case.limit)
    sampler = network.on(decoding_mesh(network, demand, hardware.domain))
    layout = PoolLayout.of(sampler)
    tokens = fitting_tokens(sampler, network, layout.token_bytes)
    return sampler_sizes(sampler, [demand], demand, None, tokens, layout)


def measure(case: Case, seed: int = 0) -> dict[str, float]:
    """Return the figures of one step."""
    random = np.random.default_rng(seed)
    lengths = random.integers(100, 4097 if case.long_prompts else 201, case.prompts)
    prompts = [random.integers(0, 1000, length).tolist() for length in lengths]
    shape = (case.prompts, GROUP)
    answers = (0.36 * case.limit * random.lognormal(-(SPREAD**2) / 2, SPREAD, shape)).astype(int) + 1
    keys = np.stack([np.arange(answers.size).reshape(shape), answers], -1).astype(np.uint32)
    stub = Stub(sizes_for(case, int(lengths.max())))
    nothing = np.zeros((*shape, 0), np.int32), np.zeros(shape, np.int32)
    samples = BatchScheduler(prompts, stub.sizes, stub).sample(
        *nothing, keys, np.full(shape, case.limit), case.limit, stub.decode
    )
    if (samples.lengths != answers.clip(max=case.limit)).any():
        raise SystemExit("An answer did not get its length, so the figures are void.")
    counts = stub.counts
    return {
        "Decode programs": len(stub.widths),
        "Cache read / live": counts["read"] / counts["live"],
        "Tokens drawn / kept": counts["drawn"] / samples.lengths.sum(),
        "Fed again / kept": (counts["fed"] - (lengths - 1).sum()) / samples.lengths.sum(),
        "Slots busy": counts["drawn"] / counts["slots"],
    }


def main() -> None:
    for number, case in enumerate(CASES):
        figures = measure(case)
        if not number:
            print(f"| Model, devices, batch, limit | {' | '.join(figures)} |\n{'|---' * (len(figures) + 1)}|")
        name = f"{case.model}, {case.hardware}, {case.prompts} x {GROUP}, {case.limit}{'*' * case.long_prompts}"
        print(f"| {name} | {' | '.join(f'{figure:.3g}' for figure in figures.values())} |", flush=True)


if __name__ == "__main__":
    main()
