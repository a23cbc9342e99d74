"""A run records what it stands on, and resumes on that or refuses. It records no secret."""

import json
import runpy
import shutil

import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.config.code_digests import code_digests
from jaxrl_llm.config.yaml_text import read_config
from jaxrl_llm.recipes.ledger import StageRecord
from jaxrl_llm.redaction import redacted, scrubbed
from jaxrl_llm.runs import recovery
from jaxrl_llm.runs.folder import saved_config

pytestmark = pytest.mark.slow

KEY = "k3y-of-the-judge"
RANDOM = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"
HIDDEN = "<hidden-secret>"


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
BASE = 1
SCALE = {"a": 2, "b": BASE}
API_KEY = "old-key"
calls = []

def helper(text):
    return len(text) * SCALE["a"]

def score(responses, floor=0):
    calls.append(API_KEY)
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
        ("BASE = 1", "BASE = 2", ["reward score"]),
        ('"old-key"', '"new-key"', []),
    ],
)
def test_a_digest_changes_with_what_a_function_does_and_with_nothing_else(tmp_path, old, new, edited):
    def digests(source):
        (file := tmp_path / "mine.py").write_text(source)
        return code_digests({"reward": [f"{file}:score"], "method": {"name": "grpo", "surrogate": f"{file}:kernel"}})

    before, after = digests(SOURCE), digests(SOURCE.replace(old, new))
    assert recovery.edited(before, after) == edited


PROGRAM = """
import os, time
URL = os.environ["GRADER"]
START = time.time()
CACHE = {}
LOADED = None

def load():
    global LOADED
    LOADED = LOADED or Contains("z", URL, [])

class Contains:
    calls = 0

    def __init__(self, letters, url, log):
        self.wanted = letters
        self.url = url
        self.log = log
        self.began = time.time()
        self.own_calls = 0

    def __call__(self, responses, now=time.time()):
        Contains.calls += 1
        self.own_calls += 1
        self.log.append(START)
        load()
        CACHE[URL] = LOADED
        return [float(self.wanted[0] in r) for r in responses]

def containing(letter):
    began = time.time()
    return lambda responses: [float(letter in r) + 0 * began for r in responses]

REWARDS = [Contains(LETTERS, URL, []), Contains(LETTERS, URL, []).__call__, containing(LETTERS[0])]
"""


@pytest.mark.parametrize(("letters", "others"), [("a", "e"), (["a"], ["e"])])
def test_arguments_count_as_code_and_what_a_launch_computes_does_not(tmp_path, monkeypatch, caplog, letters, others):
    def launch(letters, url):
        monkeypatch.setenv("GRADER", url)
        return {"reward": runpy.run_path(str(file), {"LETTERS": letters})["REWARDS"]}

    (file := tmp_path / "program.py").write_text(PROGRAM)
    first = launch(letters, "first")
    before = code_digests(first)
    StageRecord(tmp_path / "stage", first, {}, {}).save(finished=True)
    for reward in first["reward"]:
        reward(["a response"])
    assert recovery.edited(before, code_digests(first)) == []
    StageRecord(tmp_path / "stage", launch(letters, "second"), {}, {}).check()
    assert "a value that it reads is not what it was" in caplog.text
    assert len(recovery.edited(before, code_digests(launch(others, "first")))) == 3


def test_the_limit_of_a_held_out_mix_may_be_raised(job, tmp_path):
    def write(name, word):
        (tmp_path / name).write_text("".join(json.dumps({"prompt": f"{word} {n}"}) + "\n" for n in range(3)))
        return {"name": str(tmp_path / name)}

    job["data"] = {"train": tiny.ROWS, "eval": {"auth": [write("x.jsonl", "x"), write("y.jsonl", "y")]}}
    jr.train(**job, eval={"limit": 1})
    write("y.jsonl", "z")
    with pytest.raises(jr.ConfigError, match="the rows of 'auth'"):
        jr.train(**job, eval={"limit": 2})
    write("y.jsonl", "y")
    jr.train(**job, eval={"limit": 2})
    assert saved_config(job["output"])["record"]["held_out"]["auth"]["rows"] == 4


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
    StageRecord(tmp_path / "stage", settings, {}, {}).save(finished=True)
    StageRecord(tmp_path / "stage", settings, {}, {}).check()
    assert KEY not in (tmp_path / "stage/stage.json").read_text()
    file.write_text(SOURCE.replace("max(", "min("))
    with pytest.raises(jr.ConfigError, match="code of reward score was edited"):
        StageRecord(tmp_path / "stage", settings, {}, {}).check()
    rows.write_text(json.dumps(tiny.ROWS[1:]))
    with pytest.raises(jr.ConfigError, match=r"rows\.json, which has changed since"):
        StageRecord(tmp_path / "stage", settings, {}, {}).check()


