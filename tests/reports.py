"""Made-up run folders, and the data in a report."""

import json
import re

import numpy as np
import yaml

RECORD = {"format": 1, "horizon": 1, "started": "2026-01-01", "data": "0"}


def sigmoid(compute, start, ceiling, exponent, middle):
    """ScaleRL's equation 1, with C^B above and below the line so that C may be 0."""
    return start + (ceiling - start) * compute**exponent / (compute**exponent + middle**exponent)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def group(step, **more):
    scored = {"rewards": [0.0, 1.0], "scores": {"exact": [0.0, 1.0]}, "advantages": [-0.5, 0.5]}
    said = {"prompt": f"question {step}", "responses": [f"wrong {step}", f"right {step}"], "truncated": [True, False]}
    return {"step": step} | said | scored | more


def write_run(folder, metrics=(), samples=(), **config):
    folder.mkdir(parents=True)
    config = {"method": {"name": "grpo"}, "steps": 40, "output": str(folder), "record": RECORD} | config
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / "metrics.jsonl").write_text(lines(metrics))
    (folder / "samples.jsonl").write_text(lines(samples))
    return folder


def write_scored(folder, scores, step=40, **config):
    """A run that scored 0 before training, and `scores` on its held-out rows at `step`."""
    metrics = [{"step": 0, "eval/reward": 0}, {"step": step, "eval/reward": np.mean(scores), "eval/count": len(scores)}]
    write_run(folder, metrics, **config)
    rows = [{"set": "eval", "row": n, "prompt": f"q{n}", "rewards": [float(score)]} for n, score in enumerate(scores)]
    before = [{"step": 0} | row | {"rewards": [0]} for row in rows]
    (folder / "evaluations.jsonl").write_text(lines(before + [{"step": step} | row for row in rows]))
    return folder


def learning(steps=40, ceiling=0.8):
    """Two devices, 2 s a step, and an evaluation every other step, on a sigmoid with B = 2 and C_mid = 30."""

    def held_out(step):
        reward = sigmoid(4 * step, 0.2, ceiling, 2, 30)
        return {"eval/reward": reward, "eval/reward:low": reward - 0.05, "eval/reward:high": reward + 0.05}

    times = {"time/step": 2, "time/compute": 4, "time/generate": 1, "time/score": 0.25, "time/update": 0.5}
    trained = ({"step": n, "reward": n / 100, "loss": n % 2, "padding": 0.1} | times for n in range(1, steps + 1))
    return [line | (held_out(line["step"]) if line["step"] % 2 == 0 else {}) for line in ({"step": 0}, *trained)]


def embedded(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"), re.DOTALL)[1])
