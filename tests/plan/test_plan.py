"""Plans made from shapes. Those that the TPU compiler makes are in tests/accelerators."""

import json
import re
import sys

import pytest
import tiny
import yaml

from jaxrl_llm.cli.main import main

pytestmark = [pytest.mark.usefixtures("no_weights"), pytest.mark.slow]
QWEN3_8B = {"model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288}
QWEN3_8B |= {
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "dtype": "bfloat16",
}
WEIGHTS = 8.19e9


@pytest.fixture
def plan(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    job = {"model": str(tmp_path), "batch_size": 64, "rollout": {"group_size": 8, "max_new_tokens": 1024}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))

    def plan(hardware, *overrides):
        status = main(
            ["plan", str(tmp_path / "job.yaml"), "--hardware", hardware, "--prompt-tokens", "512", *overrides]
        )
        return status, "".join(capsys.readouterr())

    return plan


def figure(text, label):
    return float(re.search(rf"{label} +([\d.]+) (GiB|s)", text)[1])


@pytest.mark.quick
@pytest.mark.parametrize("chips", [8, 32])
def test_gpu_memory_and_time_are_arithmetic_and_say_so(plan, chips):
    status, text = plan(f"h100-{chips}")
    assert (status, "It fits." in text) == (0, True)
    assert "estimated from shapes; nothing was compiled" in text
    assert "roofline estimate" in text
    found = [figure(text, label) for label in ("parameters", "optimizer", "frozen")]
    assert found == pytest.approx([size * WEIGHTS / chips / 2**30 for size in (4, 8, 2)], abs=0.01)
    products = 2 * (WEIGHTS - 151_936 * 4096) * 64 * (512 + 8 * 1024)  # a forward pass; attention adds some 4%
    assert figure(text, "s, update") == pytest.approx(1.04 * 4 * products / (chips * 989e12), rel=0.01)


def test_a_method_that_samples_nothing_has_no_decoding_and_a_reward_model_counts(plan, tmp_path):
    status, text = plan("h100-32", "method=dpo", "rollout.group_size=null")
    assert (status, "each with 2 responses of 1024" in text, "ecod" in text) == (0, True, False)
    (tmp_path / "rm").mkdir()
    reward_model = QWEN3_8B | {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    (tmp_path / "rm/config.json").write_text(json.dumps(reward_model))
    text = plan("h100-32", f"reward={tmp_path / 'rm'}")[1]
    assert figure(text, "reward models") == pytest.approx(2 * (WEIGHTS - 151_936 * 4096) / 32 / 2**30, abs=0.01)


def test_a_hybrids_recurrent_layers_take_no_cache_for_longer_responses(plan, tmp_path):
    def peak_in_decode(family, new_tokens):
        (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B | {"model_type": family}))
        keys = ["batch_size=8", "rollout.mesh.data=8", f"rollout.max_new_tokens={new_tokens}"]
        return figure(plan("h100-8", *keys)[1], "peak in decode")

    layer_gib = 8 * 4096 * 2 * 8 * 128 * 2 / 2**30  # responses * more tokens * (key, value) * heads * size * bytes
    for family, attention_layers in {"qwen3": 36, "qwen3_5_text": 9}.items():
        growth = peak_in_decode(family, 8192) - peak_in_decode(family, 4096)
        assert growth == pytest.approx(attention_layers * layer_gib, abs=0.02)


def test_a_lag_adds_a_copy_of_the_weights(plan):
    assert figure(plan("h100-32", "rollout.lag=1")[1], "actors' copy") == pytest.approx(
        2 * WEIGHTS / 32 / 2**30, abs=0.01
    )


def splits(text):
    """The seconds to sample, update, transfer and step, and whether it fits, by the number of sampling devices."""
    rows = re.findall(r"^ +(\d+) : \d+ +(\S+) +(\S+) +(\S+) +(\S+)(  does not fit)?$", text, re.MULTILINE)
    return {int(count): (*map(float, seconds), not unfit) for count, *seconds, unfit in rows}


def test_separate_devices_have_their_own_memory_and_time_and_a_transfer_joins_them(plan):
    status, text = plan("h100-24", "rollout.lag=1", "rollout.devices=8", "rollout.mesh.data=8")
    assert (status, "16 device(s) that train and 8 that sample" in text) == (0, True)
    training, sampling = text.split("Memory per sampling device")
    assert figure(training, "optimizer") == pytest.approx(8 * WEIGHTS / 16 / 2**30, abs=0.01)
    assert ("actors' copy" in training, "peak in decode" in training, "peak in update" in sampling) == (False,) * 3
    assert figure(sampling, "actors' copy") == pytest.approx(2 * WEIGHTS / 8 / 2**30, abs=0.01)

    products = 2 * (WEIGHTS - 151_936 * 4096) * 64 * (512 + 8 * 1024)
    update = 1.04 * 4 * products / (16 * 989e12)
    token = 36 * 2 * 8 * 128 * 2  # layers * (key, value) * heads * size * bytes
    decode = 1024 * (2 * WEIGHTS + 64 * (512 + 512) * token) / 3.35e12  # each device reads a replica and 64 sequences
    transfer = 2 * WEIGHTS / 8 / 50e9  # eight devices each send an eighth
    found = [figure(text, f"s, {phase}") for phase in ("decode", "update", "transfer")]
    assert found == pytest.approx([decode, update, transfer], rel=0.01)
    assert figure(text, "estimated:") == pytest.approx(transfer + figure(text, r"\(prefill") + decode, rel=0.01)


def test_the_suggested_split_is_the_fastest_that_fits_and_follows_the_work(plan):
    def suggested(*keys):
        text = plan("h100-24", "rollout.lag=1", "rollout.devices=8", *keys)[1]
        return int(re.search(r"Suggested: rollout.devices=(\d+)\. That is an estimate", text)[1]), splits(text)

    # Decoding reads a cache that grows, so its time grows faster with the length than the update's does.
    count, table = suggested("rollout.max_new_tokens=8192")
    assert (count, list(table)) == (16, [8, 16])  # Only whole hosts move.
    assert table[16][1] == pytest.approx(2 * table[8][1], rel=0.01)  # Half as many devices update,
    assert table[16][2] == pytest.approx(2 * WEIGHTS / 8 / 50e9, rel=0.01)  # and eight still send the weights.
    assert suggested("rollout.max_new_tokens=8192", "passes=8")[0] == 8

    # Four devices divide the model's width of 4096, and hold a quarter each. Three, five, six or seven would not.
    text = plan("h100-8", "rollout.lag=1", "rollout.devices=1")[1]
    assert [count for count, row in splits(text).items() if row[-1]] == [4]
    assert "Suggested: rollout.devices=4" in text


def test_with_lora_the_sampling_devices_keep_the_base_and_only_the_adapter_is_sent(plan):
    keys = "model.lora={rank: 16, targets: [q]}", "rollout.lag=1", "rollout.devices=4"
    text = plan("h100-8", *keys)[1]
    assert figure(text.split("per sampling device")[1], "frozen") == pytest.approx(2 * WEIGHTS / 4 / 2**30, abs=0.01)
    assert splits(text)[4][2] == pytest.approx(36 * 2 * 4096 * 16 * 4 / 4 / 450e9, rel=0.01)


def test_a_lower_precision_sampler_halves_decodings_weights_and_cache_but_not_evaluations(plan):
    keys = "model.dtype=float32", "rollout.mesh.tensor=8", "rollout.cache_tokens=8192", "data.eval=test.jsonl"
    wide, narrow = (plan("h100-8", *keys, f"rollout.dtype={dtype}")[1] for dtype in ("float32", "bfloat16"))
    saved = 2 * (2 * WEIGHTS + (8192 + 64) * 36 * 2 * 8 * 128) / 8 / 2**30  # two layouts, and the pool
    assert figure(wide, "peak in decode") - figure(narrow, "peak in decode") == pytest.approx(saved, abs=0.02)
    assert figure(wide, r"\(prefill") == pytest.approx(6 * figure(narrow, r"\(prefill"), rel=0.01)
    for same in ("peak in evaluation", "peak in update", "s, update"):
        assert figure(wide, same) == figure(narrow, same)


def test_a_critics_network_counts_without_its_output_embedding(plan):
    own, head = (plan("h100-32", "method.name=ppo", f"method.critic.network={kind}")[1] for kind in ("own", "shared"))
    assert figure(own, "critic") == pytest.approx(12 * (WEIGHTS - 151_936 * 4096) / 32 / 2**30, abs=0.01)
    assert figure(head, "critic") == 0
    assert figure(own, "s, update") == pytest.approx(2 * figure(head, "s, update"), rel=0.01)


@pytest.mark.parametrize("method", ["ppo", "rlhf", "trpo"])
def test_the_default_microbatch_leaves_room_for_what_a_method_adds(plan, method):
    assert plan("h100-8", f"method.name={method}", "batch_size=256", "rollout.group_size=1")[0] == 0


def test_what_does_not_fit_exits_with_1_and_its_advice_works(plan):
    status, text = plan("h100", "batch_size=8")
    assert (status, "It does not fit" in text, "set model.lora" in text) == (1, True, True)
    assert plan("h100", "batch_size=8", "model.lora.rank=16")[0] == 0
    status, text = plan("h100-8", "microbatch_tokens=32768", "model.remat=light")
    assert (status, "set model.remat=full" in text, "For sampling" in text) == (1, True, False)
    assert plan("h100-8", "microbatch_tokens=32768", "model.remat=full")[0] == 0
    evaluating = "data.eval=test.jsonl", "eval.batch_size=4096"
    assert plan("h100-8", *evaluating)[0] == 0  # samples wait for a slot
    status, text = plan("h100-8", *evaluating, "rollout.slots=4096", "rollout.cache_tokens=100000000")
    assert (status, "lower eval.batch_size" in text) == (1, True)
    large = "batch_size=256", "rollout.slots=512", "rollout.cache_tokens=500000", "rollout.mesh.tensor=1"
    status, text = plan("h100-8", *large, "rollout.max_new_tokens=1200")
    assert (status, "set rollout.cache_dtype=float8" in text) == (1, True)
    assert plan("h100-8", *large, "rollout.max_new_tokens=1200", "rollout.cache_dtype=float8")[0] == 0
    assert plan("h100-8", "mesh.fsdp=2", "batch_size=8", "model.lora.rank=16")[0] == 0


def test_offloading_is_advised_and_makes_room_for_activations_and_the_cache(plan):
    tight = "microbatch_tokens=16384", "model.remat=light"
    status, text = plan("h100-8", *tight)
    assert (status, "Set offload=[optimizer,reference]" in text) == (1, True)
    assert figure(text, "to move") == pytest.approx(10 * WEIGHTS / 8 / 2**30, abs=0.01)
    status, after = plan("h100-8", *tight, "offload=[optimizer,reference]")
    assert status == 0
    found = [figure(after, label) for label in ("optimizer on host", "reference on host", "peak in optimizer")]
    assert found == pytest.approx([size * WEIGHTS / 8 / 2**30 for size in (8, 2, 16)], abs=0.01)
    saved = figure(text, "peak in update") - figure(after, "peak in update")
    assert saved == pytest.approx(10 * WEIGHTS / 8 / 2**30, abs=0.02)
    assert "offload" not in plan("h100", "model.lora.rank=16", "optimizer=sgd", *tight)[1]

    def sizes(*more):
        text = plan("h100-8", "batch_size=1024", "rollout.mesh.tensor=1", *more)[1]
        return [int(re.search(pattern, text)[1]) for pattern in (r"(\d+) tokens a device", r"cache of (\d+)")]

    (rows, cache), (more_rows, more_cache) = sizes(), sizes("offload=[optimizer,reference]")
    assert more_rows > rows
    assert more_cache - cache == pytest.approx(0.85 * 10 * WEIGHTS / 8 / (36 * 2 * 8 * 128 * 2), rel=0.01)


def test_decoding_splits_the_model_further_when_there_are_few_prompts_but_stays_within_a_host(plan):
    small = ["model.name=" + tiny.SMOL, "batch_size=64"]
    assert "rollout.mesh {data: 16}" in plan("h100-16", *small)[1]
    assert "rollout.mesh {data: 2, tensor: 8}" in plan("h100-16", "batch_size=2")[1]
    assert "rollout.mesh {data: 8, tensor: 2}" in plan("h100-16", "rollout.mesh.tensor=2")[1]


def test_without_a_length_the_longest_prompt_is_read_from_the_data(job, tmp_path, capsys):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"reward": "exact_match"}))
    assert main(["plan", str(tmp_path / "job.yaml"), "--hardware", "a100"]) == 0
    assert f"2 prompts of {4 + len(tiny.ROWS[-1]['prompt'])} tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["v5pp-8"], "Did you mean 'v5p'"),
        (["v5e-24"], "power of 2"),
        (["h100-8", "mesh.tensor=3"], "does not fit the 8 device"),
        (["h100-16", "mesh.fsdp=8"], "leaves some of the 16 devices out"),
        (["h100-8", "rollout.lag=1", "rollout.devices=8"], "leaves none of the 8"),
        (["h100-8", "rollout.lag=1", "rollout.devices=2", "mesh.tensor=4"], "takes 2 of the 8 devices. mesh is"),
        (["h100-8", "rollout.dtype=float32"], "the model computes in bfloat16"),
        (["h100-8", "rollout.lag=1", "method=dpo", "rollout.group_size=null"], "takes its responses from the data"),
        (["h100-8", "rollout.temperature=0"], "would all be the same"),
        (["h100-8", "rollout.max_new_tokens=32700"], "room for 1 to 68"),
    ],
)
def test_a_wrong_plan_is_refused(plan, arguments, message):
    status, text = plan(*arguments)
    assert (status, message in text) == (1, True)


