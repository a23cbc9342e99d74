"""Draw our GRPO learning curve over TRL's, on the quick start's task, for docs/explanation/reproduction.md.

It runs only on Linux.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub.constants import HF_HOME
from step import TUNED_ALLOCATOR, Result, measure, table, unlocked_mkl
from workload import model_folder

OURS, THEIRS = "jaxrl-llm", "TRL, patched"
TRL_SETTINGS = ("micro16", "onednn", "response_logits")
LAST = 8  # steps over which the final reward is averaged


def run(side: str, seed: int) -> Result:
    if side == OURS:
        with tempfile.TemporaryDirectory() as cache:  # so that every run compiles all that it needs
            return measure("curves_side.py", "ours", seed, environment={"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME})
    with unlocked_mkl() as preload:
        return measure("curves_side.py", "trl", seed, *TRL_SETTINGS, environment=TUNED_ALLOCATOR | preload)


def curves(results: list[Result]) -> tuple[np.ndarray, np.ndarray]:
    """Rewards and seconds since launch, both [seeds, steps]."""
    rewards = [[step["reward"] for step in result["steps"]] for result in results]
    return np.array(rewards), np.array([[step["end"] - each["launched"] for step in each["steps"]] for each in results])


def plot(sides: dict[str, tuple[np.ndarray, np.ndarray]], path: str) -> None:
    from matplotlib import pyplot

    figure, (by_step, by_clock) = pyplot.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for colour, (name, (rewards, seconds)) in zip(("C0", "C1"), sides.items(), strict=True):
        for axes, x in ((by_step, np.indices(rewards.shape)[1] + 1), (by_clock, seconds)):
            axes.plot(x.T, rewards.T, color=colour, alpha=0.3, linewidth=0.8)
            axes.plot(x.mean(0), rewards.mean(0), color=colour, linewidth=2.2, label=name)
    by_step.set(xlabel="Step", ylabel="Mean reward of the step's 32 samples", ylim=(0, 1.02))
    by_clock.set(xlabel="Seconds since launch, compilation included", xlim=(0, None))
    by_step.legend(title=f"Mean of {len(rewards)} seeds, and each", loc="lower right")
    figure.savefig(path, dpi=110)


def main(seeds: int, results: Path, picture: str) -> None:
    model_folder()  # downloaded before any clock starts
    results.mkdir(parents=True, exist_ok=True)
    runs: dict[str, list[Result]] = {OURS: [], THEIRS: []}
    for seed in range(seeds):
        for side, own in runs.items():
            if not (path := results / f"{side.split(',')[0]}-{seed}.json").exists():
                path.write_text(json.dumps(run(side, seed)))
            own.append(json.loads(path.read_text()))
    sides = {side: curves(own) for side, own in runs.items()}
    plot(sides, picture)

    def each(values: np.ndarray, style: str) -> str:
        return f"{values.mean():{style}} ({', '.join(format(value, style) for value in values)})"

    table(
        ["", "Reward over all steps", f"Over the last {LAST}", "Seconds to the end"],
        (
            [side, each(rewards.mean(1), ".2f"), each(rewards[:, -LAST:].mean(1), ".2f"), each(seconds[:, -1], ".0f")]
            for side, (rewards, seconds) in sides.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("runs/curves"), help="a run that is there is not repeated")
    parser.add_argument("--picture", default="docs/pictures/curves.png")
    main(**vars(parser.parse_args()))
