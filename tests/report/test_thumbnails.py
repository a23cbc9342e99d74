"""Thumbnails, from the log's writer to the report's data."""

import base64
import io
import json

import numpy as np
import PIL.Image
import pytest
import tiny
from pictures import picture, saved
from reports import group, lines

from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.report.run_logs import read_groups
from jaxrl_llm.runs import folder
from jaxrl_llm.runs.logs import Logs
from jaxrl_llm.runs.recovery import Extras, Unfinished
from jaxrl_llm.runs.settings import Logging

RED = read_image(PIL.Image.new("RGB", (960, 480), "red"))
NOISE = read_image(picture(0, 192, 192))
SMALL = read_image(picture(1))


def showing(*images, role="user"):
    return [{"role": role, "content": "a" + "<image>" * len(images), "image_parts": list(images)}]


def log(run, *records):
    run.mkdir(exist_ok=True)
    with Logs(run, Logging()) as logs:
        for record in records:
            logs.write({"step": record["step"]}, [record])
    return (run / "samples.jsonl").read_bytes()


def encoded(image, file_format="JPEG"):
    return base64.b64encode(saved(image, file_format)).decode()


GROUPS = [
    group(1, prompt=showing(RED, RED)),
    group(2, prompt=showing(RED), messages=[showing(NOISE, role="tool"), []]),
    group(3, prompt=showing(NOISE, SMALL)),
    group(4, prompt=showing(SMALL)),
]


def test_each_image_has_one_small_thumbnail(tmp_path):
    content = log(tmp_path, *GROUPS)
    written = [line.get("thumbnails", {}) for line in tiny.lines(tmp_path / "samples.jsonl")]
    assert list(map(list, written)) == [[repr(RED)], [repr(NOISE)], [repr(SMALL)], []]
    red = PIL.Image.open(io.BytesIO(base64.b64decode(written[0][repr(RED)])))
    assert red.size == (192, 96)
    np.testing.assert_allclose(red.getpixel((5, 5)), (255, 0, 0), atol=3)
    assert len(written[1][repr(NOISE)]) < 32_768
    assert dict(read_groups(io.BytesIO(content), 10**6)["thumbnails"]) == written[0] | written[1] | written[2]


def test_a_resume_a_fork_and_a_rescued_step_write_the_same_log(tmp_path):
    whole = log(tmp_path / "run", *GROUPS)
    (tmp_path / "fork").mkdir()
    folder.copy_logs(tmp_path / "run", tmp_path / "fork", 1)
    assert log(tmp_path / "fork", *GROUPS[1:]) == whole
    folder.rewind(tmp_path / "run", 2)
    [stored] = json.loads(Extras(unfinished=Unfinished({}, [GROUPS[2]])).encode())["unfinished"]["samples"]
    assert log(tmp_path / "run", stored, GROUPS[3]) == whole


def test_an_image_whose_file_has_gone_is_logged_by_name(tmp_path):
    picture(2).save(tmp_path / "a.png")
    image = read_image(tmp_path / "a.png")
    (tmp_path / "a.png").unlink()
    found = read_groups(io.BytesIO(log(tmp_path, group(1, prompt=showing(image)))), 10**6)
    assert found["steps"][0]["groups"][0]["prompt"] == [("user", "a", {"image": repr(image)}, "")]
    assert not found["thumbnails"]


def test_thumbnails_share_the_pages_room_and_may_come_from_steps_that_it_leaves_out():
    thumbnails = {str(number): encoded(picture(number, 64, 64)) for number in range(100)}
    records = [group(step, prompt=showing(str(step % 100))) for step in range(1, 200)]
    records[1]["thumbnails"] = thumbnails
    records[0]["prompt"] = showing(*thumbnails)
    found = read_groups(io.BytesIO(lines(records).encode()), 50_000)
    assert [entry["step"] for entry in found["steps"]] == [1, 199]
    assert found["thumbnails"][0] == ("99", thumbnails["99"])
    assert 40_000 < len(json.dumps(found)) < 52_500


@pytest.mark.parametrize(
    "thumbnail",
    [
        "file:///a.jpg",
        encoded(picture(0)) + '" onerror="',
        encoded(picture(0), "PNG"),
        encoded(picture(0, 193, 1)),
        base64.b64encode(saved(picture(0), "JPEG") + bytes(50_000)).decode(),
        ["a"],
    ],
    ids=["url", "markup", "png", "wide", "long", "list"],
)
def test_a_tampered_thumbnail_is_left_out(thumbnail):
    record = group(1, prompt=showing("bad", "good"), thumbnails={"bad": thumbnail, "good": encoded(picture(0))})
    assert list(dict(read_groups(io.BytesIO(lines([record]).encode()), 10**6)["thumbnails"])) == ["good"]


def test_a_calls_arguments_cannot_supply_a_thumbnail():
    calls = [[{"arguments": {"thumbnails": {"a": encoded(picture(0))}}}]]
    assert not read_groups(io.BytesIO(lines([group(1, prompt=showing("a"), calls=calls)]).encode()), 10**6)[
        "thumbnails"
    ]
