"""Process settings, on machines whose hardware is faked by files."""

import json
import os
import subprocess
import sys

import pytest

import jaxrl_llm as jr
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.runtime import process_settings

pytestmark = pytest.mark.slow

FRACTION, OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
PINNED = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
VARIABLES = (FRACTION, OLD_FRACTION, "XLA_FLAGS", "LIBTPU_INIT_ARGS")
ORDERED, UNSHARDED = "--xla_gpu_exclude_nondeterministic_ops=true", "--xla_gpu_shard_autotuning=false"
ENTRY = """
import json, os, pathlib, sys
import jax.extend.backend
import jaxrl_llm as jr, jaxrl_llm.api
from jaxrl_llm.runtime import process_settings
from jaxrl_llm.cli.main import main

def starting():
    print(json.dumps([os.getenv("XLA_CLIENT_MEM_FRACTION"), os.getenv("XLA_FLAGS")]), flush=True)
    os._exit(0)

assert process_settings.configure.cache_info().currsize == 0
process_settings._NVIDIA_DEVICES = [pathlib.Path(sys.executable)]
jax.extend.backend.register_backend_factory("watched", starting)
jax.config.update("jax_platforms", "watched")
exec(sys.argv[1])
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return what `configure` reports on a machine, and the variables that it leaves."""

    def configure(gpu=False, pci=(), **variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        monkeypatch.setattr(process_settings, "_NVIDIA_DEVICES", [tmp_path if gpu else tmp_path / "none"])
        monkeypatch.setattr(process_settings, "_PCI_DEVICES", tmp_path)
        for number, (vendor, device) in enumerate(pci):
            (slot := tmp_path / f"0000:00:0{number}.0").mkdir()
            (slot / "vendor").write_text(f"{vendor}\n")
            (slot / "device").write_text(f"{device}\n")
        return process_settings.configure.__wrapped__(), dict(os.environ)

    return configure


def test_a_machine_without_an_accelerator_is_left_alone(machine):
    assert machine(pci=[("0x1ae0", "0x0042"), ("0x8086", "0x0063")]) == ({}, {})


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {FRACTION: "0.9", "XLA_FLAGS": f"{ORDERED} {UNSHARDED}"}),
        ({FRACTION: "0.5", "XLA_FLAGS": "--xla_gpu_deterministic_ops"}, {"XLA_FLAGS": UNSHARDED}),
        ({OLD_FRACTION: ".5", "XLA_FLAGS": "--xla_gpu_exclude_nondeterministic_ops=false"}, {}),
        ({"XLA_FLAGS": "--xla_gpu_shard_autotuning=true"}, {FRACTION: "0.9", "XLA_FLAGS": ORDERED}),
        ({"XLA_FLAGS": "flags.txt"}, {FRACTION: "0.9"}),
    ],
)
def test_a_gpu_gets_the_defaults_that_the_user_has_not_chosen(machine, given, added):
    given = given | {PINNED: "10"}
    reported, left = machine(gpu=True, **given)
    assert reported == added
    assert left == {name: " ".join(each[name] for each in (given, added) if name in each) for name in given | added}


def test_a_gpu_may_pin_all_of_the_hosts_memory(machine, monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**28, "SC_PAGE_SIZE": 4096}.get)
    assert machine(gpu=True)[1][PINNED] == "1024"


@pytest.mark.parametrize(
    ("device", "count", "own"),
    [
        ("0x005e", 1, "--xla_enable_async_all_gather=true"),
        ("0x0063", 7, "--xla_tpu_enable_data_parallel_all_reduce_opt=true"),
        ("0x0062", 9, "--xla_tpu_megacore_fusion_allow_ags=false"),
        ("0x006f", 8, "--xla_tpu_scoped_vmem_limit_kib=98304"),
    ],
)
def test_each_tpu_generation_gets_its_flags(machine, device, count, own):
    reported, left = machine(pci=[("0x1ae0", "0x0042"), ("0x1ae0", device)])
    flags = left["LIBTPU_INIT_ARGS"].split()
    assert (reported, len(flags), own in flags) == (left, count, True)


def test_a_users_tpu_flag_wins_and_hides_no_other(machine):
    given = "--xla_tpu_enable_async_collective_fusion_multiple_steps=false --noxla_tpu_overlap_compute_collective_tc"
    reported, left = machine(pci=[("0x1ae0", "0x0063")], LIBTPU_INIT_ARGS=given)
    added = reported["LIBTPU_INIT_ARGS"]
    assert left["LIBTPU_INIT_ARGS"] == f"{given} {added}"
    assert "--xla_tpu_enable_async_collective_fusion=true" in added.split()
    assert "multiple_steps" not in added
    assert "overlap_compute" not in added


@pytest.mark.parametrize(("given", "share"), [({}, 0.9), ({FRACTION: "0.5"}, 0.5), ({OLD_FRACTION: "0.25"}, 0.25)])
def test_a_plan_counts_on_the_share_that_a_run_gets(machine, given, share):
    machine(**given)
    assert Hardware.named("h100").gpu_capacity == int(share * 80 * 2**30)


@pytest.mark.parametrize(
    ("given", "message"),
    [({FRACTION: "0.5", OLD_FRACTION: "0.5"}, "are both set"), ({FRACTION: "90%"}, "is '90%'. Set it to a share")],
)
def test_a_fraction_that_jax_would_refuse_is_explained(machine, given, message):
    with pytest.raises(jr.ConfigError, match=message):
        machine(gpu=True, **given)


@pytest.mark.parametrize(
    "call", ["jr.train(model='.')", "jr.load('.')", "jr.merge(['.', '.'])", "main(['eval', 'quickstart'])"]
)
def test_an_entry_point_applies_them_before_the_backend_starts(call, tmp_path):
    plain = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    done = subprocess.run([sys.executable, "-c", ENTRY, call], env=plain, cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == ["0.9", f"{ORDERED} {UNSHARDED}"], done.stderr


def test_xla_knows_the_gpu_flags():
    """It aborts on a flag that it does not know, on a CPU too."""
    code = "import jax; print(jax.jit(lambda x: x + 1)(1))"
    environment = os.environ | {"XLA_FLAGS": process_settings._gpu_flags("")}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "2\n"
