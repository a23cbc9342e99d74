"""A run records what it stands on, and resumes on that or refuses. It records no secret."""

import json
import shutil

import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.config.code import code_digests
from jaxrl_llm.recipes.ledger import Entry
from jaxrl_llm.redaction import redacted
from jaxrl_llm.train.folder import saved_config

KEY = "k3y-of-the-judge"


@pytest.fixture
def job(job, tmp_path):
    return job | {"steps": 1, "checkpoint": {"export": False}, "output": tmp_path / "run"}


def test_a_run_resumes_on_the_step_that_it_began_from(job, tmp_path):
    first = job | {"output": tmp_path / "first"}
    jr.train(**first)
    job |= {"model": str(tmp_path / "first"), "method": "grpo"}
    jr.train(**job)
    jr.train(**first | {"steps": 2})
    assert jr.train(**job | {"steps": 2}).step == 2  # Step 2 of the first run would be another reference.
    assert saved_config(job["output"])["record"]["models"][job["model"]]["step"] == 1
    shutil.rmtree(tmp_path / "first/checkpoints/1")
    with pytest.raises(jr.ConfigError, match=r"stands on step 1 of .*first, whose checkpoint has since been removed"):
        jr.train(**job | {"steps": 3})


def test_a_changed_reward_model_config_or_held_out_row_is_refused(job, tmp_path):
    start, rater = tiny.write_model(tmp_path / "start"), tiny.write_reward_model(tmp_path / "rater")
    job |= {"model": start, "reward": rater, "data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}}
    jr.train(**job)
    job["steps"] = 2
    for limit in ({}, {"limit": 50}):
        with pytest.raises(jr.ConfigError, match=r"data\.eval: the rows of 'eval'"):
            jr.train(**job | {"data": {"train": tiny.ROWS, "eval": tiny.ROWS[2:4]}, "eval": limit})
    tiny.write_model(start, rope_theta=5.0)
    with pytest.raises(jr.ConfigError, match=r"config or tokenizer files of .*start have changed"):
        jr.train(**job)
    tiny.write_model(start)
    weights = tmp_path / "rater/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(jr.ConfigError, match=r"weights of .*rater have changed"):
        jr.train(**job)


SOURCE = """
import jax
SCALE = {"a": 2}
calls = []

def helper(text):
    return len(text) * SCALE["a"]

def score(responses, floor=0):
    calls.append(1)
    return [max(helper(r), floor) for r in responses]

@jax.jit
def kernel(log_ratio, advantage):
    return -log_ratio * advantage

STEPS = 1
"""


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("max(", "min(", ["reward score"]),
        ("len(text)", "len(text.strip())", ["reward score"]),
        ('"a": 2', '"a": 3', ["reward score"]),
        ("floor=0", "floor=1", ["reward score"]),
        ("-log_ratio", "log_ratio", ["method kernel"]),
        ("    calls.append", '    """A docstring."""\n    # A comment.\n    calls.append', []),
        ("STEPS = 1", "STEPS = 2", []),
        ("calls = []", "calls = [1]", []),
    ],
)
def test_a_digest_changes_with_what_a_function_does_and_with_nothing_else(tmp_path, old, new, edited):
    def digests(source):
        (file := tmp_path / "mine.py").write_text(source)
        return code_digests({"reward": [f"{file}:score"], "method": {"name": "grpo", "surrogate": f"{file}:kernel"}})

    before, after = digests(SOURCE), digests(SOURCE.replace(old, new))
    assert [name for name in before if before[name] != after[name]] == edited


def test_an_edit_is_refused_by_a_finished_run_and_recorded_by_a_longer_one(job, tmp_path):
    (file := tmp_path / "mine.py").write_text(SOURCE)
    job["reward"] = f"{file}:score"
    jr.train(**job)
    file.write_text(SOURCE.replace("max(", "min("))
    with pytest.raises(jr.ConfigError, match="finished run, but the code of reward score has been edited"):
        jr.train(**job)
    jr.train(**job | {"steps": 3})
    assert [line.get("edited") for line in jr.train(**job | {"steps": 3}).metrics] == [None, ["reward score"], None]
    assert main(["report", str(job["output"]), "--into", str(tmp_path / "report.html")]) == 0
    assert '"edits":[[2,"reward score"]]' in (tmp_path / "report.html").read_text()


