import functools
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import jax
import multimodal
import numpy as np
import pytest
import tiny
import yaml
from fake_gcs import Refusal, Store
from pictures import picture

import jaxrl_llm as jr
from jaxrl_llm.cli.main import main
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.runs import checkpoint
from jaxrl_llm.runs import folder as run_folder
from jaxrl_llm.runs.logs import Logs
from jaxrl_llm.runs.settings import Logging
from jaxrl_llm.storage import bucket, downloads, lease, local_copy, locate, publish

pytestmark = pytest.mark.slow

RUN = "gs://bucket/run"


@pytest.fixture(scope="session")
def server():
    """One for the session, since the clients read their settings once."""
    assert not {"gcsfs", "google.auth"} & sys.modules.keys(), "they would not see the mock's settings"
    with Store() as store:
        yield store
        store.shutdown()


@pytest.fixture
def store(server, monkeypatch, tmp_path_factory):
    for name, value in server.environment(tmp_path_factory.mktemp("home")).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
    monkeypatch.setattr(lease, "WRITE_GAP", 0.0)
    server.blobs.clear()
    server.writes.clear()
    server.before_write = server.after_write = lambda name: None
    yield server
    assert not server.strays  # such as a request for a machine's metadata


def refuse(ending):
    def hook(name):
        if name.endswith(ending):
            raise Refusal(403)

    return hook


def logged(store, name="metrics.jsonl"):
    return [json.loads(line) for line in store.files("run")[name].splitlines()]


def steps_present(store):
    return sorted({int(name.partition("/")[0]) for name in store.files("run/checkpoints")})


def writer(**files):
    return lambda draft: [(draft / name.replace("__", ".")).write_text(text) for name, text in files.items()]


def test_a_run_cut_off_before_a_commit_resumes_bit_for_bit(job, store, tmp_path):
    job |= {"steps": 5, "checkpoint": {"every": 2, "keep": 1}}
    whole = jr.train(**job, output=tmp_path)

    store.before_write = refuse("checkpoints/4/checksums.json")
    with pytest.raises(jr.TrainingError, match=r"checkpoint could not be written to gs://.*Storage Object User"):
        jr.train(**job, output=RUN)
    assert (steps_present(store), run_folder.saved_steps(locate(RUN))) == ([2, 4], [2])
    assert len(logged(store)) > 2
    store.put("run/.parts/left", b"by a killed run")

    def logs_come_first(name):
        if name.split("/")[3:] == ["checksums.json"]:
            lag.append(int(name.split("/")[2]) - min(logged(store, log)[-1]["step"] for log in run_folder.LOGS))

    lag, store.before_write, store.after_write = [], lambda name: None, logs_come_first
    resumed = jr.train(**job, output=RUN)
    assert max(lag) <= 0
    np.testing.assert_array_equal(tiny.flat(resumed.params), tiny.flat(whole.params))
    assert tiny.untimed(logged(store)) == tiny.untimed(resumed.metrics) == tiny.untimed(whole.metrics)
    files = store.files("run")
    for name in ("samples.jsonl", "model/model.safetensors", "model/config.json"):
        assert files[name] == (tmp_path / name).read_bytes()
    assert {name.partition("/")[0] for name in files} == {"discarded", *(path.name for path in tmp_path.iterdir())}
    assert steps_present(store) == [5]


