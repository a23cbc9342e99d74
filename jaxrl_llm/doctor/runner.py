"""The list of checks, in the order that they run: each kernel alone, then whole programs, then the timings.

The report's file.

The summary on the terminal.

Running the checks one after another, and keeping the report up to date.
"""

import datetime
import functools
import gc
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl_llm.doctor import machine, model_checks
from jaxrl_llm.doctor.kernel_checks import (
    Comparison,
    attention_comparison,
    experts_comparison,
    paged_comparison,
    with_experts,
)
from jaxrl_llm.doctor.machine import described, scrubbed
from jaxrl_llm.doctor.model_checks import (
    Sizes,
    check_logprobs,
    check_repetition,
    network_of,
    time_decoding,
    time_update,
)
from jaxrl_llm.errors import ConfigError, Error, printable, summary
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.runtime import hosts, process_settings
from jaxrl_llm.storage.compilation_cache import kept_programs

# A check returns whether it passed. It adds its findings to the dict as it goes, so that they outlive an exception.
Check = Callable[[dict[str, Any]], bool]
_DECODED_TOKENS = 16  # That meet the experts at once, at the end of a batch.


def comparisons(sizes: Sizes, mesh: Mesh) -> dict[str, Callable[[], Comparison]]:
    """Return the function that builds each kernel's comparison, for a mesh of one device."""
    length = sizes.kernel_tokens
    dense = sizes.checked_model
    sparse = with_experts(dense)

    def case(build: Callable[..., Comparison], config: Any, tokens: int, **options: Any) -> Callable[[], Comparison]:
        return lambda: build(network_of(config, mesh), tokens, **options)

    cases = {
        "attention": case(attention_comparison, dense, length, limited=False),
        "attention, window and cap": case(attention_comparison, dense, length, limited=True),
        "experts": case(experts_comparison, sparse, length),
        "experts, few tokens": case(experts_comparison, sparse, _DECODED_TOKENS),
    }
    for name, decode in (("paged feed", False), ("paged decode", True)):
        paged = functools.partial(case, paged_comparison, dense, length, decode=decode)
        cases[name] = paged()
        cases[f"{name}, window and cap"] = paged(limited=True)
        cases[f"{name}, 8-bit cache"] = paged(cache_dtype="float8")
    return cases


def all_checks(sizes: Sizes) -> dict[str, Check]:
    """Return the checks by name. Kernels run on each process's first device, and the rest on the default mesh."""
    one = MeshShape().build(jax.local_devices()[:1])
    mesh = MeshShape().build()

    def compare(build: Callable[[], Comparison], found: dict[str, Any]) -> bool:
        return build().run(one, found)

    kernels: dict[str, Check] = {
        name: functools.partial(compare, each) for name, each in comparisons(sizes, one).items()
    }
    return kernels | {
        "sampler against learner": functools.partial(check_logprobs, sizes, mesh),
        "repeated training": functools.partial(check_repetition, sizes, mesh),
        "update speed": functools.partial(time_update, sizes, mesh),
        "decoding speed": functools.partial(time_decoding, sizes, mesh),
    }


FORMAT = "jaxrl-llm doctor 1"
_LARGEST = 2**24  # Bytes. A larger file is no report, and is not read.


