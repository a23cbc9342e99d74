import errno
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from fake_gcs import Store
from reports import RECORD, embedded, group, learning, lines, sigmoid, write_run

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.report.run_logs import read_groups


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reported(*folders):
    assert main(["report", *map(str, folders)]) == 0
    return embedded(Path("report.html"))["runs"]


def curves(run):
    return {curve["name"]: curve | run["axes"][curve["axis"]] for curve in run["curves"]}


def test_a_real_run_is_reported_as_it_was_logged(job):
    trained = jr.train(**job | {"data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}}, output="run")
    (run,) = reported("run")
    assert curves(run)["reward"]["y"] == pytest.approx([line["reward"] for line in trained.metrics[1:]], rel=1e-5)
    assert curves(run)["eval/reward"]["step"] == [0, 2]
    assert curves(run)["eval/reward"]["high"][0] == pytest.approx(trained.metrics[0]["eval/reward:high"], rel=1e-5)
    assert dict(run["settings"])["rollout.group_size"] == "4"
    logged = json.loads(Path("run/samples.jsonl").read_text().splitlines()[0])
    shown = run["samples"]["steps"][0]["groups"][0]["responses"]
    for key in ("reward", "advantage"):
        assert [response[key] for response in shown] == pytest.approx(logged[f"{key}s"], rel=1e-5)


def test_a_step_is_split_by_phase_and_overlap_is_noticed():
    lagged = [{"step": 1, "time/step": 2, "time/generate": 2, "time/update": 1.5}]
    plain, lagged = reported(write_run(Path("a"), learning()), write_run(Path("b"), lagged))
    assert plain["times"]["phases"] == {"generate": 1, "score": 0.25, "update": 0.5, "other": 0.25}
    assert curves(plain)["eval/reward"]["time"][:3] == [0, 4, 8]
    assert (plain["times"]["overlap"], lagged["times"]["overlap"], lagged["times"]["phases"]["other"]) == (0, 1, 0)


@pytest.mark.parametrize("counted", [True, False])
def test_compilation_is_kept_apart_from_an_ordinary_step_and_out_of_the_fit(counted):
    metrics = learning()
    for line in metrics[1:]:
        step = line["step"]
        if step in (1, 7, 21):  # The run was resumed at step 21.
            line |= {"time/step": 102, "time/compute": 204, "time/update": 100.5}
        if counted:
            line["compilations"] = 9 if 7 <= step < 21 else 5
    slow, plain = reported(write_run(Path("a"), metrics), write_run(Path("b"), learning()))
    assert slow["times"] == plain["times"] | {"compilation": 300, "compiled": 3, "total": 380, "guessed": not counted}
    assert (slow["scaling"], slow["axes"][0]) == (plain["scaling"], plain["axes"][0])


def test_a_slow_step_that_compiled_nothing_counts_as_compute():
    metrics = [{"step": step, "time/step": 90 if step == 3 else 1, "compilations": 5} for step in range(1, 6)]
    (run,) = reported(write_run(Path("a"), metrics))
    assert (run["times"]["compilation"], run["times"]["median"], run["axes"][0]["time"][-1]) == (0, 1, 94)


def test_the_best_score_is_the_lowest_loss_and_a_forks_own():
    metrics = [{"step": step, "eval/loss": loss, "time/step": 1} for step, loss in enumerate([5, 1, 4, 2, 3])]
    metrics[0]["eval/reward"] = 1  # As if an ancestor had been evaluated by a reward.
    record = RECORD | {"parent": {"run": "gone", "step": 2}}
    whole, fork = reported(write_run(Path("a"), metrics), write_run(Path("b"), metrics, record=record))
    for run, steps in [(whole, [0, 4, 1]), (fork, [2, 4, 3])]:
        assert [run["scores"][which]["step"] for which in ("first", "final", "best")] == steps
    assert (fork["fork"], fork["times"]["steps"]) == ({"step": 2, "path": "gone", "parent": None}, 2)


def test_the_fit_is_of_held_out_reward_where_there_is_enough_and_counts_every_device():
    # Step n's batch was sampled after n - 1 steps.
    training = [{"step": n + 1, "time/compute": 4, "reward": sigmoid(4 * n, 0, 0.6, 3, 50)} for n in range(60)]
    training[-1]["eval/reward"] = 0.5
    held_out, trained = (
        r["scaling"] for r in reported(write_run(Path("a"), learning()), write_run(Path("b"), training))
    )
    for found, series, truth in [(held_out, "eval/reward", (0.8, 2, 30)), (trained, "reward", (0.6, 3, 50))]:
        assert found["series"] == series
        assert [found["fit"][name][0] for name in ("ceiling", "exponent", "middle")] == pytest.approx(truth, rel=2e-3)


def test_a_long_run_is_thinned_and_keeps_its_spikes_and_nulls():
    odd = {54_321: 900.0, 77_777: -5.0, 12_345: None}
    (run,) = reported(write_run(Path("a"), ({"step": n, "loss": odd.get(n, 1.0)} for n in range(1, 100_001))))
    loss = curves(run)["loss"]
    assert (len(loss["y"]), loss["from"][543], loss["step"][543], loss["step"][-1]) == (1000, 54_301, 54_400, 100_000)
    assert (loss["max"][543], loss["min"][777], loss["nulls"]) == (900, -5, [123])
    assert (loss["y"][543], loss["y"][123]) == (9.99, 1)


def test_samples_are_bounded_and_spread_over_the_run():
    log = lines(group(step, prompt="x" * 1000) for step in range(1, 2001)).encode()
    for room, fewest in [(100_000, 50), (10**9, 500), (0, 2)]:
        found = read_groups(io.BytesIO(log), room)
        steps = [entry["step"] for entry in found["steps"]]
        assert (steps[0], steps[-1], found["logged"]) == (1, 2000, {"steps": 2000, "groups": 2000})
        assert fewest <= len(steps) <= 500
        assert np.diff(steps).max() <= 2 * 2000 / len(steps)
        assert len(json.dumps(found)) < 1.05 * room + 4000


def test_a_line_being_written_is_no_damage_but_a_broken_one_is_counted():
    folder = write_run(Path("a"))
    broken = '{"step": 2, "lo\n[1]\n\xff\n'
    odd = '{"step": 3, "loss": NaN, "note": "text"}\n'
    (folder / "metrics.jsonl").write_text(lines([{"step": 1, "loss": 2}]) + broken + odd + '{"step": 4, "loss": 1')
    (folder / "samples.jsonl").write_text(lines([group(1)]) + broken + lines([group(3)])[:-20])
    (run,) = reported(folder)
    assert {name: curve["y"] for name, curve in curves(run).items()} == {"loss": [2, None]}
    assert (run["step"], run["damaged"], run["samples"]["damaged"], len(run["samples"]["steps"])) == (3, 3, 3, 1)


def test_a_run_that_cannot_be_read_is_left_out_of_a_folders_report(capsys):
    write_run(Path("runs/good"))
    write_run(Path("runs/newer"), record=RECORD | {"format": 99})
    assert [run["name"] for run in reported("runs")] == ["good"]
    assert "has format 99" in capsys.readouterr().err


def test_runs_are_named_by_what_tells_them_apart_and_stages_keep_their_order():
    for day, name in enumerate(["one/run", "two/run", "rlhf/sft", "rlhf/ppo", "alone"], 1):
        write_run(Path(name), record=RECORD | {"started": f"2026-01-0{day}"})
    Path("rlhf/rows").mkdir()
    names = [run["name"] for run in reported("one/run", "two/run", "rlhf", "alone", "./alone/")]
    assert names == ["one/run", "two/run", "sft", "ppo", "alone"]
    assert [run["name"] for run in reported(".")] == ["one/run", "two/run", "rlhf/sft", "rlhf/ppo", "alone"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rnu"], "does not exist. Did you mean 'run'"),
        (["empty"], "is not a run folder, and holds none"),
        (["notes.html"], "is not a run folder"),
        (["run/metrics.jsonl"], "is a part of a run. Name the run's folder"),
        (["bare"], "its config.yaml is missing or cannot be read"),
        (["newer"], "has format 99"),
        (["s3://bucket/run"], "which is not supported"),
        (["run", "--into", "notes.html"], "exists and is not a report"),
        (["run", "--into", "run/samples.jsonl"], "exists and is not a report"),
        (["run", "--into", "empty"], "is a folder. Name a file"),
        (["run", "--into", "notes.html/report.html"], "cannot be written"),
        (["run", "--into", "gs://bucket/report.html"], "is written to a local file"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(arguments, message, capsys):
    write_run(Path("run"))
    write_run(Path("newer"), record=RECORD | {"format": 99})
    (write_run(Path("bare")) / "config.yaml").unlink()
    Path("empty").mkdir()
    Path("notes.html").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert main(["report", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_a_full_disk_leaves_the_last_report(monkeypatch, capsys):
    def fill(path, *_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = reported(write_run(Path("run"), learning()))
    monkeypatch.setattr(Path, "write_text", fill)
    assert main(["report", "run"]) == 1
    assert "Free some space" in capsys.readouterr().err
    assert (embedded(Path("report.html"))["runs"], sorted(os.listdir())) == (before, ["report.html", "run"])


def test_runs_in_a_bucket_are_read_and_jax_is_never_imported(tmp_path):
    folder = write_run(Path("run"), learning(), [group(1)])
    code = (
        "import sys; from jaxrl_llm.cli.main import main; "
        "sys.exit(main(['report', 'gs://bucket/runs', 'run']) or 'jax' in sys.modules)"
    )
    with Store() as store:
        for path in folder.iterdir():
            store.put(f"runs/far/{path.name}", path.read_bytes())
        environment = {name: x for name, x in os.environ.items() if name != "GOOGLE_APPLICATION_CREDENTIALS"}
        done = subprocess.run([sys.executable, "-c", code], env=environment | store.environment(tmp_path), check=False)
        store.shutdown()
    assert (done.returncode, store.strays) == (0, [])
    far, near = embedded(Path("report.html"))["runs"]
    assert far == near | {"name": "far"}