def test_a_stored_run_keeps_its_best_and_can_be_loaded_and_exported(job, store, tmp_path, capsys):
    def reward(trainer_state):
        return [[9, 1, 4][trainer_state.global_step] + tie / 100 for tie in range(8)]

    weights = {}
    keys = {"reward": reward, "steps": 3, "checkpoint": {"every": 1, "keep": 1, "best": "reward"}, "output": RUN}
    store.put("run/config.yaml", b"record: {format: 1}")
    store.put("run/checkpoints/9/params/half", b"from a run that was killed in its first save")
    run = jr.train(**job | keys, callbacks=lambda metrics, run: weights.update({run.step: tiny.flat(run.params)}))
    assert steps_present(store) == [1, 3]
    run.save("gs://bucket/saved")
    with pytest.raises(jr.ConfigError, match="is not empty"):
        run.save("gs://bucket/saved")
    assert main(["export", RUN, "gs://bucket/best", "--checkpoint", "best"]) == 0
    for name, step in {"run": 3, "run/model/": 3, "saved": 3, "best": 1}.items():
        np.testing.assert_array_equal(tiny.flat(jr.load(f"gs://bucket/{name}").params), weights[step])

    (tmp_path / "rows.json").write_text(json.dumps(tiny.ROWS))
    job |= {"data": {"eval": str(tmp_path / "rows.json")}, "reward": f"{tiny.__file__}:vowels"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "job.yaml"), f"model={RUN}", "--into", "gs://bucket/evals/rows.jsonl"]) == 0
    assert len(store.files("evals")["rows.jsonl"].splitlines()) == len(tiny.ROWS)
    assert json.loads(capsys.readouterr().out)["eval/count"] == len(tiny.ROWS)


@pytest.mark.parametrize("export", [False, True])
def test_a_copy_that_lacks_its_checksums_is_refused_untouched(job, store, request, export):
    jr.train(**job | {"checkpoint": {"export": export}}, output=RUN)
    bucket.remove(locate(f"{RUN}/checkpoints/2/checksums.json"))
    before = store.files("run")
    request.getfixturevalue("no_weights")
    with pytest.raises(jr.Error, match="finish the copy"):
        jr.train(**job, output=RUN)
    assert store.files("run") == before
    assert (steps_present(store), len(logged(store))) == ([2], 2)


def test_events_and_a_trace_reach_the_bucket_and_a_resume_replaces_the_events(job, store, tmp_path):
    job |= {"output": RUN, "log": {"quiet": True, "tensorboard": True}}
    jr.train(**job | {"steps": 1})
    run = jr.train(**job | {"steps": 3, "profile": True})
    ((name, content),) = store.files("run/tensorboard").items()
    (tmp_path / name).write_bytes(content)
    assert tiny.events(tmp_path)["reward"] == [(line["step"], pytest.approx(line["reward"])) for line in run.metrics]
    assert [name for name, content in store.files("run/profile").items() if name.endswith(".xplane.pb") and content]


def test_a_damaged_checkpoint_is_copied_aside_and_a_run_may_move_from_a_disk(job, store, tmp_path, caplog):
    job |= {"data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}, "checkpoint": {"every": 1}}
    whole = jr.train(**job, output=tmp_path)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        store.put(f"run/{path.relative_to(tmp_path)}", path.read_bytes())
    name, content = max(store.files("run/checkpoints/2").items(), key=lambda file: len(file[1]))
    store.put(f"run/checkpoints/2/{name}", content[:-1] + bytes([content[-1] ^ 1]))
    damaged = store.files("run/checkpoints/2")

    resumed = jr.train(**job, output=RUN)
    assert f"{name} does not match its checksum. It is now 2.damaged" in caplog.text
    assert store.files("run/checkpoints/2.damaged") == damaged
    for params in (resumed.params, jr.load(RUN, checkpoint=2).params):
        np.testing.assert_array_equal(tiny.flat(params), tiny.flat(whole.params))
    assert store.files("run")["evaluations.jsonl"] == (tmp_path / "evaluations.jsonl").read_bytes()


@pytest.mark.parametrize("moment", ["between steps", "during a save"])
def test_a_run_that_is_taken_over_stops_and_commits_nothing_more(job, store, moment):
    def take_over(now):
        if now:
            store.put("run/.lock", b"process 7 on elsewhere\n")
            store.writes.clear()

    if moment == "between steps":
        job["callbacks"] = lambda metrics: take_over(metrics["step"] == 2 and not await_commit(store, 1))
    else:
        store.after_write = lambda name: take_over("checkpoints/2/" in name)
    with pytest.raises(jr.TrainingError, match=r"taken over gs://bucket/run \(process 7 on elsewhere\)"):
        jr.train(**job, checkpoint={"every": 1, "keep": 1}, output=RUN)
    assert run_folder.saved_steps(locate(RUN)) == [1]
    assert all(write.name.startswith("run/checkpoints/2/") for write in store.writes)
    assert moment == "during a save" or not store.writes
    assert not store.files("run/model")


def await_commit(store, step):
    deadline = time.monotonic() + 30
    while f"run/checkpoints/{step}/checksums.json" not in store.blobs and time.monotonic() < deadline:
        time.sleep(0.01)


def test_a_command_that_is_refused_leaves_the_folder_to_its_owner(job, store):
    with pytest.raises(jr.ConfigError, match="Another run is using"):
        jr.train(**job, output=RUN, callbacks=lambda metrics: jr.train(**job, output=RUN))
    store.put("run/metrics.jsonl", b'{"step": 1}\n')
    store.put("other/model/notes.txt", b"mine")
    store.writes.clear()
    with pytest.raises(jr.ConfigError, match="seed: was 0, now 1"):
        jr.train(**job, output=RUN, seed=1)
    with pytest.raises(jr.ConfigError, match="holds a model that is not a run's"):
        jr.train(**job, output="gs://bucket/other")
    assert not store.writes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output": "gs://absent/run"}, "bucket of gs://absent/run does not exist"),
        ({"output": "gs://private/run"}, "cannot be read.*Forbidden.*credentials"),
        ({"output": "gs://members/run"}, "cannot be read.*401.*credentials"),
        ({"output": RUN}, "cannot be written.*Storage Object User"),
        ({"output": "gs://"}, "Write gs://BUCKET/FOLDER"),
        ({"output": "gs://bucket/run[1]"}, "Write gs://BUCKET/FOLDER"),
        ({"model": "gs://bucket/nothing"}, "gs://bucket/nothing does not exist"),
    ],
)
def test_a_bad_bucket_is_named_before_weights_load(job, store, no_weights, keys, message):
    store.before_write = refuse("")
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job | keys)


