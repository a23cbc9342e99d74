"""This module draws pictures for a task that only a model which looks at them can learn."""

import io
import random

import PIL.Image
import PIL.ImageDraw

from jaxrl_llm.data.readers import Row
from jaxrl_llm.errors import ConfigError

__all__ = ["count_dots"]  # Configs refer to this function by name.

_SPLITS = {"test": range(60), "train": range(60, 156)}
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_MOST_DOTS = 6
_CELLS = 4  # A picture is a grid with this many cells on a side, and a cell has one dot at most.
_CELL_PIXELS = 64


def count_dots(split: str = "train") -> list[Row]:
    """Return pictures of one to six dots, each with its `answer`. Every count is equally common."""
    if split not in _SPLITS:
        raise ConfigError(f"count_dots has no split {split!r}. Choose from: {', '.join(_SPLITS)}.")
    rows: list[Row] = []
    for number in _SPLITS[split]:
        count = 1 + number % _MOST_DOTS
        image = _dots(count, random.Random(number))
        rows.append({"prompt": "How many dots are there? Answer with a number.", "image": image, "answer": str(count)})
    return rows


def _dots(count: int, rng: random.Random) -> bytes:
    """Return a PNG file with dots of random sizes and colours, none of which touch."""
    side = _CELLS * _CELL_PIXELS
    image = PIL.Image.new("RGB", (side, side), "white")
    for cell in rng.sample(range(_CELLS**2), count):
        radius = rng.randint(12, 22)
        margin = radius + 4
        centre = [place * _CELL_PIXELS + rng.randint(margin, _CELL_PIXELS - margin) for place in divmod(cell, _CELLS)]
        PIL.ImageDraw.Draw(image).circle(centre, radius, rng.choice(_COLOURS))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
