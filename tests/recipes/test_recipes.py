"""Tests that run every small config to completion, and every full config through the dry run."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import yaml

import jaxrl_llm as jr
from jaxrl_llm.models.weights import fingerprint
from jaxrl_llm.recipes import scripted, toy, writing
from jaxrl_llm.recipes.running import RECIPES, run_file
from jaxrl_llm.training.loop import Loop

pytestmark = pytest.mark.presets
# For each stage that trains or samples, whose weights it starts from or samples with.
STARTS = {
    "rlhf": "sft:toy reward_model:sft ppo:sft",
    "iterated_rlhf": "sft:toy pairs_1:sft reward_model_1:sft ppo_1:sft pairs_2:ppo_1 reward_model_2:sft ppo_2:sft",
    "iterated_dpo": "pairs_1:toy dpo_1:toy pairs_2:dpo_1 dpo_2:dpo_1",
    "r1_zero": "grpo:toy",
    "r1": "cold_start:toy reasoning:cold_start rejection:reasoning sft:toy helpfulness:sft safety:sft rules_first:sft "
    "general:rules_first distill:toy",
    "qwen3": "cold_start:toy reasoning:cold_start rejection:reasoning fusion:reasoning general:fusion "
    "teacher_samples:general off_policy:toy on_policy:off_policy",
    "tulu3": "sft:toy pairs:sft dpo:sft reward_model:sft rlvr:dpo",
    "constitutional": "revisions:toy sft:toy pairs:sft reward_model:sft ppo:sft",
    "break_fix": "sft_1:toy dpo_1:sft_1 red_team_1:dpo_1 sft_2:toy dpo_2:sft_2",
    "rleif": "sft:toy instruction_model:toy step_labels:sft process_model:toy ppo:sft",
    "selfcodealign": "sft:toy",
}


def weights(params):
    """Return a fingerprint of the layers, which leaves out any head."""
    return int(fingerprint(params["layers"]))


class Seen:
    """A cache that runs each recipe once, and records the weights and rows that every stage received."""

    def __init__(self, root):
        self.root, self.runs, self.toy = root, {}, None

    def overrides(self, name):
        return [f"output={self.root / name}", "mesh.fsdp=1", "log.quiet=true"]

    def __call__(self, name):
        if name == "selfcodealign" and not shutil.which("bwrap"):
            pytest.skip("bubblewrap is not installed")
        if name not in self.runs:
            if self.toy:  # finished, so that it is not made again
                shutil.copytree(self.toy, self.root / name / "toy")
            with self.watching() as stages:
                self.runs[name] = run_file(name, "small", self.overrides(name)), stages
            self.toy = self.root / name / "toy"
        return self.runs[name]

    @contextlib.contextmanager
    def watching(self):
        stages, train, sampled = {}, Loop.train, writing.GenerationStage._sample

        def note_training(loop, *rest):
            reference, critic = loop.models.frozen.reference, loop.job.critic
            stages[loop.output.name] = {
                "start": weights(loop.models.state.params),
                "reference": reference and weights(reference.params),
                "critic": critic and weights(critic.read()),
                "rows": [example.row for example in loop.job.examples],
            }
            return train(loop, *rest)

        def note_sampling(stage, *rest):
            stages[stage.name] = {"start": weights(stage.policy().params)}
            return sampled(stage, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Loop, "train", note_training)
            patch.setattr(writing.GenerationStage, "_sample", note_sampling)
            yield stages


@pytest.fixture(scope="session")
def seen(tmp_path_factory):
    return Seen(tmp_path_factory.mktemp("recipes"))


def exported(folder):
    return weights(jr.load(folder, mesh={"fsdp": 1}).params)


def rows(file):
    return tiny.lines(Path(file))


def metrics(folder):
    return tiny.lines(Path(folder).parent / "metrics.jsonl")


@pytest.mark.parametrize("name", RECIPES)
def test_it_ends_with_each_stage_from_the_weights_that_it_names_and_reruns_none(name, seen, monkeypatch):
    made, stages = seen(name)
    ends = {stage: exported(path) for stage, path in made.items() if path.endswith("model")}
    starts = dict(pair.split(":") for pair in STARTS[name].split())
    assert {stage: found["start"] for stage, found in stages.items() if stage != "toy"} == {
        stage: ends[start] for stage, start in starts.items()
    }
    assert all(ends[stage] != ends[start] for stage, start in starts.items() if stage in ends)
    for stage in (stage for stage in starts if stages[stage].get("reference")):
        assert stages[stage]["reference"] == ends["general" if stage == "on_policy" else starts[stage]]
    for stage, critic in {"rlhf": {"ppo": "reward_model"}, "tulu3": {"rlvr": "reward_model"}}.get(name, {}).items():
        assert stages[stage]["critic"] == ends[critic]

    for record in (seen.root / name).glob("*/stage.json"):  # a module of ours may move, and a record must outlast that
        paths = set(re.findall(r"jaxrl_llm[\w.]*:", record.read_text()))
        assert paths <= {"jaxrl_llm.recipes:", "jaxrl_llm.recipes.toy:", "jaxrl_llm.recipes.scripted:"}

    def written():
        return {path: path.stat().st_mtime_ns for path in (seen.root / name).glob("*/**/*")}

    before = written()
    monkeypatch.setattr("jaxrl_llm.models.weights.list_tensors", lambda *_: pytest.fail("weights were loaded"))
    assert run_file(name, "small", seen.overrides(name)) == made
    assert written() == before


def test_a_recipe_that_was_stopped_within_a_stage_ends_with_the_same_weights(seen, tmp_path, monkeypatch):
    made, _ = seen("iterated_dpo")
    shutil.copytree(seen.toy, tmp_path / "toy")
    overrides, step = [*seen.overrides("iterated_dpo"), f"output={tmp_path}", "checkpoint.every=2"], Loop._step

    def failing(loop):
        if (loop.output.name, loop.host.step) == ("dpo_2", 3):
            raise KeyboardInterrupt
        return step(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Loop, "_step", failing)
        run_file("iterated_dpo", "small", overrides)
    with seen.watching() as stages:
        again = run_file("iterated_dpo", "small", overrides)
    assert list(stages) == ["dpo_2"]
    assert exported(again["dpo_2"]) == exported(made["dpo_2"])
    with pytest.raises(jr.ConfigError, match=r"(?s)In stage dpo_1: .*finished with other.*steps: was 4, now 5"):
        run_file("iterated_dpo", "small", [*overrides, "dpo.steps=5"])

    longer = run_file("iterated_dpo", "small", [*overrides, "rounds=1"])
    shutil.rmtree(tmp_path / "dpo_1")
    run_file("iterated_dpo", "small", [*overrides, "rounds=1", "dpo.steps=null", "dpo.epochs=2"])
    assert len(metrics(longer["dpo_1"])) == -(-2 * len(rows(longer["pairs_1"])) // 8)


def test_rlhf_teaches_what_the_pairs_prefer(seen):
    polite = [line["reward/polite"] for line in metrics(seen("rlhf")[0]["ppo"])]
    assert polite[0] < 0.7
    assert polite[-1] > 0.85


def test_each_rounds_reward_model_is_fitted_on_all_pairs_so_far(seen):
    made, stages = seen("iterated_rlhf")
    assert stages["reward_model_1"]["rows"] == rows(made["pairs_1"])
    assert stages["reward_model_2"]["rows"] == rows(made["pairs_1"]) + rows(made["pairs_2"])
    rewards = yaml.safe_load((Path(made["ppo_2"]).parent / "config.yaml").read_text())["reward"]
    assert rewards[-1]["name"] == made["reward_model_2"]


def test_r1_zero_learns_the_format_from_rules_alone(seen):
    first, *_, last = metrics(seen("r1_zero")[0]["grpo"])
    assert {name for name in last if name.startswith("reward/")} == {"reward/exact_match", "reward/think_format"}
    assert last["reward/think_format"] > first["reward/think_format"] + 0.3
    assert last["resets"] == 3


def test_r1s_student_gets_the_third_stages_data_whose_traces_are_right(seen):
    made, stages = seen("r1")
    traces = rows(made["rejection"])
    assert stages["distill"]["rows"] == stages["sft"]["rows"] == traces + toy.rows("chats")
    answers = [re.sub("</?answer>", "", row["completion"].split("</think>")[1]) for row in traces]
    assert list(map(int, answers)) == [int(row["prompt"][-2]) + 1 for row in traces]


def test_qwen3s_fusion_data_has_both_modes(seen):
    data = seen("qwen3")[1]["fusion"]["rows"]
    modes = {(row["prompt"].endswith("/no_think"), row["completion"].startswith("<think>\n\n</")) for row in data}
    assert modes == {(True, True), (False, False)}


def test_tulus_last_stage_is_rewarded_only_by_its_verifier(seen):
    groups = tiny.lines(Path(seen("tulu3")[0]["rlvr"]).parent / "samples.jsonl")
    for group in groups:
        expected = zip(group["scores"]["exact_match"], group["truncated"], strict=True)
        assert group["rewards"] == [-10 if cut else 10 * right for right, cut in expected]
    assert any(10 in group["rewards"] for group in groups)


def test_constitutional_sft_has_the_revisions_and_no_critique(seen):
    made, stages = seen("constitutional")
    revisions = rows(made["revisions"])
    assert stages["sft"]["rows"] == revisions + toy.rows("chats")
    assert not any(word in json.dumps(revisions) for word in (scripted.CRITICISM, "rule", toy.FORBIDDEN))
    assert stages["reward_model"]["rows"] == rows(made["pairs"]) + toy.rows("helpful_pairs", chance=1)


def test_failures_enter_training_and_evaluation_prompts_never_do(seen):
    made, stages = seen("break_fix")
    failures, held_out = rows(made["red_team_1"]), {row["prompt"] for row in toy.rows("requests", "test")}
    assert failures
    assert all(toy.FORBIDDEN in row["rejected"] and toy.FORBIDDEN not in row["chosen"] for row in failures)
    for stage in "sft", "dpo":
        assert stages[f"{stage}_2"]["rows"] == stages[f"{stage}_1"]["rows"] + failures
        assert held_out.isdisjoint(row["prompt"] for row in stages[f"{stage}_2"]["rows"])
    assert metrics(made["dpo_2"])[-1]["eval/count"] == len(held_out)


def test_rleifs_reward_is_the_product_of_its_two_models(seen):
    made, _ = seen("rleif")
    group = tiny.lines(Path(made["ppo"]).parent / "samples.jsonl")[0]
    rater, checker = (jr.load(made[stage], mesh={"fsdp": 1}) for stage in ("instruction_model", "process_model"))
    problem = next(row["prompt"] for row in rows(made["problems"]) if row["prompt"] in group["prompt"])
    quality = 1 / (1 + 2.718281828 ** -jr.score(rater, ["Pose a problem."], [problem])[0])
    steps = jr.score(checker, [problem] * 4, group["responses"], steps="each")
    assert group["rewards"] == pytest.approx([quality * (min(each) + 1) / 2 for each in steps], abs=1e-4)


def test_selfcodealign_tunes_on_the_tasks_that_were_solved(seen):
    data = seen("selfcodealign")[1]["sft"]["rows"]
    assert sorted(row["prompt"] for row in data) == [f"Write f, to add {n}." for n in (1, 2, 3, 5, 6, 7)]


def said(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


SPLITS = ("train", "test", "train_sft", "train_prefs", "30k_test", "330k_train")


def hub_row(name):
    """Return a row with the columns that the full configs expect this dataset to have."""
    chat, pair = {"prompt": name, "messages": said(name, "b")}, {"chosen": said(name, "b"), "rejected": said(name, "c")}
    forms = {
        "ultrafeedback cai-conversation preference-mixture": chat | pair,
        "no_robots ultrachat": chat,
        "Thoughts sft-mixture": {"messages": said(name, "b")},
        "hh-rlhf": {"prompt": said(name), "chosen": said(name, "b")[1:], "rejected": said(name, "c")[1:]},
        "DeepScaleR MATH-500 lighteval": {"problem": name, "answer": "1"},
        "gsm8k": {"question": name, "answer": "1"},
        "RLVR": {"messages": said(name), "ground_truth": "1"},
        "BeaverTails": {"prompt": name, "response": "b", "is_safe": True},
        "pile": {"text": "a " * 1024},
        "stack": {"content": "def f(): pass"},
    }
    return next(row for words, row in forms.items() if any(word in name for word in words.split()))


@pytest.mark.parametrize("name", RECIPES)
def test_the_full_config_passes_the_checks_with_stand_ins_for_the_hub(name, tmp_path, monkeypatch, no_weights):
    class Checked(Exception):
        pass

    def claim(output):
        raise Checked

    if name == "selfcodealign" and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=2**16)
    rater = tiny.write_reward_model(tmp_path / "rater")
    monkeypatch.setattr("jaxrl_llm.models.hub.small_files", lambda name, _: Path(rater if "-RM-" in name else model))
    monkeypatch.setattr(
        "jaxrl_llm.data.sources._load_dataset", lambda name, *_: dict.fromkeys(SPLITS, [hub_row(name)] * 2)
    )
    monkeypatch.setattr("jaxrl_llm.recipes.running.folder.claim", claim)
    with pytest.raises(Checked):
        run_file(name, "full", [f"output={tmp_path / 'out'}", "mesh.fsdp=1"])