def test_each_log_line_is_uploaded_once_and_a_name_is_not_written_too_often(store, monkeypatch):
    def lose_one_answer(name):
        if name == "run/metrics.jsonl" and len(logged(store)) == 2:
            raise Refusal(503)

    monkeypatch.setattr(lease, "WRITE_GAP", 0.2)
    monkeypatch.setattr(lease, "SEND_EVERY", 0.0)
    run, store.after_write = locate(RUN), lose_one_answer
    with run_folder.claim(run):
        for step in range(1, 5):
            run_folder.append(run / "metrics.jsonl", [{"step": step}])
            assert logged(store) == [{"step": i + 1} for i in range(step)]
    sizes = [write.uploaded or 0 for write in store.writes if write.name != "run/.lock"]
    assert sum(sizes) == len(store.files("run")["metrics.jsonl"])
    assert min(np.diff([write.time for write in store.writes if write.name == "run/metrics.jsonl"])) >= 0.2


def test_an_upload_holds_one_shard_at_a_time_and_leaves_the_old_model_until_it_is_whole(store):
    def shards():
        yield writer(config__json="new")
        for number in (1, 2):
            assert not any(path.exists() for path in local)
            yield functools.partial(shard, number)

    def shard(number, draft):
        local.append(draft / f"model-{number}.safetensors")
        local[-1].write_bytes(bytes([number]) * 6 * 2**20)  # large enough to be sent in pieces

    local, run = [], locate(RUN)
    publish(run / "model", [writer(config__json="old", model__safetensors="old", notes="mine")])
    assert run_folder.is_used(run)
    store.before_write = refuse("model-2.safetensors")
    with pytest.raises(jr.ConfigError, match="cannot be written"):
        publish(run / "model", shards(), ["model*.safetensors*"])
    assert store.files("run/model") == {"config.json": b"old", "model.safetensors": b"old", "notes": b"mine"}
    with pytest.raises(jr.ConfigError, match="cannot be written"):
        publish(run / "first", shards(), ["model*.safetensors*"])
    with pytest.raises(jr.ConfigError, match="upload is unfinished"):
        jr.load(f"{RUN}/first")

    store.before_write = lambda name: None
    publish(run / "model", shards(), ["model*.safetensors*"])
    assert [write.name for write in store.writes if write.uploaded is not None][-1] == "run/model/config.json"
    assert list(store.files("run/model")) == ["config.json", "model-1.safetensors", "model-2.safetensors", "notes"]
    assert (local_copy(run / "model", ["model-2*"]) / "model-2.safetensors").read_bytes() == b"\2" * 6 * 2**20
    assert store.files("run/model")["config.json"] == b"new"


