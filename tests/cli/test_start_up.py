"""What a launch imports, and the programs that it keeps for the next."""

import json
import os
import resource
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import yaml

from jaxrl_llm.storage import compilation_cache
from jaxrl_llm.storage.compilation_cache import kept_programs

UNUSED = {"datasets", "grain", "orbax", "pandas", "sympy", "openai", "gcsfs", "jax.experimental.pallas"}
COMMANDS = """
import contextlib, json, sys
from jaxrl_llm.cli.main import main
for arguments in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
        assert main(arguments) == 1
    print(*sys.modules)
"""
RUN = """
import collections, json, sys, jax, tiny
before = dict(jax.config.values)
import jaxrl_llm as jr
jr.train
assert all(jax.config.values[name] == value for name, value in before.items())
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
run = jr.train(**json.loads(sys.argv[1]), reward=tiny.vowels)
assert all(jax.config.values[name] == value for name, value in before.items())
print(json.dumps([events, run.metrics[-1]["loss"], run.metrics[-1]["grad_norm"]]))
"""


def test_help_and_errors_import_only_what_they_need(job, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"reward": "exact_match"}))
    cases = [
        ("--help", "usage:", {"jax", "numpy", "yaml", "transformers"}),
        ("stepz=1", "Did you mean 'steps'", {"transformers"}),
        ("method.betta=1", "Did you mean 'beta'", {"transformers"}),
        ("data.train=none.jsonl", "does not exist", {"transformers"}),
        ("data.prompt=promt", "has no column 'promt'", {"transformers"}),
        ("data.rename={answer: gold}", "takes 'answer'", {"transformers"}),
    ]
    commands = json.dumps([["train", "job.yaml", argument] for argument, _, _ in cases])
    done = subprocess.run([sys.executable, "-c", COMMANDS, commands], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for (argument, message, absent), modules in zip(cases, done.stdout.splitlines(), strict=True):
        assert message in done.stderr
        assert not (absent | UNUSED) & set(modules.split()), argument


@pytest.mark.presets
def test_a_second_launch_compiles_nothing_and_computes_the_same(job, tmp_path):
    keys = json.dumps({key: value for key, value in job.items() if key != "reward"})
    plain = {name: value for name, value in os.environ.items() if not (name.startswith("JAX_") and "CACHE" in name)}

    def launch(seed):
        environment = plain | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "-c", RUN, keys], env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    (cold, *first), (warm, *second) = launch("1"), launch("2")
    assert cold["cache_misses"] == len(list(tmp_path.glob("jaxrl-llm/programs/*/*"))) > 5
    assert warm["cache_hits"] == warm["compile_requests_use_cache"] == cold["compile_requests_use_cache"]
    assert first == second


def compiled():
    """Whether a program that is new to this process had to be compiled. It must give the right answer."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    with kept_programs():
        assert jax.jit(lambda x: 3 * x + 1)(2) == 7
    jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" not in events


@pytest.mark.quick
@pytest.mark.parametrize("action", ["error", "ignore"])
@pytest.mark.parametrize("length", [0, -9])
def test_a_program_is_kept_privately_and_a_truncated_one_is_replaced(kept, action, length):
    warnings.simplefilter(action)
    assert [compiled(), compiled()] == [True, False]
    (file,) = kept.glob("*/*lambda*")
    assert kept.stat().st_mode & 0o777 == 0o700
    file.write_bytes(file.read_bytes()[:length])
    assert [compiled(), compiled()] == [True, False]


def test_other_warnings_pass_and_the_process_is_left_as_it_was(kept):
    with warnings.catch_warnings(record=True) as seen:
        before = dict(jax.config.values), list(warnings.filters), warnings.showwarning
        with kept_programs():
            warnings.warn("a reward's own", stacklevel=1)
        assert (dict(jax.config.values), list(warnings.filters), warnings.showwarning) == before
    assert [str(each.message) for each in seen] == ["a reward's own"]


def test_threads_share_the_cache_and_may_outlast_the_block_that_opened_it(kept):
    def compile_one(factor):
        assert jax.jit(lambda x: factor * x)(2) == 2 * factor

    later = kept_programs()
    with ThreadPoolExecutor(4) as pool:
        with kept_programs():
            list(pool.map(compile_one, range(3, 7)))
            pool.submit(later.__enter__).result()
        pool.submit(compile_one, 7).result()
        pool.submit(later.__exit__, None, None, None).result()
    compile_one(8)
    assert len(list(kept.glob("*/*lambda*"))) == 5


@pytest.mark.parametrize(
    ("name", "value"), [("jax_enable_compilation_cache", False), ("jax_compilation_cache_dir", "elsewhere")]
)
def test_jaxs_own_settings_win(kept, name, value):
    jax.config.update(name, value)
    before = dict(jax.config.values)
    with kept_programs():
        assert jax.config.values == before
    assert not kept.exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", ["no folder", "others may write", "write cut short", "no room allowed"])
def test_work_goes_on_without_the_cache(kept, fault):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "no folder":
        kept.parent.touch()
    elif fault == "others may write":
        kept.mkdir(parents=True)
        kept.chmod(0o777)
    elif fault == "write cut short":  # as a full disk does it
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    else:
        jax.config.update("jax_compilation_cache_max_size", 0)
    try:
        results = [compiled(), compiled()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == [True, True]
    assert not list(kept.glob("*/*"))


@pytest.fixture
def pod(monkeypatch):
    """This process is the first of two, and the other agrees with it."""
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr("jaxrl_llm.runtime.hosts.gather", lambda value: [value, value])


def test_a_pod_keeps_its_programs_in_the_run_folder_if_nobody_else_can_write_there(kept, pod, tmp_path, caplog):
    def launch():
        with kept_programs(), compilation_cache.kept_with_run(tmp_path / "run"):
            return compiled()

    assert [launch(), launch()] == [True, False]
    assert len(list(tmp_path.glob("run/programs/*/*lambda*"))) == 1
    assert not kept.exists()
    (tmp_path / "run/programs").chmod(0o775)
    assert launch()
    assert "is not yours alone to write" in caplog.text


def test_several_processes_on_cpus_use_no_cache_at_all(kept, pod, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "chosen"))
    with kept_programs(), compilation_cache.kept_with_run(tmp_path / "run"):
        assert [compiled(), compiled()] == [True, True]
    assert jax.config.jax_compilation_cache_dir == str(tmp_path / "chosen")
    assert not list(tmp_path.iterdir())


def test_the_least_recently_used_make_room(tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, read, written in [("cpu/a", 5, 1), ("cpu/b", 2, 2), ("c", 3, 3), ("cpu/d", 0, 4)]:
        (tmp_path / name).write_bytes(bytes(100_000))
        os.utime(tmp_path / name, (read, written))
    compilation_cache.trim(tmp_path, 200_000)
    assert sorted(path.name for path in tmp_path.rglob("?")) == ["a", "d"]


def test_another_processor_or_number_of_cores_does_not_get_the_program(kept, tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_processor", compilation_cache._processor.__wrapped__)
    monkeypatch.setattr(compilation_cache, "_CPU_INFO", Path(tmp_path, "cpuinfo"))

    def compiled_on(model=85, flags="avx2 avx512f", megahertz=2000, cores=2):
        compilation_cache._CPU_INFO.write_text(f"model\t\t: {model}\ncpu MHz\t\t: {megahertz}\nflags\t\t: {flags}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
        return compiled()

    assert [compiled_on(), compiled_on(megahertz=3000)] == [True, False]
    assert all(compiled_on(**other) for other in ({"model": 63}, {"flags": "avx2"}, {"cores": 1}))
