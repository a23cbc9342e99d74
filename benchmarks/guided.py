"""Whether demonstrations help where sampling finds almost no reward: guided.py [PRESET...].

The toy model must write exactly the five letters that follow the prompt's last, and stop. By chance, 1 in 15,625 does.
"""

import logging
import sys
import tempfile
from pathlib import Path

import jaxrl_llm as jr

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import toy

SEEDS, STEPS = (0, 1, 2), 80


def exactly(responses: list[str], completion: list[str]) -> list[float]:
    return [float(response == gold) for response, gold in zip(responses, completion, strict=True)]


def accuracy(name: str, seed: int) -> float:
    """Of responses sampled for held-out prompts, with no help."""
    with tempfile.TemporaryDirectory() as folder:
        job = toy.job(folder, seed) | {"method": {"name": name, "beta": 0.0}, "reward": exactly, "steps": STEPS}
        job["optimizer"]["learning_rate"] = 3e-3
        job["minibatches"] = 1
        for row in (row for rows in job["data"].values() for row in rows):
            row["completion"] = (toy.LETTERS * 2)[toy.LETTERS.index(row["answer"]) :][:5]
        return jr.train(**job).metrics[-1]["eval/reward"]


if __name__ == "__main__":
    logging.getLogger("jaxrl_llm").setLevel(logging.ERROR)
    print(f"| Preset | {' | '.join(f'Seed {seed}' for seed in SEEDS)} |\n{'|---' * 4}|")
    for name in sys.argv[1:] or ["grpo", "luffy", "srft", "hpt", "prefix_rft", "bread"]:
        print(f"| `{name}` | {' | '.join(f'{accuracy(name, seed):.0%}' for seed in SEEDS)} |", flush=True)