def test_a_local_copy_is_never_stale_and_goes_once_it_is_outdated_and_unused(store):
    def fetch(_=None):
        return local_copy(locate("gs://bucket/files"), ["*.json"])

    for name in ("a.json", "b.json", "c.txt", "deep.json/d.json"):
        store.put(f"files/{name}", b"old")
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(fetch, range(4)))
    assert sorted(path.name for path in first.glob("[!.]*")) == ["a.json", "b.json"]
    store.put("files/a.json", b"new")
    del store.blobs["files/b.json"]
    assert {path.name: path.read_bytes() for path in fetch().glob("[!.]*")} == {"a.json": b"new"}
    assert (first / "a.json").read_bytes() == b"old"
    downloads._IN_USE.pop(first).close()  # as when the process ends
    fetch()
    assert not first.exists()


def test_killed_local_drafts_are_cleared(tmp_path):
    for name in ("model", "adapter", "base", "tokenizer"):
        (tmp_path / f".{name}.x1y2/draft").mkdir(parents=True)
    with run_folder.claim(tmp_path):
        assert os.listdir(tmp_path) == [".lock"]


def test_a_local_folder_needs_nothing_of_googles(tmp_path):
    code = f"""
import sys, jaxrl_llm.cli.main
from jaxrl_llm.storage import locate, publish
from jaxrl_llm.runs import folder
with folder.claim(run := locate({str(tmp_path)!r})):
    folder.write_config(run, {{}}), folder.rewind(run, 0), publish(run / "model", []), folder.is_used(run)
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"gcsfs", "fsspec", "etils", "google.auth", "google.cloud"} & set(modules)


def test_compiled_programs_stay_with_the_run_and_only_its_training_reads_them(store, kept, job):
    hits = []

    def probe(metrics):
        """Compile a program that is new to the process, and note whether the cache had it."""
        events = []

        def listen(event, **_):
            events.append(event)

        def probed(x):
            return 3 * x + 1

        jax.monitoring.register_event_listener(listen)
        assert jax.jit(probed)(2) == 7
        jax.monitoring.unregister_event_listener(listen)
        hits.append("/jax/compilation_cache/cache_hits" in events)

    def train(steps, output=RUN):
        jr.train(**job | {"steps": steps, "output": output, "callbacks": probe})

    train(1)
    train(2)
    (entry,) = [name for name in bucket.files(locate(RUN)) if "probed" in name]
    assert entry.startswith("programs/")
    assert not list(kept.rglob("*probed*"))
    bucket.write(locate(RUN) / entry, b"damaged")
    train(4)
    assert hits == [False, True, False, True]

    for name in bucket.files(locate(RUN)):
        bucket.write(locate("gs://bucket/copy") / name, bucket.read(locate(RUN) / name))
    train(5, "gs://bucket/copy")
    assert not hits[-1]

    loaded = jr.load(RUN, mesh={"fsdp": 1})
    assert jax.config.jax_compilation_cache_dir is None
    jr.generate(loaded, "say", max_new_tokens=3)
    assert list(kept.glob("*/*"))


def test_a_file_that_is_damaged_on_its_way_is_noticed(store, model, monkeypatch):
    def spoil(name):
        if name.endswith(".safetensors"):
            store.put(name, store.blobs[name].content[:-1] + b"\xff")

    def spoilt_download(remote, local):
        get_file(remote, local)
        Path(local).write_bytes(b"?" + Path(local).read_bytes()[1:])

    model.save("gs://bucket/model")
    before, store.after_write = store.files("model"), spoil
    with pytest.raises(jr.Error, match="does not match its checksum"):
        model.save("gs://bucket/model", overwrite=True)
    assert store.files("model") == before
    get_file = bucket.client().get_file
    monkeypatch.setattr(bucket.client(), "get_file", spoilt_download)
    with pytest.raises(jr.Error, match="does not match its checksum"):
        jr.load("gs://bucket/model")


def test_a_checkpoints_arrays_are_compared_with_what_was_sent(job, store, monkeypatch):
    def save(path, arrays):
        if "params" not in arrays:  # This is the trial write at the start.
            return send(path, arrays)
        return send(path, arrays | {"params": arrays["params"] | {"norm": arrays["params"]["norm"] + 1}})

    send = checkpoint.ocp.save_checkpointables_async
    monkeypatch.setattr(checkpoint.ocp, "save_checkpointables_async", save)
    jr.train(**job | {"steps": 1, "checkpoint": {"export": False}}, output=RUN)
    with pytest.raises(jr.Error, match="params/norm does not match its checksum"):
        jr.load(RUN)


def test_a_rescued_checkpoint_outlives_a_save_of_its_step_that_is_cut_off(job, store):
    def reward(responses, trainer_state):
        if trainer_state.global_step == 1 and faults:
            raise faults.pop()
        return tiny.vowels(responses)

    faults = [KeyError("in the last evaluation")]
    job |= {"reward": reward, "steps": 1, "data": {"train": tiny.ROWS, "eval": tiny.ROWS[:2]}, "output": RUN}
    job["checkpoint"] = {"export": False}
    with pytest.raises(jr.RewardError):
        jr.train(**job)
    store.before_write = refuse("checkpoints/1/checksums.json")
    with pytest.raises(jr.TrainingError, match="checkpoint could not be written"):
        jr.train(**job)
    assert run_folder.saved_steps(locate(RUN)) == [1]
    rescued = tiny.flat(jr.load(RUN).params)
    store.before_write = lambda name: None
    np.testing.assert_array_equal(tiny.flat(jr.train(**job).params), rescued)
    assert steps_present(store) == [1]
    assert "eval/reward" in logged(store)[-1]


def test_a_failed_upload_of_a_log_costs_no_step_and_no_line(job, store):
    def refuse_logs(metrics):
        store.before_write = refuse(".jsonl")

    job |= {"checkpoint": {"export": False}, "output": RUN}
    with pytest.raises(jr.Error, match="jsonl cannot be written"):
        jr.train(**job, callbacks=refuse_logs)
    assert run_folder.saved_steps(locate(RUN)) == [2]
    store.before_write = lambda name: None
    jr.train(**job)
    assert [line["step"] for line in logged(store)] == [1, 2]
    assert {line["step"] for line in logged(store, "samples.jsonl")} == {1, 2}


def test_a_run_in_a_bucket_keeps_its_towers_and_exports_whole(store, job, tmp_path):
    original = multimodal.write_multimodal(tmp_path / "original")
    jr.load(original, mesh={"fsdp": 1}).save("gs://bucket/start")
    run = jr.train(**job | {"model": "gs://bucket/start", "steps": 1}, output=RUN)
    bucket.remove_folder(locate("gs://bucket/start"))
    assert main(["export", RUN, str(tmp_path / "export")]) == 0
    multimodal.assert_whole(tmp_path / "export", run.model)


def test_a_run_in_a_bucket_is_forked_into_a_bucket(job, store):
    job |= {"checkpoint": {"every": 1, "export": False}}
    parent = jr.train(**job, output=RUN)
    before = store.files("run")
    fork = jr.fork(f"{RUN}@1", RUN.replace("/run", "/fork"), data=job["data"])
    assert tiny.untimed(fork.metrics) == tiny.untimed(parent.metrics)
    assert (tiny.flat(fork.params) == tiny.flat(parent.params)).all()
    assert store.files("run") == before


def test_a_later_launch_does_not_repeat_a_thumbnail(store):
    run = locate(RUN)
    first, second = (read_image(picture(seed)) for seed in range(2))
    for step, images in enumerate([[first], [first, second]], 1):
        prompt = [{"role": "user", "content": "<image>" * len(images), "image_parts": images}]
        with lease.hold(run), Logs(run, Logging()) as logs:
            logs.write({"step": step}, [{"step": step, "prompt": prompt}])
    assert [list(line["thumbnails"]) for line in logged(store, "samples.jsonl")] == [[repr(first)], [repr(second)]]
