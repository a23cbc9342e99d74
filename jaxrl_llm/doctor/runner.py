"""The doctor's main loop, which runs the checks one after another and keeps the report file up to date.

Each kernel is checked alone first, then whole programs, and the timings come last.
"""

import datetime
import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxrl_llm.doctor import machine, model_checks
from jaxrl_llm.doctor.kernel_checks import (
    Comparison,
    ModelConfig,
    attention_comparison,
    experts_comparison,
    paged_comparison,
    with_experts,
)
from jaxrl_llm.doctor.machine import described, scrubbed
from jaxrl_llm.doctor.model_checks import (
    CheckSizes,
    check_logprobs,
    check_repetition,
    default_network,
    time_decoding,
    time_update,
)
from jaxrl_llm.doctor.report import (
    FORMAT,
    CheckResult,
    Report,
    check_destination,
    devices_line,
    result_lines,
    verdict,
    write_report,
)
from jaxrl_llm.errors import ConfigError, Error, printable, summary
from jaxrl_llm.models.sharding import MeshShape
from jaxrl_llm.runtime import hosts, process_settings
from jaxrl_llm.storage.compilation_cache import kept_programs

# A check returns whether it passed. It adds its findings to the result as it goes, so that they survive an exception.
Check = Callable[[CheckResult], bool]

_DECODED_TOKENS = 16  # The check with few tokens stands for the end of a batch, when few sequences still decode.
_START = "starting the devices"  # This stands in for a check's name until the devices have started.


def comparisons(sizes: CheckSizes, mesh: Mesh) -> dict[str, Callable[[], Comparison]]:
    """Return the function that builds each kernel's comparison, for a mesh of one device."""
    length = sizes.kernel_tokens
    dense = sizes.checked_model
    sparse = with_experts(dense)

    def case(
        build: Callable[..., Comparison], config: ModelConfig, tokens: int, **options: object
    ) -> Callable[[], Comparison]:
        return lambda: build(default_network(config, mesh), tokens, **options)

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


def all_checks(sizes: CheckSizes) -> dict[str, Check]:
    """Return the checks by name. Kernels run on each process's first device, and the rest on the default mesh."""
    one_device = MeshShape().build(jax.local_devices()[:1])
    mesh = MeshShape().build()

    def compare(build: Callable[[], Comparison], result: CheckResult) -> bool:
        return build().run(one_device, result)

    kernels: dict[str, Check] = {
        name: functools.partial(compare, build) for name, build in comparisons(sizes, one_device).items()
    }
    return kernels | {
        "sampler against learner": functools.partial(check_logprobs, sizes, mesh),
        "repeated training": functools.partial(check_repetition, sizes, mesh),
        "update speed": functools.partial(time_update, sizes, mesh),
        "decoding speed": functools.partial(time_decoding, sizes, mesh),
    }


def run_doctor(into: str, distributed: hosts.Distributed | None = None) -> bool:
    """Run every check, write the report to `into`, and return whether all passed."""
    path = Path(into).expanduser()
    process_settings.configure()
    if distributed:
        distributed.join()
        hosts.lead(lambda: check_destination(path))
    else:
        check_destination(path)
    is_writer = not distributed or hosts.is_first()
    results: dict[str, CheckResult] = {}
    report: Report = {
        "format": FORMAT,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "passed": None,
        "running": _START,
        "versions": machine.versions(),
        "settings": machine.settings(),
        "devices": None,
        "checks": results,
    }

    def save() -> None:
        if is_writer:
            write_report(path, report)

    def say(text: str, end: str = "\n") -> None:
        if is_writer:
            print(printable(text), end=end, flush=True)

    save()  # The report is saved first, because starting the backend may hang.
    try:
        devices = machine.devices()
        if not distributed and devices["processes"] > 1:
            raise ConfigError(f"These devices span {devices['processes']} hosts. Pass --distributed on each of them")
        checks = all_checks(model_checks.CPU if devices["platform"] == "cpu" else model_checks.ACCELERATOR)
    except Exception as error:
        results[_START] = {"passed": False, "raised": described(error)}
        report["passed"] = False
        report["running"] = None
        save()
        raise Error(f"No check could run ({summary(error)}). The report is in {into}.") from error
    say(devices_line(devices))
    report["devices"] = devices
    with kept_programs():
        for name, check in checks.items():
            report["running"] = name
            save()
            say(name.ljust(max(map(len, checks)) + 2), end="")
            results[name] = _run_check(check)
            save()  # Waiting for the other processes may hang too.
            results[name] = _combine_processes(results[name])
            say(result_lines(results[name]))
    passed = all(result["passed"] for result in results.values())
    report["passed"] = passed
    report["running"] = None
    save()
    say(verdict(results, into))
    return passed


def _run_check(check: Check) -> CheckResult:
    """Run a check and record any exception. Compile times are summed, even if compilations overlapped."""
    result: CheckResult = {"passed": False}
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.append(duration_secs)

    gc.collect()  # The previous check's arrays must leave the devices.
    start = time.perf_counter()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        result["passed"] = check(result)
    except Exception as error:
        result["raised"] = described(error)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    reason = result.get("slow_because")
    if reason:  # The reason may quote an import error, with its paths.
        result["slow_because"] = scrubbed(reason)
    return result | {"seconds": time.perf_counter() - start, "compile_seconds": sum(compiling)}


def _combine_processes(local_result: CheckResult) -> CheckResult:
    """Return the result of the first process that failed, or else that of process 0."""
    results = hosts.gather(local_result)
    failed = [process for process, result in enumerate(results) if not result["passed"]]
    if failed and len(results) > 1:
        return results[failed[0]] | {"failed_processes": failed}
    return results[0]