def test_a_secret_reaches_the_reward_and_nothing_else(job, tmp_path, caplog):
    def reward(responses, trainer_state, *, api_key):
        if trainer_state.global_step == 2:
            raise PermissionError(f"Incorrect API key: {api_key}")
        keys.append(api_key)
        return tiny.vowels(responses)

    keys = []
    jr.train(**job | {"reward": {"name": reward, "api_key": KEY}})
    assert caplog.text.count("a resume does not compare them: reward.api_key.") == 1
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
        ({"secret": "apples", "answer_key": "gsm8k_solution", "token": "end_of_turn", "auth": "none"}, None),
        ({"secret": RANDOM, "auth": {"id": RANDOM}}, {"secret": HIDDEN, "auth": {"id": HIDDEN}}),
        ({"api_key_judge": "x", "api_key2": "y"}, {"api_key_judge": HIDDEN, "api_key2": HIDDEN}),
        ({"headers": [["x-api-key", "x"], ["Accept", "y"]]}, {"headers": [["x-api-key", HIDDEN], ["Accept", "y"]]}),
        ({"url": f"https://{RANDOM}@host/x"}, {"url": f"https://{HIDDEN}@host/x"}),
        ({"cmd": f"grade {KEY} -v", "api_key": KEY}, {"cmd": f"grade {HIDDEN} -v", "api_key": HIDDEN}),
        ({"cmd": f"grade --key {RANDOM}"}, {"cmd": f"grade --key {HIDDEN}"}),
        ({"cmd": ["grade", "--password", "x"]}, {"cmd": ["grade", "--password", HIDDEN]}),
        ({"anything": f"sk-proj-{RANDOM}"}, {"anything": HIDDEN}),
        ({"anything": "sk-llama-3-8b-instruct", "stop": ["password", "end"]}, None),
        ({"model": {"name": f"sk-{RANDOM}"}, "output": f"sk-{RANDOM}"}, None),
        ({"data": {"eval": {"password": "a.jsonl", "api_key": {"name": "b", "split": "test"}}}}, None),
        ({"data": {"rename": {"password": "answer"}}}, None),
        ({"data": {"train": "https://me:pw@host/a"}}, {"data": {"train": f"https://me:{HIDDEN}@host/a"}}),
        ({"password": "banana", "output": "runs/banana"}, {"password": HIDDEN, "output": "runs/banana"}),
        ({"record": {"held_out": {"password": {"rows": 2}}, "models": {"me/secret": {"commit": RANDOM}}}}, None),
    ],
)
def test_what_counts_as_a_secret(monkeypatch, settings, expected):
    monkeypatch.setenv("MY_API_KEY", "from-the-environment")
    monkeypatch.setattr("jaxrl_llm.redaction._known", set())
    assert redacted(settings) == redacted(redacted(settings)) == (expected or settings)
    assert scrubbed("apples, end_of_turn") == "apples, end_of_turn"


@pytest.mark.parametrize("override", [f"reward.api_key:{KEY}", f"reward.api_key:{KEY}==", f"reward {KEY}", RANDOM])
def test_a_mistyped_override_is_not_quoted_with_its_value(override):
    with pytest.raises(jr.ConfigError, match="is not an override") as caught:
        read_config("quickstart", [override])
    assert KEY not in caught.value.args[0]
    assert RANDOM not in caught.value.args[0]
