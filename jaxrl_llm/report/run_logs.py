"""Reading a run's logs for the report: single lines and values, and as many logged groups as a page can hold.

A log may be damaged or come from anyone, so every value is checked before it is used.
"""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, TypedDict

from jaxrl_llm.data.conversations import BREAK, IMAGE_TAG, IMAGES
from jaxrl_llm.errors import printable
from jaxrl_llm.runs.thumbnails import is_thumbnail, thumbnails_in

LONGEST_TEXT = 20_000  # In characters.
MOST_STEPS = 500  # Of one run.
MOST_GROUPS = 32  # Of one step.

_STEP_AT_START = re.compile(rb'\{"step": (\d{1,15}),')


class ShownImage(TypedDict):
    """An image in a turn, by the name under which the run's thumbnails may have it."""

    image: str


# A turn is its role, and then its texts and images in order. Plain text is one turn with no role.
Turns = list[tuple[str, *tuple[str | ShownImage, ...]]]


class ShownResponse(TypedDict):
    """One response, as the page's script reads it."""

    turns: Turns
    reward: float | None
    advantage: float | None
    scores: list[tuple[str, float | None]]
    notes: list[tuple[str, str]]
    truncated: bool
    kept: bool


class ShownGroup(TypedDict):
    """One prompt with its responses, as the page's script reads it."""

    prompt: Turns
    responses: list[ShownResponse]


class _Index(NamedTuple):
    """Where things are in samples.jsonl. An offset is that of a line's first byte."""

    offsets: dict[int, list[int]]  # Each step's lines.
    thumbnail_offsets: dict[str, int]  # The line that has each image's thumbnail.
    damaged: int  # The number of damaged lines.


def shown(value: object, longest: int = LONGEST_TEXT) -> str:
    """Return a value as text, with control characters spelled out. A long text keeps both ends, as answers come last.

    >>> shown("abcdefgh", 4), shown([1, None])
    ('ab […4 characters left out…] gh', '[1, null]')
    """
    if value is None or isinstance(value, bool | int | float | list | dict):
        text = json.dumps(value, ensure_ascii=False, default=str)
    else:
        text = str(value)
    left_out = len(text) - longest
    if left_out > 0:
        text = f"{text[: longest // 2]} […{left_out:,} characters left out…] {text[-(longest // 2) :]}"
    return printable(text)


def rounded(value: object) -> float | None:
    """Return a number to six digits. Return None for anything else, and for NaN, which JSON cannot hold."""
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        return None
    return float(f"{value:.6g}")


def parse_line(line: bytes) -> dict[str, Any] | None:
    """Return a log's line as a dict with a valid step, or None if the line is damaged."""
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(parsed, dict) and type(parsed.get("step")) is int and 0 <= parsed["step"] < 2**53:
        return parsed
    return None


def step_of(line: bytes) -> int | None:
    """Return a line's step, or None if it has none. A log may be gigabytes, so most lines are not parsed."""
    match = _STEP_AT_START.match(line)
    if match:
        return int(match[1])
    parsed = parse_line(line)
    return parsed["step"] if parsed else None


def read_groups(log: IO[bytes], room: int) -> dict[str, object]:
    """Return the groups of steps that are spread over samples.jsonl, until they and their thumbnails fill `room` bytes.

    The first and the last step are always included.
    """
    offsets, thumbnail_offsets, damaged = _index(log)
    thumbnails: dict[str, object] = {}
    steps = sorted(offsets)
    room_for_one_step = room // 4
    chosen: dict[int, list[ShownGroup]] = {}
    for index in _spread_indices(len(steps)):
        groups = []
        least_room_left = room - room_for_one_step
        for offset in offsets[steps[index]][:MOST_GROUPS]:
            log.seek(offset)
            line = parse_line(log.readline())
            if not line or not isinstance(line.get("responses"), list):
                damaged += 1
                continue
            groups.append(_shown_group(line))
            room -= len(json.dumps(groups[-1]))
            unread = {name: thumbnail_offsets.pop(name) for name in _images_of(groups[-1]) if name in thumbnail_offsets}
            for name, thumbnail in _read_thumbnails(log, unread):
                room -= len(name) + len(str(thumbnail))
                if room < 0:
                    break
                thumbnails[name] = thumbnail
            if room < least_room_left:
                break
        if len(chosen) == MOST_STEPS or (room < 0 and len(chosen) >= 2):
            break
        if groups:
            chosen[steps[index]] = groups
    return {
        "steps": [{"step": step, "groups": chosen[step]} for step in sorted(chosen)],
        "logged": {"steps": len(steps), "groups": sum(map(len, offsets.values()))},
        "damaged": damaged,
        "thumbnails": list(thumbnails.items()),
    }


