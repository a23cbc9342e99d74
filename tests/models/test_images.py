"""Reading an image: each way to give one, what a viewer would show, and what is refused."""

import base64
import copy
import gc
import pickle

import numpy as np
import pictures
import PIL.Image
import pytest
from pictures import picture, saved

import jaxrl_llm as jr
from jaxrl_llm.models.files import TowerAddress
from jaxrl_llm.models.vision import images
from jaxrl_llm.models.vision.images import Image, read_image
from jaxrl_llm.models.vision.vision_files import VisionFiles

WHITE, RED = [255, 255, 255], [255, 0, 0]


def pixels(value):
    return np.asarray(read_image(value).open()).tolist()


def test_every_way_to_give_an_image_gives_an_equal_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original, path = picture(0, 5, 3), tmp_path / "a b.PNG"
    path.write_bytes(saved(original))
    url = "data:image/png;base64," + base64.b64encode(saved(original)).decode()
    image = read_image(original)
    ways = [path, "a b.PNG", path.as_uri(), saved(original, "BMP"), url, {"url": url}, PIL.Image.open(path)]
    for way in [*ways, {"bytes": saved(original), "path": "gone.png"}, {"bytes": None, "path": str(path)}]:
        assert read_image(way) == image
        assert read_image(read_image(way).as_text()) == image
    assert image.size == (5, 3)
    assert pickle.loads(pickle.dumps(image)) == copy.deepcopy(image) == image
    np.testing.assert_array_equal(image.open(), original)


def test_one_pixel_or_another_shape_makes_another_image():
    black = PIL.Image.new("RGB", (6, 4))
    dotted = black.copy()
    dotted.putpixel((5, 3), (0, 0, 1))
    assert len({read_image(each).id for each in (black, dotted, PIL.Image.new("RGB", (4, 6)))}) == 3


def test_an_id_lasts_as_long_as_its_image_is_held():
    image = read_image(picture(1234))
    number, stored = image.id, pickle.dumps(image)
    assert Image.with_id(number) is image
    del image
    gc.collect()
    with pytest.raises(jr.TrainingError, match="no prompt holds"):
        Image.with_id(number)
    restored = pickle.loads(stored)
    assert Image.with_id(number) is restored


def test_a_copy_that_is_gone_does_not_take_the_original_with_it(tmp_path):
    for name in ("kept.png", "temporary.png"):
        picture(4321).save(tmp_path / name)
    kept, temporary = read_image(tmp_path / "kept.png"), read_image(tmp_path / "temporary.png")
    (tmp_path / "temporary.png").unlink()
    assert Image.with_id(temporary.id).open().tobytes() == kept.open().tobytes() == picture(4321).tobytes()


def test_exif_rotation_is_applied():
    stored = PIL.Image.fromarray(np.array([[RED, WHITE]], np.uint8))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # The stored left edge is the top.
    assert pixels(saved(stored, exif=exif)) == [[RED], [WHITE]]


def test_transparency_is_shown_on_white():
    layers = np.array([[[255, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 51]]], np.uint8)
    assert pixels(saved(PIL.Image.fromarray(layers))) == [[RED, WHITE, [204] * 3]]
    assert pixels(saved(PIL.Image.new("LA", (1, 1), (0, 0)))) == [[WHITE]]


@pytest.mark.parametrize("file_format", ["PNG", "GIF"])
def test_a_palette_is_looked_up(file_format):
    image = PIL.Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, *RED])
    image.putpixel((1, 0), 1)
    assert pixels(saved(image, file_format)) == [[[0, 0, 0], RED]]
    assert pixels(saved(image, file_format, transparency=0)) == [[WHITE, RED]]


def test_grey_of_any_depth_and_cmyk_become_rgb():
    assert pixels(saved(PIL.Image.new("L", (1, 1), 100))) == [[[100] * 3]]
    assert pixels(saved(PIL.Image.fromarray(np.array([[25_700, 65_535]], np.uint16)))) == [[[100] * 3, WHITE]]
    assert pixels(saved(PIL.Image.new("1", (1, 1), 1))) == [[WHITE]]
    assert pixels(saved(PIL.Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF")) == [[RED]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("missing.png", "'missing.png' is not a file. Paths start from"),
        ("a\0b", "is not a file"),
        ("https://example.invalid/a.png", "no URL is fetched"),
        (b"plain text", "not in a known format"),
        (saved(picture(0), "EPS"), "not in a known format"),
        (saved(picture(0))[:200], "cannot be read .*truncated"),
        ("data:image/png;base64,a", "URL is not valid"),
        (PIL.Image.new("F", (1, 1)), "floating-point"),
        (PIL.Image.new("RGB", (0, 4)), "0x4 pixels"),
        (7, "7 is not an image"),
    ],
    ids=range(10),
)
def test_what_is_not_a_usable_image_is_refused(value, message):
    with pytest.raises(jr.ConfigError, match=message):
        read_image(value)


def test_an_enormous_image_is_refused_by_its_header(monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 399)
    with pytest.raises(jr.ConfigError, match="20x20 pixels, and the limit is 399"):
        read_image(saved(picture(0))[:100])


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
@pytest.mark.parametrize("settings", [{}, {"size": {"longest_edge": 41}}, {"do_resize": False}], ids=str)
def test_an_images_tiles_are_those_that_transformers_cuts(model_type, settings, tmp_path):
    folder = pictures.write_model(tmp_path, model_type)
    vision = VisionFiles(TowerAddress(str(folder)), settings).model
    for width, height in [(1, 1), (1, 90), (16, 16), *np.random.default_rng(0).integers(2, 70, (60, 2)).tolist()]:
        cut = vision.processor(images=[picture(0, width, height)], return_row_col_info=True)
        layout, rows, columns = vision.layout(width, height), cut["rows"][0][0], cut["cols"][0][0]
        assert layout.tokens == 4 * len(cut["pixel_values"][0])
        assert (f"<row_{rows}_col_{columns}>" in str(layout.parts)) == (rows > 0)


def test_a_file_that_changes_is_not_taken_for_the_old_image(tmp_path):
    picture(7).save(tmp_path / "a.png")
    image = read_image(tmp_path / "a.png")
    picture(8).save(tmp_path / "a.png")
    with pytest.raises(jr.ConfigError, match=r"a\.png' has changed since it was read"):
        image.open()
