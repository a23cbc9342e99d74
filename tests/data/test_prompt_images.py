"""Rows with images, from each format to the tokens of a prompt. No weights are read."""

import base64
import csv
import json
import logging

import datasets
import multimodal
import pictures
import pytest
import tiny
from pictures import asking, picture, saved

import jaxrl_llm as jr
from jaxrl_llm.config import training_data
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data import streaming
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.models.vision.images import read_image

pytestmark = pytest.mark.usefixtures("no_weights")
A, B = picture(0), picture(1, 40, 10)
EDGE, FOUR = "<fake_token_around_image>", "[4 image tokens]"
ROWS = [f"{EDGE}<row_{row}_col_1>{FOUR}{EDGE}<row_{row}_col_2>{FOUR}\n" for row in (1, 2)]
WHOLE = f"{EDGE}<global-img>{FOUR}{EDGE}"
SQUARE, WIDE = f"{ROWS[0]}{ROWS[1]}\n{WHOLE}", f"{ROWS[0]}\n{WHOLE}"
PLACE = {"type": "image", "text": None}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def built(job, seeing):
    def build(train, data=None, **keys):
        config = parse(job | {"model": str(seeing), "data": {"train": train} | (data or {})} | keys)
        return build_job(config, RunStart.of(config))[0]

    return build


def text(job, number=0):
    return readable(job.task.model.files.tokenizer, job.examples[number].ids)


def image_ids(ids):
    return list(dict.fromkeys(token for token in ids.tolist() if token < 0))


def url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what?", "image": A},
        {"prompt": "what?", "images": [saved(A)], "image": None},
        {"prompt": "<image>what?", "images": json.dumps([url(A)])},
        {"prompt": user("what?"), "image": {"bytes": saved(A), "path": None}},
        {"prompt": user([PLACE, {"type": "text", "text": "what?"}]), "images": [A]},
        {"prompt": user([{"type": "image_url", "image_url": {"url": url(A)}}, {"type": "text", "text": "what?"}])},
        {"prompt": user("what?", images=[url(A)])},
        {"prompt": asking(A, "what?"), "image": A},
        {"conversations": [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "a"}], "image": A},
    ],
    ids=range(9),
)
def test_each_format_gives_the_same_prompt(built, row):
    job = built([row])
    assert text(job) == f"<s><user>{SQUARE}what?</s><bot>"
    assert image_ids(job.examples[0].ids) == [read_image(A).id]


def test_images_keep_their_order_and_text_rows_mix_with_them(built):
    job = built([{"prompt": "a<image>b<image>", "images": [B, A]}, {"prompt": "c", "images": []}, {"prompt": "d"}])
    assert [text(job, 0), text(job, 1)] == [f"<s><user>a{WIDE}b{SQUARE}</s><bot>", "<s><user>c</s><bot>"]
    assert image_ids(job.examples[0].ids) == [read_image(B).id, read_image(A).id]


def test_a_dataset_a_parquet_file_and_a_table_of_paths_give_the_same_ids(built, tmp_path):
    rows = datasets.Dataset.from_list([{"prompt": "what?", "image": A}, {"prompt": "why?", "image": None}])
    rows.to_parquet(tmp_path / "a.parquet")
    A.save(tmp_path / "a.png")
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([["Prompt", "Image"], ["what?", tmp_path / "a.png"], ["why?", ""]])
    for source in (rows, tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert [image_ids(example.ids) for example in built(source).examples] == [[read_image(A).id], []]


def test_text_that_spells_an_image_stays_text(built):
    job = built([{"prompt": asking(A, "<image><global-img>")}, {"prompt": "<image>"}])
    first, second = (example.ids.tolist() for example in job.examples)
    assert (sum(token < 0 for token in first), first.count(len(tiny.VOCAB) + 2)) == (20, 1)
    assert min(second) >= 0
    assert len(tiny.VOCAB) not in first + second


def test_an_image_in_a_later_turn_is_context_and_is_not_trained_on(built):
    answer = {"role": "assistant", "content": "x"}
    job = built([{"messages": [*asking("a"), answer, *asking(B), answer]}], method="sft", reward=None, rollout={})
    (response,) = job.examples[0].given
    assert image_ids(response.ids) == [read_image(B).id]
    assert readable(job.task.model.files.tokenizer, response.ids[response.trained]) == "x</s>x</s>"


@pytest.mark.parametrize("data", [{}, {"cache": True}, {"streaming": True}], ids=str)
def test_each_response_of_a_pair_has_the_images_of_its_own_tool_turns(built, data):
    def response(seed):
        result = {"role": "tool", "content": [{"type": "image", "image": saved(picture(seed))}]}
        return [{"role": "assistant", "content": "x"}, result, {"role": "assistant", "content": "y"}]

    rows = [{"prompt": "a", "chosen": response(31), "rejected": response(32)}]
    job = built(rows, data | {"max_tokens": 128}, method="dpo", reward=None, rollout={}, batch_size=1)
    assert job.task.model.decoder.expects_images
    for given, seed in zip(job.examples[0].given, (31, 32), strict=True):
        assert list(given.images) == [read_image(picture(seed))]
        assert set(given.ids[given.ids < 0].tolist()) == {given.images[0].id}
        assert readable(job.task.model.files.tokenizer, given.ids[given.trained]) == "x</s>y</s>"


def test_a_template_that_takes_only_parts_shows_text_rows_too(built):
    template = pictures.TEMPLATE.replace("m.content is string", "false")
    job = built([{"prompt": "a"}, {"prompt": "b", "image": B}], {"template": template, "system": "s"})
    assert text(job, 0) == "<s><user>s</s><user>a</s><bot>"
    assert text(job, 1) == f"<s><user>s</s><user>{WIDE}b</s><bot>"


def test_the_processors_chat_template_overrules_the_tokenizers(built, tmp_path):
    folder = pictures.write_model(tmp_path / "model", template=tiny.TEMPLATE)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": pictures.TEMPLATE}))
    assert text(built([{"prompt": "b", "image": B}], model=str(folder))) == f"<s><user>{WIDE}b</s><bot>"


def test_the_processors_settings_change_the_tokens(built):
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 8}}
    job = built([{"prompt": "a", "image": A}], {"image_processor": settings})
    assert text(job) == f"<s><user>{EDGE}<global-img>[1 image tokens]{EDGE}a</s><bot>"


