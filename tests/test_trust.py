"""Loading runs no code that the user did not name. Each file here would make a canary file if it were obeyed."""

import json
import pickle
import shutil
from pathlib import Path

import datasets
import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.config.yaml_text import read_config
from jaxrl_llm.storage import compilation_cache

ONE = {"mesh": {"fsdp": 1}}
CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoImageProcessor", "AutoProcessor")
AUTO_MAP = {"auto_map": dict.fromkeys(CLASSES, "canary.Thing") | {"AutoTokenizer": ["canary.Thing"] * 2}}


class Canary:
    def __init__(self, folder):
        self.file, self.script = folder / "sang", folder / "canary.py"
        self.call = f"open({str(self.file)!r}, 'w').close()"
        self.script.write_text(f"{self.call}\nclass Thing: ...\n")
        self.name = f"{self.script}:Thing"
        self.tag = f"!!python/object/apply:os.mkdir [{str(self.file)!r}]"

    def __reduce__(self):
        return eval, (self.call,)


@pytest.fixture(autouse=True)
def canary(tmp_path, monkeypatch):
    """Any question about trust is answered with yes, and counts as a failure too."""
    canary, asked = Canary(tmp_path), []
    monkeypatch.setattr("builtins.input", lambda question="": asked.append(question) or "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    yield canary
    assert not asked
    assert not canary.file.exists()


@pytest.fixture
def hostile(folder, tmp_path, canary):
    """A sound model, with code and pickles beside it."""
    copy = Path(shutil.copytree(folder, tmp_path / "model"))
    shutil.copy(canary.script, copy)
    for name in ("pytorch_model.bin", "adapter_model.bin", "training_args.bin"):
        (copy / name).write_bytes(pickle.dumps(canary))
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        update(copy / name, **AUTO_MAP)
    return copy


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
    keys = {"data": tiny.ROWS, "reward": tiny.vowels, "method": {"name": "grpo", "beta": 0.0}, "steps": 1} | ONE
    keys |= {"rollout": {"group_size": 4, "max_new_tokens": 8}, "optimizer": {"learning_rate": 1e-2}}
    jr.train(model=folder, output=(output := tmp_path_factory.mktemp("run")), log={"quiet": True}, **keys)
    return output


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def same(a, b):
    return tiny.flat(a.params).tolist() == tiny.flat(b.params).tolist()


def test_the_canaries_sing_when_they_are_obeyed(canary, job, no_weights):
    def named():
        with pytest.raises(jr.ConfigError):
            jr.train(**job | {"reward": canary.name, "data": None})

    for obey in (named, lambda: pickle.loads(pickle.dumps(canary))):
        obey()
        canary.file.unlink()
    yaml.unsafe_load(canary.tag)
    canary.file.rmdir()


def test_a_models_own_code_and_pickles_are_passed_over_and_not_exported(hostile, model, tmp_path):
    loaded = jr.load(hostile, **ONE)
    assert same(loaded, model)
    loaded.save(tmp_path / "out")
    assert not [file for file in (tmp_path / "out").iterdir() if b"canary" in file.read_bytes()]


def test_nor_do_they_run_for_a_reference_a_reward_model_or_a_judge(hostile, job):
    tiny.write_reward_model(rater := Path(shutil.copytree(hostile, hostile.with_name("rater"))))
    for name in ("config.json", "tokenizer_config.json"):
        update(rater / name, **AUTO_MAP)
    keys = {"reward": [rater, "rating"], "judge": hostile, "reference": hostile, "method": "grpo"}
    with pytest.raises(jr.ConfigError, match="which this run does not log"):  # the last check, after all are open
        jr.train(**job | keys | {"checkpoint": {"best": "nothing"}})


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
@pytest.mark.parametrize("kind", ["AutoProcessor", "AutoImageProcessor", "AutoTokenizer", "RagTokenizerFast"])
def test_a_tokenizer_class_cannot_name_another_loader(hostile, file, kind):
    update(hostile / "tokenizer_config.json", tokenizer_class=None, auto_map={})
    update(hostile / file, tokenizer_class=kind)
    with pytest.raises(jr.ConfigError, match=f"'{kind}', which is not a tokenizer"):
        jr.load(hostile, **ONE)


def test_an_unknown_architecture_and_pickled_weights_are_refused(hostile):
    (hostile / "model.safetensors").unlink()
    with pytest.raises(jr.ConfigError, match="as safetensors"):
        jr.load(hostile, **ONE)
    update(hostile / "config.json", model_type="canary")
    with pytest.raises(jr.ConfigError, match="model_type is 'canary'"):
        jr.load(hostile, **ONE)


@pytest.mark.parametrize(
    ("name", "message"),
    [("../outside", "outside its folder"), ("{}/outside", "outside its folder"), ("pytorch_model.bin", "safetensors")],
)
def test_an_index_names_only_safetensors_in_its_folder(hostile, tmp_path, name, message):
    (hostile / "model.safetensors").rename(tmp_path / "outside")
    update(hostile / "model.safetensors.index.json", weight_map={"a": name.format(tmp_path)})
    with pytest.raises(jr.ConfigError, match=message):
        jr.load(hostile, **ONE)


def test_an_adapters_base_is_read_like_any_model(hostile, folder, canary, tmp_path):
    jr.load(folder, lora={"rank": 2}, **ONE).save(adapter := tmp_path / "adapter", adapter=True)
    mapping = {"parent_library": "canary", "base_model_class": "Thing"}  # which PEFT would import
    update(adapter / "adapter_config.json", base_model_name_or_path=str(hostile), auto_mapping=mapping)
    assert jr.load(adapter, **ONE).base is not None
    (adapter / "adapter_model.safetensors").unlink()
    shutil.copy(hostile / "adapter_model.bin", adapter)
    with pytest.raises(jr.ConfigError, match="safetensors cannot be read"):
        jr.load(adapter, **ONE)
    update(adapter / "adapter_config.json", base_model_name_or_path=canary.name)
    with pytest.raises(jr.ConfigError, match="does not exist"):
        jr.load(adapter, **ONE)


@pytest.mark.parametrize("message", [{}, {"name": "a"}], ids=["our renderer", "transformers'"])
@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.__builtins__.eval(CALL) }}",
        "{{ (raise_exception|attr('__globals__')).__builtins__.eval(CALL) }}",
        "{{ ('{0.__globals__[__builtins__][eval]}'|attr('format'))(raise_exception)(CALL) }}",
        "{% include 'canary.py' %}",
    ],
)
def test_a_chat_template_stays_in_its_sandbox(hostile, job, canary, no_weights, template, message):
    template = "{% if messages[0].content == 'go' %}" + template.replace("CALL", repr(canary.call)) + "{% endif %}a"
    update(hostile / "tokenizer_config.json", chat_template=template)
    with pytest.raises(jr.ConfigError, match="chat template refused"):
        jr.train(**job | {"model": hostile, "data": [{"prompt": [{"role": "user", "content": "go"} | message]}]})