def _images_of(group: ShownGroup) -> Iterable[str]:
    """Return the name of each different image in a group."""
    turns = [*group["prompt"], *(turn for response in group["responses"] for turn in response["turns"])]
    return dict.fromkeys(piece["image"] for turn in turns for piece in turn if not isinstance(piece, str))


def _read_thumbnails(log: IO[bytes], offsets: dict[str, int]) -> Iterator[tuple[str, object]]:
    """Yield the name and the thumbnail of each of some images, if the thumbnail is valid."""
    for offset in dict.fromkeys(offsets.values()):
        log.seek(offset)
        for name, thumbnail in thumbnails_in(log.readline()).items():
            if offsets.get(name) == offset and is_thumbnail(thumbnail):
                yield name, thumbnail


def _index(log: IO[bytes]) -> _Index:
    offsets: dict[int, list[int]] = {}
    thumbnail_offsets: dict[str, int] = {}
    damaged = 0
    offset = 0
    for line in log:
        if line.endswith(b"\n") and line.strip():  # A line without its end is still being written.
            step = step_of(line)
            if step is None:
                damaged += 1
            else:
                offsets.setdefault(step, []).append(offset)
                thumbnail_offsets |= dict.fromkeys(thumbnails_in(line), offset)
        offset += len(line)
    return _Index(offsets, thumbnail_offsets, damaged)


def _spread_indices(count: int) -> Iterator[int]:
    """Yield every index, in an order whose every beginning covers the whole range.

    >>> list(_spread_indices(9))
    [8, 0, 4, 2, 6, 1, 3, 5, 7]
    """
    if count:
        yield from dict.fromkeys((count - 1, 0))
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            gaps.extend([(low, middle), (middle, high)])


def _shown_group(line: dict[str, Any]) -> ShownGroup:
    def item(values: object, index: int) -> object:
        return values[index] if isinstance(values, list) and index < len(values) else None

    def by_reward(key: str, index: int) -> list[tuple[str, object]]:
        named = line[key].items() if isinstance(line.get(key), dict) else ()
        return [(shown(name, 200), item(values, index)) for name, values in named]

    responses: list[ShownResponse] = [
        {
            "turns": _turns(item(line.get("messages"), index) or text),
            "reward": rounded(item(line.get("rewards"), index)),
            "advantage": rounded(item(line.get("advantages"), index)),
            "scores": [(name, rounded(score)) for name, score in by_reward("scores", index)],
            "notes": [(name, shown(note, 500)) for name, note in by_reward("notes", index) if note],
            "truncated": item(line.get("truncated"), index) is True,
            "kept": item(line.get("kept"), index) is not False,
        }
        for index, text in enumerate(line["responses"])
    ]
    # Responses that come from the data are padded, where the rows' lists differ in length.
    while responses and not line.get("scores") and _is_padding(responses[-1]):
        responses.pop()
    return {"prompt": _turns(line.get("prompt", "")), "responses": responses}


def _is_padding(response: ShownResponse) -> bool:
    return response["turns"] == [("", "")] and response["reward"] is None


def _turns(value: object) -> Turns:
    """Return a list of messages as turns. Any other value becomes one turn with no role."""
    if not (value and isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        return [("", shown(value))]
    return [(shown(message.get("role", ""), 200), *_pieces(message)) for message in value]


def _pieces(message: dict[str, Any]) -> list[str | ShownImage]:
    """Return a message's texts, with each image in the place of its tag. Any other keys follow as JSON."""
    content = message.get("content")
    names = message.get(IMAGES)
    other_keys = {key: item for key, item in message.items() if key not in ("role", "content") and item}
    pieces: list[str | ShownImage] = []
    if isinstance(content, str) and isinstance(names, list) and 0 < len(names) == content.count(IMAGE_TAG):
        del other_keys[IMAGES]
        *before, content = (text.replace(BREAK, "") for text in content.split(IMAGE_TAG))
        for text, name in zip(before, names, strict=True):
            pieces += [shown(text), ShownImage(image=shown(name, 200))]
    return [*pieces, "\n".join(shown(piece) for piece in (content, other_keys) if piece)]
