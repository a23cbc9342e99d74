import datetime

import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.method_config import build_method, describe_method
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.config.yaml_text import read_config

OUTSET = RunStart(1, datetime.datetime(2001, 2, 3))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"step": 3}, "step is not a setting. Did you mean 'steps'"),
        ({"rollout": {"groupsize": 3}}, "rollout.groupsize is not a setting. Did you mean 'group_size'"),
        ({"rollout": 8}, "rollout is 8. It must be a mapping"),
        ({"rollout": {"top_p": 1.5}}, "rollout.top_p is 1.5"),
        ({"rollout": {"group_size": 1}}, "Set rollout.group_size to 2 or more"),
        ({"rollout": {"temperature": 0}}, "rollout.temperature is 0"),
        ({"rollout": {"max_new_tokens": 1024}}, "context of 1024"),
        ({"rollout": {"stop": [48]}}, "48, which is not a token id"),
        ({"steps": "ten"}, "steps is 'ten'. It must be a whole number"),
        ({"steps": True}, "steps is True"),
        ({"batch_size": 0}, "batch_size is 0. It must be 1 or more"),
        ({"batch_size": 10**9}, "batch_size is 1,000,000,000, but .* at most 1,000,000"),
        ({"minibatches": 3}, "must divide batch_size"),
        ({"method": "gpro"}, "Did you mean 'grpo'"),
        ({"method": {"name": "grpo", "bta": 1}}, "method.bta is not a setting. Did you mean 'beta'"),
        ({"method": {"name": "grpo", "beta": "high"}}, "method.beta is 'high'. It must be a number"),
        ({"method": {"name": "grpo", "clip_low": -1}}, "clip_low"),
        ({"method": {"name": "grpo", "weights": "tokenmean"}}, "Did you mean 'token_mean'"),
        ({"method": {"name": "grpo", "advantage": lambda values: values}}, "needs 'values'"),
        ({"optimizer": "adamww"}, "Did you mean 'adamw'"),
        ({"optimizer": {"learningrate": 1}}, "Did you mean 'learning_rate'"),
        ({"optimizer": {"learning_rate": -1}}, "must be 0 or more"),
        ({"optimizer": {"learning_rate": {"name": "cosine_schedule"}}}, "Did you mean '.*schedule'"),
        ({"optimizer": {"learning_rate": {"name": "linear_schedule"}}}, "init_value"),
        ({"optimizer": {"b1": "high"}}, "cannot be used"),
        ({"optimizer": {"max_grad_norm": 0}}, "null for no clipping"),
        ({"reward": "math_anwser"}, "Did you mean 'math_answer'"),
        ({"reward": None}, "reward is not set"),
        ({"reward": {"name": "math_answer", "wieght": 2}}, "Did you mean 'weight'"),
        ({"reward": f"{tiny.__file__}:vowel"}, "Did you mean 'vowels'"),
        ({"reward": f"{tiny.__file__[:-3]}e.py:vowels"}, r"Did you mean '.*tiny\.py'"),
        ({"reward": "no_such_module:f"}, "cannot be imported"),
        ({"reward": lambda responses, answr: 0}, "takes 'answr'.*Did you mean 'answer'"),
        ({"data": {"train": tiny.ROWS, "prompt": "promt"}}, "no column 'promt'.*Did you mean 'prompt'"),
        ({"data": None}, "data.train names no data"),
        ({"data": "nowhere.jsonl"}, "data.train 'nowhere.jsonl' does not exist"),
        ({"model": None}, "model.name is None"),
        ({"model": "./nowhere"}, "does not exist"),
        ({"mesh": {"fsdp": 3, "data": -1}}, "does not fit the 8 device"),
        ({"checkpoint": {"best": "rewrd"}}, "Did you mean 'reward'"),
        ({"checkpoint": {"best": "kl"}}, "does not log"),
        ({"reference": "other"}, "would not read it"),
        ({"output": "s3://bucket/run"}, "s3://, which is not supported"),
        ({"output": "gs:/bucket/run"}, "Pass gs://bucket/run as a string"),
    ],
)
def test_a_mistake_is_named_before_weights_load_or_a_folder_is_made(job, no_weights, tmp_path, keys, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | {"output": tmp_path / "run"} | keys)
    assert not list(tmp_path.iterdir())


def test_overrides_and_scalars_are_read_as_meant(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(
        "model: m\nreward: [a, {name: b}]\noptimizer: {learning_rate: 1e-6}\ndata: {prompt: no, system: 007}"
    )
    overrides = ["model.dtype=bfloat16", "reward.0.weight=2e-1", "rollout.stop=[x, 3]", "output=a: b #c", "seed=null"]
    assert read_config(str(file), overrides) == {
        "model": {"name": "m", "dtype": "bfloat16"},
        "reward": [{"name": "a", "weight": 0.2}, {"name": "b"}],
        "optimizer": {"learning_rate": 1e-6},
        "data": {"prompt": "no", "system": "007"},
        "rollout": {"stop": ["x", 3]},
        "output": "a: b #c",
        "seed": None,
    }


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("steps: 1\nsteps: 2", [], "line 2 .*'steps' is set twice"),
        ("steps: [1\nseed: 2", [], "line 2 is not valid YAML"),
        ("model: !!python/name:os.getcwd", [], "not valid YAML"),
        ("steps: !!bool maybe", [], "not valid YAML"),
        ("", [], "must hold `key: value`"),
        ("steps: 1", ["steps"], "Write key=value"),
        ("reward: [a]", ["reward.weight=1"], "place in a list"),
    ],
)
def test_bad_config_text_is_explained(tmp_path, text, overrides, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(jr.ConfigError, match=message):
        read_config(str(tmp_path / "job.yaml"), overrides)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_a_method_survives_yaml_part_by_part(name):
    method = getattr(jr.methods, name)(beta=0.5).replace(weights=jr.kernels.prompt_mean)
    assert build_method(yaml.safe_load(yaml.safe_dump(describe_method(method))))[0] == method


def test_omitted_settings_take_the_presets_defaults(job):
    for name, group_size, beta in (("grpo", 64, 0.04), ("dr_grpo", 8, 0), ("rloo", 4, 0.03)):
        built, described = build_job(parse(job | {"method": name, "rollout": None}), OUTSET)
        assert (built.group_size, described["method"]["beta"], built.reference is None) == (group_size, beta, not beta)


def test_the_gsm8k_recipe_takes_the_published_files_by_two_overrides(real_data, no_weights):
    paths = [f"data.train={real_data}/gsm8k/train.jsonl", f"data.eval={real_data}/gsm8k/test.jsonl"]
    built, _ = build_job(parse(read_config("gsm8k", paths)), OUTSET)
    assert (len(built.examples), len(built.task.eval_sets["eval"])) == (7473, 64)
    assert built.task.model.files.tokenizer.decode(built.examples[0].ids).endswith(
        "May?<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.quick
def test_the_quickstart_recipe_builds(no_weights):
    built, _ = build_job(parse(read_config("quickstart")), OUTSET)
    assert len(built.task.eval_sets["eval"]) == 128


def test_quoted_numbers_are_numbers_where_the_setting_is_one(job):
    config = parse(job | {"steps": "3", "rollout": {"temperature": "5e-1", "stop": ["3", 3]}})
    assert (config.steps, config.rollout.temperature, config.rollout.stop) == (3, 0.5, ("3", 3))
