"""Time a hybrid model's GRPO step beside TRL's, and its recurrence against length, for docs/explanation/performance.md.

The model has the shape of Qwen3.5-0.8B, random weights and SmolLM2's tokenizer. It needs about 20 GiB, and runs only on
Linux.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time

import step
from shapes import SHAPES
from workload import MODEL, Workload

LENGTHS = (1024, 2048, 4096, 8192, 16_384)
HEADS, HEAD_SIZE, TAPS = 16, 128, 4


def write_model(folder: str) -> None:
    """Write the checkpoint with transformers, which initialises it as for training from scratch."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES["Qwen3.5-0.8B"] | ids)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def compare_steps(data: str, steps: int, variants: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        writer = multiprocessing.Process(target=write_model, args=(f"{folder}/model",))  # so that its memory is freed
        writer.start()
        writer.join()
        work = Workload(data, steps, model=f"{folder}/model")
        runs = {"jaxrl-llm": step.time_ours(work, f"{folder}/cache")}
        runs |= {f"TRL, `{variant}`": step.time_trl(work, variant) for variant in variants}
    step.print_medians(runs, work)


def time_recurrence(length: int) -> float:
    """Return the seconds of one layer's recurrence with its gradient, on one sequence."""
    import jax
    import numpy as np

    from jaxrl_llm.models.delta_forest import packed_recurrence
    from jaxrl_llm.models.delta_rule import DeltaInputs
    from jaxrl_llm.models.sharding import MeshShape
    from jaxrl_llm.runtime.process_settings import reused_heap

    mesh = MeshShape(fsdp=1).build()
    random = np.random.default_rng(0)
    gates = random.random((1, length, HEADS, 1), np.float32)
    features = random.standard_normal((1, length, HEADS, 3 * HEAD_SIZE), np.float32)
    inputs = jax.device_put(DeltaInputs(features, gates, -gates / 10, features[0, :TAPS]))

    @jax.jit
    @jax.grad
    def gradient(inputs: DeltaInputs, positions: jax.Array, end: jax.Array) -> jax.Array:
        return (packed_recurrence(positions, end, mesh, HEAD_SIZE)(inputs) ** 2).sum()

    seconds = []
    with reused_heap():  # as in training
        for _ in range(4):
            start = time.perf_counter()
            jax.block_until_ready(gradient(inputs, np.arange(length)[None], np.full((1, length), length)))
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl", nargs="*", default=["micro2", "micro2+mkl+onednn+response_logits"], help="a row each")
    options = parser.parse_args()
    compare_steps(options.data, options.steps, options.trl)
    rows = ([f"{length:,}", f"{1e6 * time_recurrence(length) / length:.0f} µs"] for length in LENGTHS)
    step.table(["Tokens", "One layer's recurrence with its gradient, per token"], rows)


if __name__ == "__main__":
    main()