def check_destination(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier report."""
    if not path.parent.is_dir():
        raise ConfigError(f"The folder of {str(path)!r} does not exist. Create it, or pass --into a local file.")
    if not os.access(path.parent, os.W_OK):
        raise ConfigError(f"The folder of {str(path)!r} is not writable. Pass --into a file in another folder.")
    if os.path.lexists(path) and not _is_report(path):
        raise ConfigError(f"{path} exists and is not a doctor's report. Pass --into another file.")


def write_report(path: Path, report: dict[str, Any]) -> None:
    """Replace the file in one step, so that a crash leaves a whole report. NaN and infinities become strings."""
    strict = json.loads(json.dumps(report), parse_constant=str)
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("w") as file:
            file.write(json.dumps(strict, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # A kernel that hangs a chip may take the host down too.
        draft.replace(path)


def _is_report(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST:
        return False
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and content.get("format") == FORMAT


_UNKNOWN_PEAK = "the peak is not known"


def devices_line(devices: dict[str, Any]) -> str:
    """Say what the checks run on."""
    line = f"{devices['count']} x {devices['kind']}, computing in {devices['dtype']}."
    return f"{line} JAX sees no accelerator, so the sizes are small." if devices["platform"] == "cpu" else line


def result_lines(result: dict[str, Any]) -> str:
    """Say how a check ended, and on further lines what went wrong."""
    facts = [result["kernel"]] if "kernel" in result else []
    if "errors" in result:
        errors, tolerance = result["errors"], result["tolerance"]
        limits = tolerance if isinstance(tolerance, dict) else dict.fromkeys(errors, tolerance)
        beyond = [name for name in errors if not errors[name] <= limits[name]]
        shown = beyond or [max(errors, key=lambda name: errors[name] / limits[name])]
        facts += [f"{name} error {errors[name]:.1e} (limit {limits[name]:g})" for name in shown]
    if "identical" in result:
        differing = [part for part, same in result["identical"].items() if not same]
        facts.append(f"{', '.join(differing)} differ" if differing else "bit-identical")
    if "tokens_per_second" in result:
        facts.append(_speed(result))
    notes = [result.get("problem"), result.get("slow_because") and f"This is the slow kernel. {result['slow_because']}"]
    if raised := result.get("raised"):
        notes.append(f"{raised[0]['type']}: {raised[0]['message'].strip().partition('\n')[0][:300]}")
    timing = f"[{result['seconds']:.0f} s; compiling {result['compile_seconds']:.0f} s]"
    first = " ".join(filter(None, ["ok    " if result["passed"] else "FAILED", "; ".join(facts), timing]))
    return "\n    ".join([first, *filter(None, notes)])


def verdict(checks: dict[str, dict[str, Any]], into: str) -> str:
    """Say which checks failed, and where the report is."""
    failed = [name for name, result in checks.items() if not result["passed"]]
    outcome = f"{len(failed)} of {len(checks)} checks failed: {'; '.join(failed)}." if failed else "All checks passed."
    return f"{outcome}\nThe report is in {into}."


def _speed(result: dict[str, Any]) -> str:
    rate = f"{result['tokens_per_second']:,.0f} tokens/s"
    if "mfu" in result:
        share = f"MFU {result['mfu']:.1%}" if result["mfu"] is not None else _UNKNOWN_PEAK
        return f"{result['model']} at length {result['length']:,}: {rate}, {result['tflops']:.3g} TFLOP/s, {share}"
    share = f"{result['mbu']:.1%} of the peak" if result["mbu"] is not None else _UNKNOWN_PEAK
    return f"{result['model']}: {rate}, {result['gbps']:,.1f} GB/s, {share}"


_START = "starting the devices"


def run_doctor(into: str, distributed: hosts.Distributed | None = None) -> bool:
    """Run every check, write the report to `into`, and return whether all passed."""
    path = Path(into).expanduser()
    process_settings.configure()
    if distributed:
        distributed.join()
        hosts.lead(lambda: check_destination(path))
    else:
        check_destination(path)
    writes = not distributed or hosts.is_first()
    results: dict[str, dict[str, Any]] = {}
    report: dict[str, Any] = {
        "format": FORMAT,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "passed": None,
        "running": _START,
        "versions": machine.versions(),
        "settings": machine.settings(),
        "devices": None,
        "checks": results,
    }

    def record(**changes: Any) -> None:
        report.update(changes)
        if writes:
            write_report(path, report)

    def say(text: str, end: str = "\n") -> None:
        if writes:
            print(printable(text), end=end, flush=True)

    record()  # Starting the backend may itself hang.
    try:
        devices = machine.devices()
        if not distributed and devices["processes"] > 1:
            raise ConfigError(f"These devices span {devices['processes']} hosts. Pass --distributed on each of them")
        checks = all_checks(model_checks.CPU if devices["platform"] == "cpu" else model_checks.ACCELERATOR)
    except Exception as error:
        results[_START] = {"passed": False, "raised": described(error)}
        record(passed=False, running=None)
        raise Error(f"No check could run ({summary(error)}). The report is in {into}.") from error
    say(devices_line(devices))
    with kept_programs():
        for name, check in checks.items():
            record(devices=devices, running=name)
            say(name.ljust(max(map(len, checks)) + 2), end="")
            results[name] = _attempt(check)
            record()  # Hearing from the other processes may hang too.
            results[name] = _of_all_processes(results[name])
            say(result_lines(results[name]))
    record(passed=all(result["passed"] for result in results.values()), running=None)
    say(verdict(results, into))
    return report["passed"]


def _attempt(check: Check) -> dict[str, Any]:
    """Run a check, whatever it raises. Its compilations' seconds are summed, even if they ran side by side."""
    found: dict[str, Any] = {"passed": False}
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.append(duration_secs)

    gc.collect()  # The previous check's arrays must leave the devices.
    start = time.perf_counter()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        found["passed"] = check(found)
    except Exception as error:
        found["raised"] = described(error)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    if found.get("slow_because"):  # It may quote an import's error.
        found["slow_because"] = scrubbed(found["slow_because"])
    return found | {"seconds": time.perf_counter() - start, "compile_seconds": sum(compiling)}


def _of_all_processes(own: dict[str, Any]) -> dict[str, Any]:
    """Return the result of the first process that failed, or else that of process 0."""
    results = hosts.gather(own)
    failed = [process for process, result in enumerate(results) if not result["passed"]]
    return results[failed[0]] | {"failed_processes": failed} if failed and len(results) > 1 else results[0]
