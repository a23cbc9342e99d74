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
from jaxrl_llm.report.curves import MetricsLog
from jaxrl_llm.report.discovery import FoundRun, find_runs, flat_settings
from jaxrl_llm.report.run_logs import read_groups, shown
from jaxrl_llm.runs.folder import open_file
from jaxrl_llm.storage import disk

SAMPLE_BYTES = 16_000_000  # The room for logged groups, over all runs.
_SCRIPTS = ("common", "scales", "chart", "curves", "scaling", "tables", "groups", "main")
_MARK = b'<meta name="generator" content="jaxrl-llm report">'  # Only a file that starts with this is replaced.


def write_report(runs: list[str], into: str) -> None:
    """Write a report on the runs to the file `into`. It needs no network, and it appears whole or not at all."""
    target = _checked_target(into)
    found = find_runs(runs)
    data = {
        "version": __version__,
        "written": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC",
        "runs": [_read(name, run, SAMPLE_BYTES // len(found)) for name, run in found.items()],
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


def _read(name: str, run: FoundRun, room: int) -> dict[str, object]:
    """Return all that the page shows of one run. Its logged groups may take `room` bytes."""
    with open_file(run.folder / "metrics.jsonl") as log:
        metrics = MetricsLog(log)
    with open_file(run.folder / "samples.jsonl") as log:
        samples = read_groups(log, room)
    return {
        "name": shown(name),
        "settings": list(flat_settings(run.config).items()),
        "step": int(metrics.steps.max(initial=0)),
        "damaged": metrics.damaged,
        "edits": metrics.edits,
        **metrics.curves(),
        "times": metrics.times(),
        "scaling": metrics.scaling(),
        "samples": samples,
    }


def _page(data: Mapping[str, object]) -> str:
    """Return the page's HTML.

    Users' text enters only as JSON with no "<" in it. The content security policy lets only our own style and script
    apply, by their digests.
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
