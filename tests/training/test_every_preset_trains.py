"""Every preset through `jr.train`, with its slow schedules shortened so that three steps reach all its state."""

import dataclasses
import functools
import importlib
import pkgutil
import shutil

import numpy as np
import pytest
import surroundings
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.config.method_config import describe_method
from jaxrl_llm.parts import traits_of

pytestmark = pytest.mark.presets
QUICKER = {"warmup": 1, "target": 9.0, "rate": 0.1, "start": 4, "every": 1, "samples": 4, "target_rate": 0.3}
STRONGER = {
    "dno": {"margin": 0.1, "teacher_margin": 0.2},
    "f_dpo": {"alpha": 0.1},
    "sppo": {"scale": 4.0},
    "sppo_hard": {"beta": 0.1},
}
TEXT = [{"text": "the cat sat on a mat. " * 40}]


def even(completion_ids, answer):
    """The first prompt's groups always tie."""
    return [float(sum(ids) % 2 == 0 and a != "0") for ids, a in zip(completion_ids, answer, strict=True)]


def vowels(responses, answer):
    return [score * (a != "0") for score, a in zip(tiny.vowels(responses), answer, strict=True)]


def family(name):
    """tests/surroundings has a file for each family of presets that needs more than the usual job.

    It lists them in PRESETS, and may define:
    SETTINGS: by preset. `shared(name, job)`: keys that the preset and its parent both get. `own(name, job)`: its alone.
    """
    for found in pkgutil.iter_modules(surroundings.__path__, "surroundings."):
        module = importlib.import_module(found.name)
        if name in module.PRESETS:
            return vars(module)
    return {}


def changes(kind, name, job):
    return family(name).get(kind, lambda *_: None)(name, job) or {}


def rows(form):
    """Responses of unequal lengths, with uneven scores. A conversation has several turns."""

    def row(n):
        texts = ["a e" + " i" * n, "bcd"[: 1 + n % 3], "x yz" * (3 - n % 2)]
        said = [{"role": role, "content": text} for role, text in zip(("assistant", "user") * 2, texts, strict=False)]
        return {
            "prompts": {},
            "steps": {"completions": texts, "labels": [1, n % 2, n % 3 == 0]},
            "labels": {"completion": texts[n % 2], "label": n % 2 == 0},
            "demonstrations": {"completion": said},
            "ratings_or_demonstrations": {"completion": texts[n % 2], "score": 0.2 if n % 2 else None},
        }.get(form, {"completions": texts, "scores": [0.9, 0.1 * n, 0.05]})

    return [own | row(n) for n, own in enumerate(tiny.ROWS)]


def keys(name, folder, like=None):
    preset = jr.methods.PRESETS[name]
    settings = {key: value for key, value in QUICKER.items() if key in (preset.__wrapped__.__kwdefaults__ or ())}
    method = preset(**settings | STRONGER.get(name, {}) | family(name).get("SETTINGS", {}).get(name, {}))
    declared, teacher = (
        method.needs.rollout,
        tiny.write_model(folder.with_name("teacher"), 1) if name == "distill" else None,
    )
    method = method.replace(
        resets=method.resets and dataclasses.replace(method.resets, every=min(method.resets.every or 2, 2)),
        pretraining=method.pretraining and {"ratio": 1, "weight": 0.5},
    )
    job = {
        "model": str(folder),
        "reference": teacher and str(teacher),
        "data": {"train": rows(method.form), "shuffle": False, "pretraining": method.pretraining and TEXT},
        "reward": [even, {"name": vowels, "weight": 0.3}] * (declared.scores and not method.reward),
        "method": yaml.safe_load(yaml.safe_dump(describe_method(method))),
        "rollout": {"group_size": 4 if declared.samples else None, "max_new_tokens": 12},
        "optimizer": {"name": "sgd", "learning_rate": 0.1, "momentum": 0.5},
        **{"batch_size": 4, "passes": 2, "steps": 3, "microbatch_tokens": 128, "mesh": {"fsdp": 1}},
        "minibatches": 1,
        **{"checkpoint": {"every": 2, "export": False}, "log": {"quiet": True}},
    }
    job |= changes("shared", like or name, job)
    return job | changes("own", name, job)


def trunk(run):
    """The weights that every method has."""
    return tiny.flat({name: run.params[name] for name in ("embed", "layers", "norm")})


@functools.cache
def weights_after_training(name, folder, form, like):
    job = keys(name, folder, like)
    if form:
        job["data"]["train"] = [row for row in rows(form) if row.get("score", 0) is not None]
    return trunk(jr.train(**job))


@pytest.mark.parametrize("name", ["repo", "spo", "ppo_max", "hierarchical_tools", "treepo"])
def test_with_a_lag_it_resumes_exactly(name, folder, tmp_path):
    job = keys(name, folder)
    job["rollout"] |= {"lag": 1}
    whole = jr.train(**job, output=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/3")
    resumed = jr.train(**job, output=tmp_path)
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    np.testing.assert_equal(tiny.untimed(resumed.metrics), tiny.untimed(whole.metrics))
    assert whole.metrics[0].get("sampler_gap", 0) < 1e-5  # or the correction would weigh by something else


@pytest.mark.parametrize("name", tiny.every_nth(jr.methods.PRESETS))
def test_it_resumes_exactly_trains_alike_on_a_mesh_and_differs_from_its_parent(name, folder, model, tmp_path):
    job, start, preset = keys(name, folder), tiny.flat(model.params), jr.methods.PRESETS[name]
    whole = jr.train(**job, output=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/3")
    resumed = jr.train(**job, output=tmp_path)
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    np.testing.assert_equal(tiny.untimed(resumed.metrics), tiny.untimed(whole.metrics))
    assert whole.metrics[-1]["grad_norm"] > 0

    change = trunk(whole) - start
    spread = jr.train(**job | {"mesh": {"fsdp": 2}, "microbatch_tokens": 512})
    tiny.assert_close(trunk(spread) - start, change, 0.05 if job["method"]["step"] else 1e-3)

    if traits_of(preset).parent:
        shared = job["method"]["form"] if name in ("sft", "uft") else None  # these differ from it in what they read
        like = name if "shared" in family(name) else None
        gap = np.linalg.norm(
            weights_after_training(traits_of(preset).parent.__name__, folder, shared, like) - start - change
        )
        assert gap < 1e-4 * np.linalg.norm(change) if traits_of(preset).alias else gap > 0.01 * np.linalg.norm(change)
