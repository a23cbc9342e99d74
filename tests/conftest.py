import dataclasses
import gc
import os
import tempfile
from pathlib import Path

# Subprocesses inherit these. Tests compile many equal programs, so they share a cache for the length of a run.
_CACHE = tempfile.TemporaryDirectory(prefix="jaxrl-llm-tests-", ignore_cleanup_errors=True)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_CACHE.name}/jax")
os.environ.setdefault(
    "HF_HOME", f"{os.getenv('XDG_CACHE_HOME', '~/.cache')}/huggingface"
)  # downloads stay where they are
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Nearly all of the tests' time would go into optimising tiny programs.
_QUICK_COMPILER = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE"
)
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILER)
os.environ |= {
    "JAX_NUM_CPU_DEVICES": "8",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "HF_DATASETS_CACHE": f"{_CACHE.name}/datasets",
    "XDG_CACHE_HOME": _CACHE.name,
    "TPU_SKIP_MDS_QUERY": "1",
    # When torch's threads make MKL's first call of cos or exp together, one may get a kernel that is good to 1e-4 only.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}

import jax  # noqa: E402
import observing  # noqa: E402
import pairs  # noqa: E402
import pytest  # noqa: E402
import tiny  # noqa: E402
from jax.experimental.compilation_cache import compilation_cache  # noqa: E402

import jaxrl_llm as jr  # noqa: E402
from jaxrl_llm.models import tuning  # noqa: E402
from jaxrl_llm.sampler.engine import Engine  # noqa: E402
from jaxrl_llm.training import gradient  # noqa: E402

collect_ignore = ["without_torch"]  # which the search for doctests would import

_COMPILED = []  # since the mappings were last counted
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _COMPILED.extend([event] * event.endswith("backend_compile_duration"))
)

# The tiny vocabulary would never need the chunked head. With this, rows of over 128 tokens take it.
tuning._CPU = dataclasses.replace(tuning._CPU, kept_logits=128 * len(tiny.VOCAB))


@pytest.fixture(scope="session", autouse=True)
def _path_of_subprocesses():
    """Not set on import, or pytest's own workers would lose torch too."""
    here = Path(__file__).parent
    paths = [here / "without_torch", here, *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Each kernel of a compiled program takes memory mappings, and Linux gives a process 65,530 of them."""
    maps = Path("/proc/self/maps")
    if len(_COMPILED) >= 20 and maps.exists():
        _COMPILED.clear()
        if maps.read_bytes().count(b"\n") > 35_000:
            jax.clear_caches()
            gc.collect()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def model(folder):
    return jr.load(folder, mesh={"fsdp": 1})


@pytest.fixture
def job(folder):
    """Keywords for a short run. Tests that keep its shapes share its compilations."""
    return {
        "model": str(folder),
        "data": {"train": tiny.ROWS},
        "reward": tiny.vowels,
        "method": {"name": "grpo", "beta": 0.0},
        "rollout": {"group_size": 4, "max_new_tokens": 8},
        "optimizer": {"name": "adamw", "learning_rate": 1e-2},
        "mesh": {"fsdp": 1},
        "steps": 2,
        "log": {"quiet": True},
    }


@pytest.fixture
def offline(job):
    """The same, for one step of plain SGD on pairs."""
    given = {"reward": None, "rollout": {"max_new_tokens": 8}, "data": {"train": pairs.PAIRS, "shuffle": False}}
    return job | observing.SGD | given | {"method": "dpo", "batch_size": 4}


@pytest.fixture
def one_pass(monkeypatch):
    """The update that models of real size get. Tiny ones take two passes, whose programs all methods share."""
    monkeypatch.setattr(gradient, "SMALL_MODEL", 0)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each feed of the sampler."""
    counts, feed = [], Engine.feed
    monkeypatch.setattr(
        Engine, "feed", lambda self, *given: counts.append(given[1].starts[:, -1].sum()) or feed(self, *given)
    )
    return counts


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any weights are read."""
    monkeypatch.setattr("jaxrl_llm.models.weights.list_tensors", lambda *_: pytest.fail("weights were loaded"))


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The user's folder of compiled programs, in a process that has told JAX nothing about a cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = "jax_compilation_cache_dir", "jax_enable_compilation_cache", "jax_compilation_cache_max_size"
    before = {name: getattr(jax.config, name) for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield tmp_path / "jaxrl-llm" / "programs"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("JAXRL_LLM_DATA"):
        pytest.skip("JAXRL_LLM_DATA does not name the folder of real datasets")
    return Path(os.environ["JAXRL_LLM_DATA"])
