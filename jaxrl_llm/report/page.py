"""Writing the report: one HTML file that holds the template, its style and scripts, and the runs as JSON."""

import base64
import datetime
import hashlib
import json
import os
import string
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from jaxrl_llm import __version__
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.report.comparison import compare
from jaxrl_llm.report.discovery import find_runs
from jaxrl_llm.report.run_logs import read_groups
from jaxrl_llm.report.seed_groups import LoggedRun, SeedGroup, group_by_seed, read_runs
from jaxrl_llm.runs.folder import open_file
from jaxrl_llm.storage import disk

SAMPLE_BYTES = 16_000_000  # The room for logged groups and their thumbnails, over all runs.
_SCRIPTS = ("common", "scales", "chart", "lines", "curves", "scores", "scaling", "tables", "groups", "address", "main")
_MARK = b'<meta name="generator" content="jaxrl-llm report">'  # Only a file that starts with this is replaced.


def write_report(runs: list[str], into: str) -> None:
    """Write a report on the runs to the file `into`. It needs no network, and it appears whole or not at all."""
    target = _checked_target(into)
    logged = read_runs(find_runs(runs))
    groups = group_by_seed(logged)
    differences, notes = compare(groups)
    data = {
        "version": __version__,
        "written": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC",
        "runs": [_shown_run(run, SAMPLE_BYTES // len(logged)) for run in logged],
        "groups": [_shown_group(group, logged) for group in groups],
        "differences": [difference._asdict() for difference in differences],
        "notes": notes,
    }
    page = _page(data)
    draft = target.with_name(f".report.{os.getpid()}")
    with disk.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(page, "utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _checked_target(into: str) -> Path:
    """Return the path to write, or raise `ConfigError` if writing there would fail or replace another kind of file."""
    if "://" in into:
        raise ConfigError(f"--into is {into!r}, but a report is written to a local file. Name one, then upload it.")
    target = Path(into).expanduser().resolve()
    if target.is_dir() or into.endswith("/"):
        raise ConfigError(f"--into {into!r} is a folder. Name a file, such as {Path(into, 'report.html')}.")
    if target.exists():
        with open_file(target) as file:
            if _MARK not in file.read(200):
                raise ConfigError(f"{into!r} exists and is not a report. Remove it, or name another file with --into.")
    return target


def _shown_run(run: LoggedRun, room: int) -> dict[str, object]:
    """Return all that the page shows of one run. Its logged groups may take `room` bytes."""
    metrics = run.metrics
    with open_file(run.folder / "samples.jsonl") as log:
        samples = read_groups(log, room)
    return {
        "name": run.name,
        "settings": list(run.settings.items()),
        "seed": run.seed,
        "step": run.step,
        "finished": run.is_finished,
        "fork": run.fork and run.fork._asdict(),
        "damaged": metrics.damaged,
        "edits": metrics.edits,
        **metrics.curves(),
        "scores": metrics.scores(),
        "times": metrics.times(),
        "scaling": metrics.scaling(),
        "samples": samples,
    }


def _shown_group(group: SeedGroup, runs: list[LoggedRun]) -> dict[str, object]:
    """Return a group of seeds, with each run as its index in `runs`."""
    return {
        "name": group.name,
        "runs": [runs.index(run) for run in group.runs],
        "repeats": [runs.index(run) for run in group.repeats],
    }


def _page(data: Mapping[str, object]) -> str:
    """Return the page's HTML.

    Users' text enters only as JSON with no "<" in it. The content security policy lets only our own style and script
    apply, by their digests, and lets an image come only from the page itself.
    """

    def asset(name: str) -> str:
        return resources.files("jaxrl_llm.report").joinpath("assets", name).read_text("utf-8")

    def digest(text: str) -> str:
        return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

    style = asset("page.css")
    script = "\n".join(asset(f"{name}.js") for name in _SCRIPTS)
    return string.Template(asset("page.html")).substitute(
        style=style,
        style_digest=digest(style),
        script=script,
        script_digest=digest(script),
        data=json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )
