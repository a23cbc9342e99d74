"""Kill training with SIGKILL at random moments, and check that every run still ends as an uninterrupted one does.

Each run is killed several times, and resumed by the same call. The imports are paid for once: each launch is a fork,
made before JAX has started its backend. The exit status is 1 if any run differs.
"""

import argparse
import collections
import contextlib
import hashlib
import importlib
import json
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

import jaxrl_llm as jr
from jaxrl_llm.recipes import toy

PHASES = {"start-up": 2, "step": 3, "save": 4, "export": 1}  # and how often each is aimed at
DRAFTS = {"save": "checkpoints/*.partial*", "export": ".model.*"}  # what each leaves behind when it is cut off
SLOW_IMPORTS = ("jaxrl_llm.api", "jaxrl_llm.training.loop", "transformers.models.auto.tokenization_auto", "grain")
EVERY, PATIENCE = 2, 600  # steps between checkpoints; seconds for a launch
FORK = multiprocessing.get_context("fork")


class Moment(NamedTuple):
    step: int  # the phase is awaited once this one has ended
    phase: str
    share: float  # of the phase's usual length


def reward(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def train(model: Path, output: Path, options: argparse.Namespace, reached: Any) -> None:
    """With most of what a resume must get right: moments, a schedule, a reference, epochs and a queued batch."""
    stream = {"streaming": True, "shuffle_buffer": 3, "max_prompt_tokens": 64} if options.streaming else {}
    jr.train(
        model=str(model),
        data={"train": toy.rows("questions")[:7], "eval": toy.rows("questions")[:2], **stream},
        reward=reward,
        rollout={"group_size": 4, "max_new_tokens": 8, "lag": 1},
        optimizer={"learning_rate": {"name": "cosine_decay_schedule", "init_value": 1e-2}},
        mesh={"fsdp": 1},
        steps=options.steps,
        eval={"every": 3},
        checkpoint={"every": EVERY, "keep": 1},
        callbacks=lambda metrics: setattr(reached, "value", metrics["step"]),
        log={"quiet": True},
        output=str(output),
    )


class Launch:
    """One process's life, watched from outside."""

    def __init__(self, model: Path, output: Path, options: argparse.Namespace) -> None:
        self.output, self.reached, self.start = output, FORK.RawValue("i", 0), time.monotonic()
        self.stale = {phase: self._drafts(phase) for phase in DRAFTS}  # an earlier life's
        self.process = FORK.Process(target=train, args=(model, output, options, self.reached), daemon=True)
        self.process.start()

    def is_in(self, phase: str) -> bool:
        return bool(self._drafts(phase) - self.stale[phase])

    def until(self, condition: Callable[[], bool]) -> float:
        """Wait for it, or for the process to end. Returns the seconds that took."""
        start = time.monotonic()
        while self.process.is_alive() and not condition():
            if time.monotonic() - self.start > PATIENCE:
                sys.exit(f"The run in {self.output} hangs.")
            time.sleep(0.001)
        return time.monotonic() - start

    def finish(self) -> None:
        self.process.join(PATIENCE)
        if self.process.exitcode != 0:
            sys.exit(f"The run in {self.output} ended with status {self.process.exitcode}.")

    def kill_at(self, moment: Moment, lengths: dict[str, float]) -> str | None:
        """Where the kill landed, by what the folder holds. None if the run ended first."""
        self.until(lambda: self.reached.value >= moment.step)
        self.until(lambda: moment.phase not in DRAFTS or self.is_in(moment.phase))
        self.process.join(moment.share * lengths[moment.phase])
        self.process.kill()
        self.process.join()
        if self.process.exitcode != -9:
            return self.finish()
        return next(filter(self.is_in, DRAFTS), "step" if self.reached.value else "start-up")

    def measure(self) -> dict[str, float]:
        """Each phase's length in seconds."""
        lengths = {"start-up": self.until(lambda: self.reached.value > 0)}
        for phase in DRAFTS:
            self.until(lambda phase=phase: self.is_in(phase))
            lengths[phase] = self.until(lambda phase=phase: not self.is_in(phase))
        self.finish()
        times = [line["time/step"] for line in lines(self.output / "metrics.jsonl") if line["step"]]
        return lengths | {"step": EVERY * float(np.median(times))}

    def _drafts(self, phase: str) -> set[tuple[str, int]]:
        found = set()
        for path in self.output.glob(DRAFTS[phase]):
            with contextlib.suppress(FileNotFoundError):
                found.add((path.name, path.stat().st_mtime_ns))
        return found


def lines(log: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in log.read_text().splitlines()]


def untimed(metrics: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in metrics.items()
        if not name.startswith(("time/", "tokens_per_second", "compilations"))
    }


def outcome(run: Path, steps: int) -> dict[str, str]:
    """A digest of each thing that the run ended with."""
    last = run / "checkpoints" / str(steps)
    host, arrays = json.loads((last / "host.json").read_text()), ocp.load_checkpointables(last)
    host["queue"] = [[batch, untimed(metrics), tokens] for batch, metrics, tokens in map(json.loads, host["queue"])]
    things = {
        name: [np.asarray(x).tobytes() for x in jax.tree.leaves(arrays[name])] for name in ("params", "optimizer")
    }
    things |= {"host state": host, "metrics": list(map(untimed, lines(run / "metrics.jsonl")))}
    things |= {name: (run / name).read_bytes() for name in ("samples.jsonl", "evaluations.jsonl")}
    things["export"] = [(path.name, path.read_bytes()) for path in sorted((run / "model").iterdir())]
    things["the folder's names"] = sorted(
        path.name for path in (*run.iterdir(), *last.parent.iterdir()) if path.name != "discarded"
    )
    return {name: hashlib.sha256(repr(thing).encode()).hexdigest() for name, thing in things.items()}


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a fork, since this process must start none of JAX's threads."""
    with FORK.Pool(1) as pool:
        return pool.apply(function, arguments)


def draw(chance: random.Random, steps: int) -> Moment:
    (phase,) = chance.choices(list(PHASES), list(PHASES.values()))
    step = {"start-up": 0, "export": steps}.get(phase, chance.randint(1, steps - (phase == "step")))
    return Moment(step, phase, chance.random())


def main(options: argparse.Namespace, scratch: Path) -> int:
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")  # so the compilation cache is under fire too
    logging.getLogger("jaxrl_llm.training.health").disabled = True  # the task is not meant to be learned
    warnings.filterwarnings("ignore", "Sharding info not provided")
    for name in SLOW_IMPORTS:
        importlib.import_module(name)
    model, steps, chance = scratch / "toy", options.steps, random.Random(options.seed)
    apart(toy.write_untrained, model)
    Launch(model, scratch / "whole", options).finish()
    expected = apart(outcome, scratch / "whole", steps)
    lengths = Launch(model, scratch / "timed", options).measure()  # now that nothing is compiled anew
    print("Seconds:", ", ".join(f"{phase} {seconds:.3f}" for phase, seconds in lengths.items()))

    landed, runs, wrong = collections.Counter[str](), 0, 0
    while left := options.kills - landed.total():
        output, runs = scratch / f"run-{runs + 1}", runs + 1
        moments = [draw(chance, steps) for _ in range(min(left, options.per_run))]
        moments.sort(key=lambda moment: moment.step or chance.uniform(0, steps))  # a start-up may follow any step
        hits = [hit for moment in moments if (hit := Launch(model, output, options).kill_at(moment, lengths))]
        Launch(model, output, options).finish()
        differing = [name for name, digest in apart(outcome, output, steps).items() if digest != expected[name]]
        landed.update(hits)
        wrong += bool(differing)
        verdict = f"DIFFERS in {', '.join(differing)}" if differing else "identical"
        print(f"Run {runs}, killed in {', '.join(hits) or 'nothing'}: {verdict}", flush=True)
    print(f"{landed.total()} kills:", ", ".join(f"{landed[phase]} in {phase}" for phase in PHASES))
    print(f"{runs - wrong} of {runs} runs are bit-identical to the uninterrupted one in: {', '.join(expected)}")
    return int(wrong > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-run", type=int, default=10, help="kills in one run's life")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--streaming", action="store_true", help="stream the rows through a shuffle buffer")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory(prefix="jaxrl-llm-kills-") as folder:
        sys.exit(main(parser.parse_args(), Path(folder)))
