"""`data.fetch_images`, against a server on loopback. No weights are read."""

import csv
import http.server
import json
import pickle
import threading
from types import SimpleNamespace

import pictures
import pytest
from pictures import picture, saved

import jaxrl_llm as jr
from jaxrl_llm.config import training_data
from jaxrl_llm.config.build_job import build_job
from jaxrl_llm.config.resume import RunStart
from jaxrl_llm.config.schema import parse
from jaxrl_llm.data import parallel_encoding, streaming
from jaxrl_llm.data.conversations import images_in
from jaxrl_llm.data.examples import digest
from jaxrl_llm.data.image_urls import with_allowed_urls
from jaxrl_llm.models.vision import images
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.storage import web_files

pytestmark = pytest.mark.usefixtures("no_weights")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A server whose /N.png is picture N. It notes the paths that it is asked for."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    files = {f"/{number}.png": saved(picture(number)) for number in range(8)} | {"/page": b"<html>"}
    asked, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            asked.append(path)
            if path == "/silent":
                over.wait()
                return
            self.send_response(302 if path == "/moved" else 200 if path in files else 404)
            self.send_header("Location", "/0.png")
            self.end_headers()
            self.wfile.write(files.get(path, b""))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", files=files, asked=asked)
        over.set()
        server.shutdown()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def built(job, seeing):
    def build(train, **data):
        config = parse(job | {"model": str(seeing), "data": {"train": train, "fetch_images": True} | data})
        return build_job(config, RunStart.of(config))[0]

    return build


def rows_of(site, count):
    return [{"prompt": "a", "image": f"{site.url}/{number}.png"} for number in range(count)]


def seen(examples):
    return [image for example in examples for image in images_in(example.prompt)]


def expected(*numbers):
    return [read_image(picture(number)) for number in numbers]


def test_a_url_is_fetched_from_every_place_that_an_image_may_have(built, site, tmp_path):
    def user(content, **more):
        return [{"role": "user", "content": content, **more}]

    rows = [
        {"prompt": "a", "Image": f"{site.url}/moved"},
        {"prompt": "a", "images": [{"url": f"{site.url}/1.png"}, f"{site.url}/2.png"]},
        {"prompt": user([{"type": "image_url", "image_url": {"url": f"{site.url}/3.png"}}])},
        {"prompt": user("a", images=[f"{site.url}/4.png"])},
    ]
    assert seen(built(rows).examples) == expected(0, 1, 2, 3, 4)
    with (tmp_path / "rows.csv").open("w") as file:
        table = [["prompt", "images"], [json.dumps(rows[2]["prompt"]), ""], ["a", json.dumps(rows[1]["images"])]]
        csv.writer(file).writerows(table)
    assert seen(built(str(tmp_path / "rows.csv")).examples) == expected(3, 1, 2)


def test_a_later_launch_sees_the_same_pixels_and_the_digest_names_no_folder(built, site, tmp_path, monkeypatch):
    rows = rows_of(site, 2) * 2
    first = built(rows).examples
    assert first[0].row["image"] == rows[0]["image"]
    original, site.files["/0.png"] = site.files["/0.png"], saved(picture(7))
    assert seen(built(rows).examples) == expected(0, 1, 0, 1)
    assert site.asked == ["/0.png", "/1.png"]
    site.files["/0.png"] = original
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert digest(built(rows).examples) == digest(first)


def test_a_stream_fetches_a_row_only_when_it_is_drawn(built, site, monkeypatch):
    monkeypatch.setattr(streaming, "_SAMPLE_ROWS", 1)
    sample = built(rows_of(site, 8), streaming=True, max_prompt_tokens=64).examples
    _, drawn = streaming.Stream(sample, shuffle=False, seed=0).take(streaming.START, 3)
    assert seen(drawn) == expected(0, 1, 2)
    assert site.asked == ["/0.png", "/1.png", "/2.png"]


@pytest.mark.slow
def test_tokenising_workers_fetch_too(built, site, monkeypatch):
    """The main process tokenises only the first row."""
    monkeypatch.setattr(training_data, "SMALL_BYTES", 0)
    monkeypatch.setattr(training_data, "_SAMPLE_ROWS", 1)
    monkeypatch.setattr(parallel_encoding, "_CHUNK_ROWS", 1)
    monkeypatch.setattr(parallel_encoding, "_SECONDS_BEFORE_WORKERS", -1)
    monkeypatch.setattr(parallel_encoding.loky, "cpu_count", lambda: 2)
    fetched_here, content = [], web_files._content
    monkeypatch.setattr(web_files, "_content", lambda url: fetched_here.append(url) or content(url))
    assert seen(built(rows_of(site, 3) * 2).examples) == expected(0, 1, 2) * 2
    assert fetched_here == [f"{site.url}/0.png"]
    assert sorted(site.asked) == ["/0.png", "/1.png", "/2.png"]


def test_a_held_out_share_decodes_each_file_once(built, tmp_path, monkeypatch):
    rows = [{"prompt": "a", "image": saved(picture(number))} for number in range(4)]
    picture(4).save(tmp_path / "a.png")
    decoded, as_shown = [], images._as_shown
    monkeypatch.setattr(images, "_CHECKED", {})
    monkeypatch.setattr(images, "_as_shown", lambda image: decoded.append(image.size) or as_shown(image))
    assert len(built([*rows, {"prompt": "a", "image": str(tmp_path / "a.png")}], eval=0.2).examples) == 4
    assert len(decoded) == 5


def test_nothing_is_fetched_by_default_or_for_text_from_elsewhere(built, site):
    [row] = rows_of(site, 1)
    with pytest.raises(jr.ConfigError, match=r"row 1 .*set data\.fetch_images") as refusal:
        built([{"prompt": "a", "image": row["image"].replace("//", "//me:hunter2@") + "?s=hush"}], fetch_images=False)
    assert "hunter2" not in str(refusal.value)
    assert "hush" not in str(refusal.value)
    part = {"type": "image", "url": row["image"]}
    turns = [{"role": role, "content": [part]} for role in ("tool", "assistant")]
    marked = pickle.loads(pickle.dumps(with_allowed_urls(row | {"link": row["image"], "messages": turns})))
    for source in (marked["link"], marked["image"] + "?a", *(turn["content"][0] for turn in marked["messages"])):
        with pytest.raises(jr.ConfigError, match="no URL is fetched"):
            read_image(source)
    assert not site.asked
    assert [read_image(marked["image"])] == expected(0)


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("/missing", {}, "the status is 404"),
        ("/page", {}, "not in a known format"),
        ("/0.png", {"MOST_BYTES": 100}, "over 100 bytes"),
        ("/silent", {"TIMEOUT_SECONDS": 0.05}, r"over 0\.05 seconds"),
        ("x/0.png", {}, "not a valid URL"),
    ],
)
def test_a_failure_names_its_row_hides_credentials_and_keeps_nothing(
    built, site, tmp_path, monkeypatch, path, limits, cause
):
    for name, limit in limits.items():
        monkeypatch.setattr(web_files, name, limit)
    url = site.url.replace("//", "//me:hunter2@") + path + "?s=hush"
    with pytest.raises(jr.ConfigError, match=f"row 2 cannot be used.* {site.url}{path} .*{cause}") as refusal:
        built([{"prompt": "a"}, {"prompt": "a", "image": url}])
    assert "hunter2" not in str(refusal.value)
    assert "hush" not in str(refusal.value)
    assert not list(tmp_path.glob("cache/*/urls/*/[!.]*"))
