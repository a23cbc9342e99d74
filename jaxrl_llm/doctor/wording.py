"""The summary on the terminal."""

from typing import Any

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