def test_a_finished_stage_refuses_changed_data_or_code_and_records_no_secret(tmp_path):
    rows, file = tmp_path / "rows.json", tmp_path / "mine.py"
    rows.write_text(json.dumps(tiny.ROWS))
    file.write_text(SOURCE)
    settings = {"data": {"train": [str(rows)]}, "reward": [{"name": f"{file}:score", "api_key": KEY}]}
    Entry(tmp_path / "stage", settings, {}, {}).save(finished=True)
    Entry(tmp_path / "stage", settings, {}, {}).check()
    assert KEY not in (tmp_path / "stage/stage.json").read_text()
    file.write_text(SOURCE.replace("max(", "min("))
    with pytest.raises(jr.ConfigError, match="code of reward score was edited"):
        Entry(tmp_path / "stage", settings, {}, {}).check()
    rows.write_text(json.dumps(tiny.ROWS[1:]))
    with pytest.raises(jr.ConfigError, match=r"rows\.json, which has changed since"):
        Entry(tmp_path / "stage", settings, {}, {}).check()


def test_a_secret_reaches_the_reward_and_nothing_else(job, tmp_path):
    def reward(responses, trainer_state, *, api_key):
        if trainer_state.global_step == 2:
            raise PermissionError(f"Incorrect API key: {api_key}")
        keys.append(api_key)
        return tiny.vowels(responses)

    keys = []
    jr.train(**job | {"reward": {"name": reward, "api_key": KEY}})
    with pytest.raises(jr.RewardError, match="Incorrect API key: <hidden-secret>") as caught:
        jr.train(**job | {"reward": {"name": reward, "api_key": f"new-{KEY}"}, "steps": 3})
    assert (keys, KEY in str(caught.value)) == ([KEY, f"new-{KEY}"], False)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    config = saved_config(job["output"])
    with pytest.raises(jr.ConfigError, match=r"reward\.api_key has a placeholder"):
        jr.train(**job | {"reward": config["reward"]})

    config["reward"][0]["api_key"] = KEY  # as format 1 recorded it
    (job["output"] / "config.yaml").write_text(yaml.safe_dump(config))
    assert main(["report", str(job["output"]), "--into", str(tmp_path / "report.html")]) == 0
    assert KEY not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"openaiApiKey": "x", "db_password": 7},
            {"openaiApiKey": "<hidden-secret>", "db_password": "<hidden-secret>"},
        ),
        ({"headers": {"X-Api-Key": "x"}}, {"headers": {"X-Api-Key": "<hidden-secret>"}}),
        ({"credentials": {"id": "x"}}, {"credentials": {"id": "<hidden-secret>"}}),
        ({"slack_token": "xoxb-0123456789"}, {"slack_token": "<hidden-secret>"}),
        ({"url": "https://host/v1?key=abc&model=m"}, {"url": "https://host/v1?key=<hidden-secret>&model=m"}),
        ({"arguments": ["Bearer 0123456789"]}, {"arguments": ["Bearer <hidden-secret>"]}),
        ({"anything": "from-the-environment"}, {"anything": "<hidden-secret>"}),
        ({"api_key_env": "OPENAI_API_KEY", "eos_token": "</s>", "answer_key": "solution", "max_tokens": 9}, None),
        ({"data": {"train": [{"prompt": "Guess.", "secret": "banana"}]}}, None),
    ],
)
def test_what_counts_as_a_secret(monkeypatch, settings, expected):
    monkeypatch.setenv("MY_API_KEY", "from-the-environment")
    monkeypatch.setattr("jaxrl_llm.redaction._known", set())
    assert redacted(settings) == (expected or settings)
