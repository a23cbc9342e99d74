"""Tests of `Recipe`, using stages that train nothing or that only go through the dry run."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm import recipes
from jaxrl_llm.cli.main import main
from jaxrl_llm.recipes.running import run_file
from jaxrl_llm.recipes.sections import Section

pytestmark = pytest.mark.slow

PROMPTS = {"train": [{"prompt": f"say {n}"} for n in range(5)], "shuffle": False}
CALLS, FAILING = [], set()


def echo(examples, random, *, mark: str = "!"):
    CALLS.append([example.prompt for example in examples])
    if CALLS[-1][0] in FAILING:
        raise KeyboardInterrupt
    return [{"prompt": example.prompt + mark, "draw": random.random()} for example in examples if mark != "drop"]


def chain(recipe, *, first: Section, second: Section | None = None):
    rows = recipe.write("first", first, echo, like={"prompt": "a"})
    recipe.write("second", second or {}, echo, data=rows, like={"prompt": "a"})


@pytest.fixture
def run(folder, tmp_path, no_weights):
    CALLS.clear()
    FAILING.clear()
    keys = {"model": folder, "output": tmp_path / "out", "mesh": {"fsdp": 1}, "log": {"quiet": True}}
    return lambda recipe=chain, **changes: recipes.run(recipe, **keys | {"first": {"data": PROMPTS}} | changes)


def rows(file):
    with open(file) as lines:
        return list(map(json.loads, lines))


def test_a_stage_reads_the_rows_of_the_one_before_and_neither_runs_twice(run, tmp_path):
    made = run()
    assert sorted(row["prompt"] for row in rows(made["second"])) == [f"say {n}!!" for n in range(5)]
    assert len(CALLS) == 2
    assert run(log={"quiet": True, "samples": 0}) == made
    shutil.move(tmp_path / "out", tmp_path / "moved")
    assert run(output=tmp_path / "moved")["second"] == str(tmp_path / "moved/second/rows.jsonl")
    assert len(CALLS) == 2


def test_a_stage_that_was_cut_off_goes_on_from_its_last_chunk_to_the_same_rows(run, tmp_path):
    first = {"data": PROMPTS, "chunk": 2}
    whole = rows(run(first=first, output=tmp_path / "whole")["first"])
    FAILING.add("say 2")
    with pytest.raises(KeyboardInterrupt):
        run(first=first)
    assert not (tmp_path / "out/first/rows.jsonl").exists()
    with pytest.raises(jr.ConfigError, match=r"(?s)was begun with other settings.*chunk: was 2, now 3"):
        run(first=first | {"chunk": 3})
    FAILING.clear()
    CALLS.clear()
    assert rows(run(first=first)["first"]) == whole
    assert CALLS[:2] == [["say 2", "say 3"], ["say 4"]]
    assert len({row["draw"] for row in whole}) == 5


def test_a_finished_stage_refuses_other_settings_and_a_source_that_is_gone(run, tmp_path):
    run()
    with pytest.raises(jr.ConfigError, match=r"(?s)In stage second: .*finished with other.*mark: was None, now '\?'"):
        run(second={"mark": "?"})
    with pytest.raises(jr.ConfigError, match=r"(?s)In stage first: .*seed: was None, now 1"):
        run(seed=1)
    shutil.rmtree(tmp_path / "out/first")
    with pytest.raises(jr.ConfigError, match="stage first, which has since been removed"):
        run()
    assert len(CALLS) == 2
    shutil.rmtree(tmp_path / "out/second")
    assert rows(run(second={"mark": "?"})["second"])[0]["prompt"].endswith("!?")


def test_a_record_of_this_format_is_read_and_one_of_another_is_refused(run, tmp_path, folder):
    """The record omits a judge's defaults, so a setting that a later version adds does not count as a change."""

    def judged(recipe, *, first):
        recipe.write("first", first, lambda examples, judge: pytest.fail("it ran again"), like={"prompt": "a"})

    settings = {"model": {"name": str(folder)}, "mesh": {"fsdp": 1}, "data": PROMPTS}
    record = {"format": 1, "settings": settings | {"judge": {"name": "policy"}}, "inputs": {}, "finished": "0f"}
    (stage := tmp_path / "out/first").mkdir(parents=True)
    (stage / "rows.jsonl").write_text('{"prompt": "a"}\n')
    (stage / "stage.json").write_text(json.dumps(record))
    first = {"data": PROMPTS, "judge": {"name": "policy", "template_args": {}}}
    assert run(judged, first=first) == {"first": str(stage / "rows.jsonl")}
    with pytest.raises(jr.ConfigError, match=r"judge\.batch_size: was None, now 9"):
        run(judged, first=first | {"judge": first["judge"] | {"batch_size": 9}})
    (stage / "stage.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(jr.ConfigError, match="has format 2, and this version reads format 1"):
        run(judged, first=first)


def test_a_stage_that_keeps_nothing_stops_the_recipe_and_may_be_corrected(run):
    with pytest.raises(jr.TrainingError, match="In stage second: No row was kept from 5 prompts"):
        run(second={"mark": "drop"})
    assert len(rows(run(second={"mark": "?"})["second"])) == 5


def test_each_stage_draws_its_own_prompts_up_to_the_limit(run):
    def twice(recipe, *, first: Section):
        for name in "ab":
            recipe.write(name, first, echo, like={"prompt": "a"})

    run(twice, first={"data": [{"prompt": f"say {n}"} for n in range(50)], "limit": 5})
    assert [len(set(call)) for call in CALLS] == [5, 5]
    assert set(CALLS[0]) != set(CALLS[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"secnod": {}}, "secnod is not a setting. Did you mean 'second'"),
        ({"second": 3}, "second is 3. It must be a mapping"),
        ({"second": {"mrak": "?"}}, "In stage second: mrak is not a setting of this stage. Did you mean 'mark'"),
        ({"second": {"reward": "exact_match"}}, "In stage second: reward is not a setting of this stage"),
        ({"second": {"limit": 0}}, "In stage second: limit is 0"),
        ({"second": {"model": "other"}}, "model.name is set, but the recipe decides that"),
        ({"second": {"data": "missing.jsonl"}}, "In stage second: .*missing.jsonl' does not exist"),
        ({"data": "rows.jsonl"}, "data.train is set for every stage"),
        ({"output": None}, "output is None"),
        ({"output": "gs://bucket/run"}, "local or mounted folder"),
    ],
)
def test_a_mistake_anywhere_stops_the_recipe_before_its_first_stage(run, tmp_path, changes, message):
    with pytest.raises(jr.ConfigError, match=message):
        run(**changes)
    assert not CALLS
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ppo.method.betta=1", "In stage ppo: method.betta is not a setting. Did you mean 'beta'"),
        ("ppo.reward=exact_match", "In stage ppo: Reward exact_match takes 'answer'"),
        ("reward_model.data.train.kind=requests", "In stage reward_model: .* has no columns 'chosen' and 'rejected'"),
        ("sft.checkpoint.export=false", "In stage sft: checkpoint.export is false"),
        ("sft.epochs=0", "In stage sft: epochs is 0"),
    ],
)
def test_a_later_training_stage_is_checked_against_the_models_that_it_will_get(override, message, tmp_path, no_weights):
    with pytest.raises(jr.ConfigError, match=message):
        run_file("rlhf", "small", [override, f"output={tmp_path / 'out'}", "mesh.fsdp=1"])
    assert not (tmp_path / "out").exists()


