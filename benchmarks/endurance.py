"""What a process holds over a long run of a tiny model, with checkpoints, evaluation and answers of uneven length.

Linux only. The model is tiny so that a leak of a few kilobytes a step would show.
"""

import argparse
import ctypes
import gc
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrl_llm as jr
from jaxrl_llm.recipes import toy

COLUMNS = ("step", "RSS MB", "malloc MB", "run.metrics MB", "arrays", "array MB", "programs", "threads", "files")


class Mallinfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def reward(completion_ids: list[list[int]]) -> list[float]:
    """A checksum, so that steps have a gradient and lengths stay uneven for long."""
    return [hash(tuple(ids)) % 101 / 100 for ids in completion_ids]


def agent(base_url: str, api_key: str, prompt: str) -> None:
    """Two calls, after a stream that is left early. One episode in eight raises."""
    import openai

    messages: list[Any] = [{"role": "user", "content": prompt}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        with client.chat.completions.create(model="m", messages=messages, max_tokens=12, stream=True) as stream:
            next(stream)
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=4).choices[0].message
        messages += [reply, {"role": "user", "content": "More"}]
        last = client.chat.completions.create(model="m", messages=messages, max_tokens=4).choices[0].message
    if sum((last.content or "").encode()) % 8 == 1:
        raise ValueError("This agent fails on purpose.")


def allocated() -> int:
    """Bytes that glibc has handed out. RSS also counts the holes between them."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    info = mallinfo()
    return info.field4 + info.field7  # hblkhd and uordblks


def history_bytes(metrics: list[dict[str, Any]]) -> int:
    things = {id(thing): thing for line in metrics for thing in (line, *line, *line.values())}
    return sum(map(sys.getsizeof, things.values()))


def measure(run: jr.Run) -> list[float]:
    gc.collect()
    status, arrays = Path("/proc/self/status").read_text(), jax.live_arrays()
    rss, threads = (int(re.findall(rf"{name}:\s+(\d+)", status)[0]) for name in ("VmRSS", "Threads"))
    sizes = [1024 * rss, allocated(), history_bytes(run.metrics)]
    programs, files = len(jax.devices()[0].client.live_executables()), len(os.listdir("/proc/self/fd"))
    held = sum(array.nbytes for array in arrays) / 1e6
    return [run.step, *(size / 1e6 for size in sizes), len(arrays), held, programs, threads, files]


def main(options: argparse.Namespace, scratch: Path) -> None:
    def watch(metrics: dict[str, Any], run: jr.Run) -> None:
        if run.step % options.every == 0:
            rows.append(measure(run))
            print("|", " | ".join(f"{x:.1f}" if isinstance(x, float) else str(x) for x in rows[-1]), "|", flush=True)

    rows: list[list[float]] = []
    prompts = [{"prompt": "Count " * (1 + number % 23) + str(number)} for number in range(301)]
    schedule = {"lag": options.lag, "staleness": options.staleness}
    toy.write_untrained(scratch / "toy")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    run = jr.train(
        model=str(scratch / "toy"),
        data={"train": prompts, "eval": prompts[:8]},
        reward=reward,
        agent=agent if options.agent else None,
        rollout={"group_size": 4, "max_new_tokens": 48, "stop": list(range(16))} | schedule,
        optimizer={"learning_rate": 1e-5},
        steps=options.steps,
        eval={"every": 50},
        checkpoint={"every": 20},
        callbacks=watch,
        log={"quiet": True},
        output=str(scratch / "run"),
    )
    lengths = [line["completion_length"] for line in run.metrics[1:]]
    print(f"A step's mean length: {min(lengths):.0f} to {max(lengths):.0f} tokens")
    later = np.array(rows[len(rows) // 2 - 1 :])
    slopes = zip(COLUMNS[1:4], 1e3 * np.polyfit(later[:, 0], later[:, 1:4], 1)[0], strict=True)
    print("KB a step in the second half:", ", ".join(f"{name[:-3]} {slope:.2f}" for name, slope in slopes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--every", type=int, default=200, help="steps between measurements")
    parser.add_argument("--lag", type=int, default=0)
    parser.add_argument("--staleness", type=int, default=0)
    parser.add_argument("--agent", action="store_true", help="play each response as an agent, over HTTP")
    with tempfile.TemporaryDirectory(prefix="jaxrl-llm-endurance-") as folder:
        main(parser.parse_args(), Path(folder))