def test_yaml_tags_build_no_objects(canary, run):
    (run / "config.yaml").write_text(f"record: {{format: 1}}\nmodel: {canary.tag}")
    for arguments in ((str(run / "config.yaml"),), ("quickstart", [f"steps=[{canary.tag}]"])):
        with pytest.raises(jr.ConfigError, match="not valid YAML"):
            read_config(*arguments)
    with pytest.raises(jr.ConfigError):
        jr.load(run)


def test_a_run_folder_as_a_model_runs_nothing_that_its_config_names(run, canary, offline, tmp_path):
    config, name = yaml.safe_load((run / "config.yaml").read_text()), canary.name
    config |= {key: {"name": name} for key in ("method", "optimizer", "judge", "environment")}
    config |= {key: [{"name": name}] for key in ("reward", "tools", "callbacks")}
    config["data"] |= {"train": name, "eval": name, "map": name, "template": name}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert main(["generate", str(run), "a", "--max-new-tokens", "2"]) == 0
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert main(["report", str(run), "--into", str(tmp_path / "report.html")]) == 0
    assert "eval/loss" in jr.evaluate(**offline | {"model": run, "data": {"eval": offline["data"]["train"]}})
    with pytest.raises(jr.ConfigError, match="other settings"):
        jr.train(**offline | {"output": run})


def test_a_checkpoints_metadata_imports_no_handler(run, trained):
    (file,) = run.glob("checkpoints/*/_CHECKPOINT_METADATA")
    update(file, item_handlers=dict.fromkeys(json.loads(file.read_text())["item_handlers"], "canary.Thing"))
    try:
        assert same(jr.load(run, **ONE), jr.load(trained, **ONE))
    except jr.Error as error:
        assert "checkpoint" in str(error)  # noqa: PT017


def test_a_recipes_ledger_is_only_compared(canary, folder, tmp_path, no_weights):
    def copy(recipe):
        recipe.write("rows", {"data": tiny.ROWS}, lambda examples: tiny.ROWS, like={"prompt": "a"})

    keys = {"model": folder, "output": tmp_path / "out", "log": {"quiet": True}} | ONE
    jr.recipes.run(copy, **keys)
    (ledger,) = tmp_path.glob("out/*/stage.json")
    update(ledger, settings={"reward": canary.name, "judge": canary.name, "data": {"train": canary.name}})
    with pytest.raises(jr.ConfigError, match="other settings"):
        jr.recipes.run(copy, **keys)


def test_datasets_run_no_script_and_no_pickle(canary, job, tmp_path, no_weights):
    for name, file in (("script", "script.py"), ("pickled", "train.pkl")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_bytes(canary.script.read_bytes() if name == "script" else pickle.dumps(canary))
        for source in (tmp_path / name, tmp_path / name / file):
            with pytest.raises(jr.ConfigError, match=r"cannot be loaded|is not known"):
                jr.train(**job | {"data": source})


def test_a_rows_values_are_never_names_or_code(canary, job, tmp_path, no_weights):
    row = {"name": canary.name, "map": canary.name, "prompt": "{{ 1 / 0 }}", "tools": json.dumps([canary.name])}
    rows = [row | {"chat_template_kwargs": f"{{'a': {canary.call}}}"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for source in (rows, tmp_path / "a.json", datasets.Dataset.from_list(rows)):
        with pytest.raises(jr.ConfigError, match="which this run does not log"):  # after the rows are tokenised
            jr.train(**job | {"data": source, "checkpoint": {"best": "nothing"}})


def test_compiled_programs_are_not_taken_from_a_folder_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compilation_cache._user_folder() == tmp_path / "jaxrl-llm/programs"
    compilation_cache._user_folder().chmod(0o770)
    assert compilation_cache._user_folder() is None
