"""The workloads that every side of the step benchmarks runs, and the record that each prints."""

import dataclasses
import itertools
import json
import resource
import zlib
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, NEW_TOKENS, LEARNING_RATE = 2, 8, 64, 1e-6
PICTURES = "pictures"  # In place of GSM8K's path, this asks for generated pictures.


@dataclasses.dataclass(frozen=True)
class Workload:
    """A side's first argument, as JSON."""

    data: str
    steps: int
    prompts: int = PROMPTS
    new_tokens: int = NEW_TOKENS
    model: str = MODEL

    def __str__(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def parse(cls, text: str) -> "Workload":
        return cls(**json.loads(text))

    @property
    def timed(self) -> range:
        """The steps that are compared, from 0: all but the first, if there are others."""
        return range(self.steps > 1, self.steps)

    def batches(self) -> list[list[dict[str, Any]]]:
        every = rows(self.data, self.steps, self.prompts)
        return [every[start : start + self.prompts] for start in range(0, len(every), self.prompts)]


def rows(path: str, steps: int, prompts: int = PROMPTS) -> list[dict[str, Any]]:
    """The first GSM8K questions, in file order, as chats, or else requests to describe pictures."""
    if path == PICTURES:
        return picture_rows(prompts * steps)
    with open(path, encoding="utf-8") as lines:
        questions = [json.loads(line)["question"] for line in itertools.islice(lines, prompts * steps)]
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def picture_rows(count: int) -> list[dict[str, Any]]:
    """Every picture is different, so no side can reuse an earlier step's work."""
    import PIL.Image
    import PIL.ImageDraw

    pictures = [PIL.Image.new("RGB", (512, 512), "white") for _ in range(count)]
    for number, picture in enumerate(pictures):
        PIL.ImageDraw.Draw(picture).regular_polygon((256, 256, 150), 3 + number, fill="blue")
    prompt = [{"role": "user", "content": "Describe the picture in detail."}]
    return [{"prompt": prompt, "image": picture} for picture in pictures]


def checksum(response: Any) -> float:
    """Costs nothing and differs between any two responses, so no side can skip a group."""
    return zlib.crc32(repr(response).encode()) / 2**32


def checksum_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [checksum(list(ids)) for ids in completion_ids]


def model_folder() -> str:
    import huggingface_hub

    return huggingface_hub.snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json", "*.safetensors"])


def report(steps: list[dict[str, Any]], **more: Any) -> None:
    """Print the steps and this process's peak resident memory (Linux counts it in KiB) as one JSON line."""
    print(json.dumps({"steps": steps, "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20} | more))