def test_a_tpu_plan_says_what_to_install(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert "pip install 'jax[tpu]'" in plan("v5e-64")[1]


def test_a_vision_tower_is_counted_once_the_config_has_images(plan, tmp_path):
    """The tower is Qwen3-VL-8B's, which has 576 million parameters."""
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
    text = QWEN3_8B | {"model_type": "qwen3_vl_text"}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": tower}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"patch_size": 16}))
    text_only, frozen, trained = (
        plan("h100-8", *keys)[1]
        for keys in ([], ["data.image_processor.max_pixels=500000"], ["model.train_tower=true"])
    )
    assert "images" not in text_only
    assert figure(frozen, "vision tower") == pytest.approx(2 * 576e6 / 2**30, abs=0.01)
    assert "vision tower" not in trained
    added = figure(trained, "parameters") - figure(frozen, "parameters")
    assert added == pytest.approx(4 * 576e6 / 8 / 2**30, abs=0.02)

    # Each of 64 images has 2,048 patches, and the layers have 411 million of the parameters.
    flops = 64 * 2048 * (2 * 411e6 + 4 * 27 * 2048 * 1152)
    assert float(re.search(r"\(images ([\d.]+) s", frozen)[1]) == pytest.approx(flops / 8 / 989e12, rel=0.02)