def test_one_question_about_different_images_makes_different_prompts(built, caplog):
    rows = [{"prompt": "how many?", "image": picture(number // 2)} for number in range(20)]
    with caplog.at_level(logging.WARNING):
        job = built(rows, {"eval": 0.2})
    trained, held_out = ({image_ids(e.ids)[0] for e in each} for each in (job.examples, job.task.eval_sets["eval"]))
    assert (len(trained), len(held_out), trained & held_out) == (8, 2, set())
    assert "also in data.train" not in caplog.text


def test_a_changed_image_file_is_never_served_from_the_cache(built, tmp_path, monkeypatch):
    monkeypatch.setattr(training_data, "SMALL_BYTES", 0)
    monkeypatch.setattr(training_data, "_SAMPLE_ROWS", 1)
    rows = [{"prompt": "a"}, {"prompt": "b", "image": str(tmp_path / "b.png")}, {"prompt": "c", "image": picture(9)}]
    for image in (A, B):
        image.save(tmp_path / "b.png")
        examples = built(rows).examples
        assert not isinstance(examples, list)
        assert image_ids(examples[1].ids) == [read_image(image).id]
        assert examples[2].prompt[0]["image_parts"][0].open().tobytes() == picture(9).tobytes()


def test_a_stream_whose_first_rows_have_no_image_refuses_a_later_one(built, monkeypatch):
    monkeypatch.setattr(streaming, "_SAMPLE_ROWS", 1)
    job = built([{"prompt": "a"}, {"prompt": "b", "image": saved(A)}], {"streaming": True, "max_prompt_tokens": 64})
    with pytest.raises(jr.ConfigError, match=r"row 2 has an image.*not prepared"):
        job.method.prompts.draw(job.method.prompts.init(job.order()), job.order(), 2)


def test_to_a_model_without_a_tower_image_is_a_column_like_any(built, folder):
    job = built([{"prompt": "a", "image": "python:3.12"}], model=str(folder))
    assert (job.examples[0].prompt, job.examples[0].row["image"]) == ("a", "python:3.12")
    assert text(built([{"prompt": user("a", images=2)}], model=str(folder))) == text(job)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "image": "gone.png"}, "'gone.png' is not a file"),
        ({"prompt": "a", "image": saved(A)[:99]}, "cannot be read"),
        ({"prompt": "<image><image>", "image": A}, "has 1 images .* places for 2"),
        ({"prompt": user([PLACE])}, "has 0 images .* places for 1"),
        ({"prompt": asking(A), "images": [A, B]}, "has 2 images .* places for 0"),
        ({"prompt": asking(A), "image": B}, "has 1 images .* places for 0"),
        ({"prompt": [*user("a"), {"role": "assistant", "content": "b", "images": [A]}]}, "role 'assistant'"),
        ({"prompt": "a", "image": A, "images": [B]}, "in both"),
        ({"prompt": [asking(A)[0] | {"role": "system"}]}, "Only a user's message"),
        ({"prompt": "<s><user>a</s><bot>", "image": A}, "plain text"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named(built, row, message):
    with pytest.raises(jr.ConfigError, match=f"row 2.*{message}"):
        built([{"prompt": "fine"}, row])


def test_what_cannot_see_images_is_refused(built, folder, tmp_path):
    rows = [{"prompt": "a", "image": A, "chosen": "b", "rejected": "c"}]
    offline = {"reward": None, "rollout": {}}
    mistral = multimodal.write_multimodal(tmp_path / "mistral")
    (mistral / "config.json").write_text(json.dumps(multimodal.config_of(mistral) | {"model_type": "mistral3"}))
    cases = [
        ("not supported for mistral3", {"model": str(mistral)}),
        ("cannot see", {"reward": tiny.write_reward_model(tmp_path / "rm")}),
        ("take only text", {"method": "reward_model", **offline}),
        ("wrote <image> 0 times", {"data": {"template": tiny.TEMPLATE}}),
        ("no setting 'sise'.*'size'", {"data": {"image_processor": {"sise": 3}}}),
        ("multiple of 8", {"data": {"image_processor": {"max_image_size": {"longest_edge": 12}}}}),
        ("has no vision tower", {"model": str(folder), "data": {"image_processor": {"size": 3}}}),
    ]
    for message, keys in cases:
        with pytest.raises(jr.ConfigError, match=message):
            built(rows, **keys)
    with pytest.raises(jr.ConfigError, match="cannot see it"):
        built([{"prompt": asking(A)}], model=str(folder))


def test_a_reference_must_give_an_image_the_same_tokens(built, tmp_path):
    other = pictures.write_model(tmp_path / "other")
    (other / "preprocessor_config.json").write_text(json.dumps(pictures.PROCESSOR | {"do_image_splitting": False}))
    with pytest.raises(jr.ConfigError, match="does not turn an image into the same tokens"):
        built([{"prompt": "a", "image": A}], method={"name": "grpo", "beta": 0.1}, reference=str(other))
