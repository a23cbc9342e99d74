"""The sentiment experiment of the DPO paper (arXiv:2305.18290, figure 2) on GPT-2.

Its results are in docs/explanation/reproduction.md.
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import sentiment_runs as runs
from step import table

METHODS = {"grpo": "GRPO", "ppo": "PPO", "dpo": "DPO"}
BUDGETS = (1, 1.5, 3)  # of KL, at which the table compares rewards

Curves = dict[tuple[str, float], np.ndarray]  # by method and beta: [seeds, evaluations, (KL, reward)]


def evaluations(run: Path) -> list[tuple[float, float]]:
    lines = (run / "metrics.jsonl").read_text().splitlines() if (run / "metrics.jsonl").exists() else []
    return [(line.get("eval/kl", 0.0), line["eval/reward"]) for line in map(json.loads, lines) if "eval/count" in line]


def plot(curves: Curves, path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4.8), layout="constrained")
    lines = dict(zip(dict.fromkeys(beta for _, beta in curves), itertools.cycle(["-", "--", ":", "-."])))
    for (method, beta), points in curves.items():
        style = {"color": f"C{list(METHODS).index(method)}", "marker": "os^"[list(METHODS).index(method)]}
        axes.scatter(*points[:, 1:].reshape(-1, 2).T, s=14, alpha=0.3, linewidths=0, **style)
        axes.plot(*points.mean(0).T, label=f"{METHODS[method]}, beta {beta}", markersize=5, ls=lines[beta], **style)
    axes.set(xlabel="KL from the SFT model, in nats a response", ylabel="Held-out reward", xlim=(0, None))
    axes.legend(title=f"Lines: means of {len(points)} seeds. Dots: each seed.", ncols=3, loc="lower right")
    axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def reward_at(points: np.ndarray, budget: float) -> float:
    """Where a run [evaluations, 2] first crosses a KL, by interpolation; NaN if it never does."""
    return float(np.interp(budget, np.maximum.accumulate(points[:, 0]), points[:, 1], right=np.nan))


def summary(values: np.ndarray) -> str:
    return "" if np.isnan(values).any() else f"{values.mean():.2f} ({values.min():.2f} to {values.max():.2f})"


def main(snippets: Path, seeds: list[int], betas: list[float], folder: Path, picture: str) -> None:
    reviews = runs.read_reviews(snippets)
    start, found = runs.fine_tune(reviews, folder), {}
    for seed, beta, method in itertools.product(seeds, betas, METHODS):
        output = folder / f"{method}-{beta}-seed{seed}"
        if len(evaluations(output)) <= runs.STEPS // runs.EVERY:
            shutil.rmtree(output, ignore_errors=True)
            runs.train(reviews, start, method, beta, seed, output)
        found[method, beta, seed] = evaluations(output)
    curves = {key: np.array([found[*key, seed] for seed in seeds]) for key in itertools.product(METHODS, betas)}
    plot(curves, picture)
    table(
        ["Method", "`beta`", *(f"Reward at KL {budget}" for budget in BUDGETS), "Last reward", "Last KL"],
        (
            [METHODS[method], str(beta)]
            + [summary(np.array([reward_at(each, budget) for each in points])) for budget in BUDGETS]
            + [summary(points[:, -1, 1]), summary(points[:, -1, 0])]
            for (method, beta), points in curves.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snippets", type=Path, help="VADER's movieReviewSnippets_GroundTruth.txt")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--betas", type=float, nargs="+", default=[0.1])
    parser.add_argument("--folder", type=Path, default=Path("runs/sentiment"), help="finished runs are not repeated")
    parser.add_argument("--picture", default="docs/pictures/sentiment.png")
    main(**vars(parser.parse_args()))
