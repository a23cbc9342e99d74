"""The doctor's report: the keys of its JSON file, how that file is written, and the summary on the terminal."""

import json
import os
import tempfile
from pathlib import Path
from typing import TypedDict

from jaxrl_llm.errors import ConfigError

FORMAT = "jaxrl-llm doctor 1"
_MAX_REPORT_BYTES = 2**24  # A larger file cannot be a report, so it is not read.
_UNKNOWN_PEAK = "the peak is not known"


class RaisedError(TypedDict):
    """One exception of a chain, scrubbed of anything private."""

    type: str
    message: str
    traceback: list[str]


class Devices(TypedDict):
    """The devices that the checks run on. A figure that is not known is None."""

    platform: str
    kind: str
    count: int
    processes: int
    slices: int
    runtime: str
    compute_capability: str | None
    memory_bytes: int | None
    peak_tflops: float | None
    peak_gbps: float | None
    dtype: str
    mesh: dict[str, int]
    host_cores: int | None


class CheckResult(TypedDict, total=False):
    """What one check found. A check sets only the keys that apply to it."""

    # The runner sets these.
    passed: bool
    seconds: float
    compile_seconds: float
    raised: list[RaisedError]
    failed_processes: list[int]

    # Any check may set these.
    problem: str
    kernel: str
    slow_because: str | None  # This says why an accelerator fell back to a slow kernel.
    tokens: int

    # A comparison sets these.
    errors: dict[str, float]
    tolerance: float | dict[str, float]

    # The check of repeated training sets these.
    steps: int
    identical: dict[str, bool]

    # Both timings set these.
    model: str
    tokens_per_second: float | None

    # The timing of the update sets these.
    length: int
    too_long: list[int]
    first_step_seconds: float
    timed_steps: int
    tflops: float | None
    mfu: float | None

    # The timing of decoding sets these.
    responses: int
    limit: int
    cache_tokens: int
    timed_seconds: float
    gbps: float
    mbu: float | None


class Report(TypedDict):
    """The content of the report file."""

    format: str
    date: str
    passed: bool | None  # This is None until the doctor has finished.
    running: str | None  # After a hang or a crash, this names the check that was running.
    versions: dict[str, str]
    settings: dict[str, object]
    devices: Devices | None
    checks: dict[str, CheckResult]


def check_destination(path: Path) -> None:
    """Raise a ConfigError if `path` cannot be written, or if it holds anything but an earlier report."""
    if not path.parent.is_dir():
        raise ConfigError(f"The folder of {str(path)!r} does not exist. Create it, or give --into another local path.")
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"The folder of {str(path)!r} is not writable. Give --into a path in another folder.")
    if os.path.lexists(path) and not _is_report(path):
        raise ConfigError(
            f"{path} exists and is not a doctor's report, so it will not be replaced. Give --into another path."
        )


def write_report(path: Path, report: Report) -> None:
    """Replace the file atomically, so that a crash leaves a whole report. NaN and infinities become strings."""
    strict = json.loads(json.dumps(report), parse_constant=str)
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("w") as file:
            file.write(json.dumps(strict, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # A kernel that hangs a chip may take the host down too.
        draft.replace(path)


def devices_line(devices: Devices) -> str:
    """Return the line that says which devices the checks run on."""
    line = f"{devices['count']} x {devices['kind']}, computing in {devices['dtype']}."
    return f"{line} JAX sees no accelerator, so the sizes are small." if devices["platform"] == "cpu" else line


def result_lines(result: CheckResult) -> str:
    """Return a line that says how a check ended, followed by an indented line for each thing that went wrong."""
    status = "ok    " if result["passed"] else "FAILED"
    facts = "; ".join(_facts(result))
    timing = f"[{result['seconds']:.0f} s; compiling {result['compile_seconds']:.0f} s]"
    lines = [" ".join(part for part in (status, facts, timing) if part)]
    if result.get("problem"):
        lines.append(result["problem"])
    if result.get("slow_because"):
        lines.append(f"This is the slow kernel. {result['slow_because']}")
    if result.get("raised"):
        error = result["raised"][0]
        first_line = error["message"].strip().partition("\n")[0]
        lines.append(f"{error['type']}: {first_line[:300]}")
    return "\n    ".join(lines)


def verdict(checks: dict[str, CheckResult], into: str) -> str:
    """Return the closing lines, which say which checks failed and where the report is."""
    failed = [name for name, result in checks.items() if not result["passed"]]
    outcome = f"{len(failed)} of {len(checks)} checks failed: {'; '.join(failed)}." if failed else "All checks passed."
    return f"{outcome}\nThe report is in {into}."


def _is_report(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_REPORT_BYTES:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and content.get("format") == FORMAT


def _facts(result: CheckResult) -> list[str]:
    """Return the phrases that sum up a check's measurements."""
    facts = [result["kernel"]] if "kernel" in result else []
    if "errors" in result:
        facts += _error_facts(result["errors"], result["tolerance"])
    if "identical" in result:
        differing = [part for part, same in result["identical"].items() if not same]
        facts.append(f"{', '.join(differing)} differ" if differing else "bit-identical")
    if "tokens_per_second" in result:
        facts.append(_speed(result))
    return facts


def _error_facts(errors: dict[str, float], tolerance: float | dict[str, float]) -> list[str]:
    """Describe each error that is NaN or exceeds its limit. If there is none, describe the closest to its limit."""
    limits = tolerance if isinstance(tolerance, dict) else dict.fromkeys(errors, tolerance)
    failed = [name for name in errors if not errors[name] <= limits[name]]
    shown = failed or [max(errors, key=lambda name: errors[name] / limits[name])]
    return [f"{name} error {errors[name]:.1e} (limit {limits[name]:g})" for name in shown]


def _speed(result: CheckResult) -> str:
    """Describe the timing of the update or of decoding."""
    rate = f"{result['tokens_per_second']:,.0f} tokens/s"
    if "mfu" in result:
        share = f"MFU {result['mfu']:.1%}" if result["mfu"] is not None else _UNKNOWN_PEAK
        return f"{result['model']} at length {result['length']:,}: {rate}, {result['tflops']:.3g} TFLOP/s, {share}"
    share = f"{result['mbu']:.1%} of the peak" if result["mbu"] is not None else _UNKNOWN_PEAK
    return f"{result['model']}: {rate}, {result['gbps']:,.1f} GB/s, {share}"