@pytest.mark.presets
def test_by_default_the_stages_own_model_is_the_writer(folder, model, tmp_path):
    def continued(examples, writer):
        replies = writer.judge.write([[{"role": "user", "content": "say 0"}]], max_new_tokens=8)
        return [{"prompt": "say 0", "completion": replies[0].value}]

    def script(recipe):
        recipe.write("written", {"data": PROMPTS}, continued, like={"prompt": "a"})

    made = recipes.run(script, model=folder, output=tmp_path, mesh={"fsdp": 1}, log={"quiet": True})
    assert rows(made["written"])[0]["completion"] == jr.generate(model, "say 0", max_new_tokens=8) != ""


def test_the_pages_own_recipe_passes_the_checks(run):
    if not (page := Path(__file__).parents[2] / "docs/how-to/recipes.md").exists():
        pytest.skip("the tests are not in a checkout")
    exec(page.read_text().split("```python\n")[1].split("```")[0], names := {})

    def wordy(recipe, *, first):
        names["wordy"](recipe, samples=first | {"least": 3}, sft={"epochs": 1})
        raise jr.TrainingError(f"Checked {list(recipe.made)}")

    with pytest.raises(jr.TrainingError, match=r"Checked \['samples', 'sft'\]"):
        run(wordy)


def test_the_command_runs_a_recipe_of_ones_own_and_reports_a_mistake(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "def copy(examples):\n    return [example.row for example in examples]\n\n"
        "def mine(recipe, *, kept):\n    recipe.write('kept', kept, copy)\n"
    )
    (tmp_path / "mine.yaml").write_text(json.dumps({"model": str(folder), "kept": {"data": {"train": tiny.ROWS}}}))
    assert main(["recipe", "mine.py:mine", "mine.yaml", "output=out", "kept.limit=2", "mesh.fsdp=1"]) == 0
    assert len(rows("out/kept/rows.jsonl")) == 2
    assert main(["recipe", "tulu", "small"]) == 1
    assert "Did you mean 'tulu3'" in capsys.readouterr().err
