"""Running the checks one after another, and keeping the report up to date."""

import datetime
import gc
import time
from pathlib import Path
from typing import Any

import jax

from jaxrl_llm import hosts, runtime
from jaxrl_llm.doctor import machine, sizes, wording
from jaxrl_llm.doctor.checks import Check, all_checks
from jaxrl_llm.doctor.privacy import described, scrubbed
from jaxrl_llm.doctor.report import FORMAT, check_destination, write_report
from jaxrl_llm.errors import ConfigError, Error, printable, summary
from jaxrl_llm.storage.programs import kept_programs

_START = "starting the devices"


def run_doctor(into: str, distributed: hosts.Distributed | None = None) -> bool:
    """Run every check, write the report to `into`, and return whether all passed."""
    path = Path(into).expanduser()
    runtime.configure()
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
        checks = all_checks(sizes.CPU if devices["platform"] == "cpu" else sizes.ACCELERATOR)
    except Exception as error:
        results[_START] = {"passed": False, "raised": described(error)}
        record(passed=False, running=None)
        raise Error(f"No check could run ({summary(error)}). The report is in {into}.") from error
    say(wording.devices_line(devices))
    with kept_programs():
        for name, check in checks.items():
            record(devices=devices, running=name)
            say(name.ljust(max(map(len, checks)) + 2), end="")
            results[name] = _attempt(check)
            record()  # Hearing from the other processes may hang too.
            results[name] = _of_all_processes(results[name])
            say(wording.result_lines(results[name]))
    record(passed=all(result["passed"] for result in results.values()), running=None)
    say(wording.verdict(results, into))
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
