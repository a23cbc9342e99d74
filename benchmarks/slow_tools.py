"""Episodes a second when tools have long-tailed delays: most take 50 ms, and one call in twenty takes 5 s.

Each setting runs in a process of its own. `--before` names a checkout of a commit whose episodes took their turns
together, which is then the baseline. The delays depend on the seed alone, so every setting waits for the same calls.
"""

import argparse
import collections
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import workload

import jaxrl_llm as jr
from jaxrl_llm.environments import Step
from jaxrl_llm.recipes import toy

SETTINGS = {
    "before": {},
    "default": {},
    "`episode.exact: false`": {"episode": {"exact": False}},
    "`rollout.staleness: 2`": {"rollout": {"staleness": 2}},
}
TURNS = 8
TURN_TOKENS = 8
MEMBERS: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)  # This numbers each group's episodes.


class SlowTool:
    def reset(self, seed: int) -> None:
        self.random = random.Random(f"{seed} {next(MEMBERS[seed])}")
        self.turn = 0

    def step(self, action: str) -> Step:
        time.sleep(5.0 if self.random.random() < 1 / 20 else 0.05)
        self.turn += 1
        return Step("Go on.") if self.turn < TURNS else Step(None, sum(action.encode()) % 7)


def measure(model: str, setting: str, options: argparse.Namespace) -> list[float]:
    """Return the seconds of generation and of whole steps, and the seconds from the launch, compilation included."""
    start = time.perf_counter()
    keys = SETTINGS[setting]
    lines = jr.train(
        model=model,
        data=[{"prompt": f"Count from {number}."} for number in range(64)],
        environment=SlowTool,
        episode={"max_turns": TURNS, "max_turn_tokens": TURN_TOKENS, "threads": 64} | keys.get("episode", {}),
        method={"name": "grpo", "beta": 0.0},
        rollout={"group_size": 8, "max_new_tokens": 256} | keys.get("rollout", {}),
        batch_size=options.groups,
        steps=options.steps,
        log={"quiet": True},
    ).metrics
    if any(line["rollout/turns"] != TURNS or line["rollout/failed"] for line in lines):
        raise SystemExit("An episode did not have all its turns, so the figures are void.")
    return [
        *(sum(line[name] for line in lines) for name in ("time/generate", "time/step")),
        time.perf_counter() - start,
    ]


def compare(options: argparse.Namespace, model: str) -> None:
    episodes = 8 * options.groups * options.steps
    print("| Setting | Episodes a second, generating | In whole steps | From the launch |\n|---|---|---|---|")
    baseline = None
    for setting in list(SETTINGS)[0 if options.before else 1 :]:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            if setting == "before":
                environment["PYTHONPATH"] = options.before
            command = [sys.executable, *sys.argv, "--one", setting, model]
            seconds = json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)
        baseline = baseline or seconds
        cells = [f"{episodes / own:.2f} ({other / own:.2f}x)" for own, other in zip(seconds, baseline, strict=True)]
        print(f"| {setting} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", metavar="CHECKOUT")
    parser.add_argument("--toy", action="store_true", help="a tiny model, so that the tools take nearly all the time")
    parser.add_argument("--groups", type=int, default=4, help="groups of 8 episodes in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one[1], options.one[0], options)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            if options.toy:
                toy.write_untrained(Path(folder) / "toy")
            compare(options, f"{folder}/toy" if options.toy else workload.MODEL)
