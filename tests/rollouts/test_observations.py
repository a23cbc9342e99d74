"""The tokens that a scripted policy is given when a tool or an environment returns images. No weights are read."""

import base64
import gc
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from adapting import asking
from chats import SPECIALS, byte_tokenizer, scripted_episode
from pictures import picture, saved

import jaxrl_llm as jr
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.data.dataset import build_examples
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.image_tokens import readable
from jaxrl_llm.environments import Step
from jaxrl_llm.kernels import Origin
from jaxrl_llm.models.vision.images import Image, read_image
from jaxrl_llm.models.vision.vision_model import Layout
from jaxrl_llm.rollouts import observations
from jaxrl_llm.rollouts.adapters.mcp_tools import result_with_images
from jaxrl_llm.rollouts.batch import join
from jaxrl_llm.rollouts.batch_storage import batch_from_json, batch_to_json
from jaxrl_llm.rollouts.environment_pool import EnvironmentPool, Limits
from jaxrl_llm.runtime import hosts

A, B = picture(0, 3, 5), picture(1, 7, 5)
THREE, SEVEN = "([3 image tokens])", "([7 image tokens])"
END, NEXT = "<|im_end|>", "<|im_start|>assistant\n"
CALL = asking("show") + END
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)


def template(roles="'system', 'user', 'assistant', 'tool'", result=PARTS):
    return (
        "{% for m in messages if m.role in (" + roles + ") %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'tool' %}" + result + "{% else %}" + PARTS + "{% endif %}"
        "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def turn(role, content):
    return f"<|im_start|>{role}\n{content}{END}\n"


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image", "image": source}


def layout(width, height):
    """An image has one token for each pixel of its width, in brackets."""
    if height > 100 * width:
        raise ValueError("too narrow")
    return Layout(("(", width, ")"))


def played(pieces, result=None, environment=None, chat=None, sees=True):
    """One episode, in which the tool `show` returns `result`."""

    def show(which: str = ""):
        """Show something.

        Args:
            which: What to show.
        """
        return result

    tokenizer = byte_tokenizer(chat or template(), (*SPECIALS, "<image>"))
    model = SimpleNamespace(image_token=tokenizer.convert_tokens_to_ids("<image>"), layout=layout)
    vision = SimpleNamespace(model=model, check_supported=lambda: None) if sees else None
    stop_ids = (tokenizer.convert_tokens_to_ids(END),)
    return scripted_episode(tokenizer, pieces, [] if result is None else [show], stop_ids, environment, vision)


def told(batch, render):
    return readable(render.tokenizer, batch.tokens[0, 0][batch.origin[0, 0] == Origin.INSERTED])


def replying(first, *later):
    """An environment whose `reset` returns `first`, and whose steps return the `later` observations."""

    class Replying:
        def reset(self):
            self.left = list(later)
            return first

        def step(self, action):
            return Step(self.left.pop(0) if self.left else None)

    return Replying


@pytest.mark.parametrize(
    ("result", "shown", "logged"),
    [
        (A, THREE, "[image]"),
        ([text("a"), image(A), text("b"), image(saved(B))], f"a{THREE}b{SEVEN}", "a[image]b[image]"),
        (["a", B], f"a{SEVEN}", "a[image]"),
        ([text("a"), text("b")], "ab", "ab"),
    ],
)
def test_a_tool_returns_an_image_or_content_parts(result, shown, logged):
    batch, render = played([CALL, END], result)
    assert told(batch, render) == "\n" + turn("tool", shown) + NEXT
    assert batch.episodes[0][0].calls[0].result == logged
    assert not batch.mask[batch.tokens < 0].any()


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        (template(), turn("tool", f"a{THREE}") * 2),
        (template(roles="'system', 'user', 'assistant'"), turn("user", f"a{THREE}\na{THREE}")),
        (template(result="{{ m.content }}"), turn("tool", "a[image]") * 2 + turn("user", THREE * 2)),
        (template(result="{{ '' + m.content }}"), turn("tool", "a[image]") * 2 + turn("user", THREE * 2)),
    ],
    ids=["parts in results", "no results", "prints a list", "refuses a list"],
)
def test_each_template_shows_a_result_as_sft_does(chat, expected):
    batch, render = played([asking("show") * 2 + END, "ok" + END], [text("a"), image(A)], chat=chat)
    assert told(batch, render) == "\n" + expected + NEXT

    messages = [
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "tool_calls": [json.loads(asking("show"))] * 2},
        {"role": "tool", "content": [text("a"), {"type": "image"}]},
        {"role": "tool", "content": [text("a"), image(A)]},
        {"role": "assistant", "content": "ok"},
    ]
    encoder = Encoder(render, "demonstrations")
    (example,) = build_examples(iter([("row", {"messages": messages, "image": A})]), "data", encoder, 9999)
    (response,) = example.given
    assert response.ids.tolist() == batch.tokens[0, 0, : batch.lengths[0, 0]].tolist()
    assert response.trained.tolist() == batch.mask[0, 0, : batch.lengths[0, 0]].tolist()


def test_a_preference_rows_prompt_has_a_result_with_an_image_and_a_search_hit_stays_data():
    _, render = played([END], "")
    hits = [{"type": "image", "url": "https://example.com/a.png"}]
    prompt = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
    prompt += [{"role": "tool", "content": [image(B)]}, {"role": "tool", "content": hits}]
    row = {"prompt": prompt, "chosen": "a", "rejected": "b"}
    encoder = Encoder(Renderer(render.tokenizer, Chat(), render.stop_ids, render.vision), "pairs")
    (example,) = build_examples(iter([("row", row)]), "data", encoder, 9999)
    assert readable(render.tokenizer, example.ids).endswith(turn("tool", SEVEN) + turn("tool", json.dumps(hits)) + NEXT)


@pytest.mark.parametrize(("part", "column"), [(image(B), [A]), ({"type": "image"}, [A, B])])
def test_a_rows_column_gives_the_question_its_image_beside_that_of_a_result(part, column):
    _, render = played([END], "")
    prompt = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
    row = {"prompt": [*prompt, {"role": "tool", "content": [part]}], "images": column}
    (example,) = build_examples(iter([("row", row)]), "data", Encoder(render), 9999)
    expected = turn("user", f"{THREE}?") + turn("assistant", ".") + turn("tool", SEVEN) + NEXT
    assert readable(render.tokenizer, example.ids).endswith(expected)


def test_text_never_becomes_an_image(tmp_path):
    path = str(tmp_path / "a.png")
    A.save(path)
    url = f"data:image/png;base64,{base64.b64encode(saved(A)).decode()}"
    for result in ("<image>", path, url, json.dumps([image(path)]), [image(path)], [{"type": "image", "url": url}]):
        batch, render = played([CALL, END], result)
        assert (
            told(batch, render) == "\n" + turn("tool", result if isinstance(result, str) else json.dumps(result)) + NEXT
        )
        assert render.vision.model.image_token not in batch.tokens

    batch, render = played([CALL, END], [text("<ima"), text("ge>"), image(A), text("<image>")])
    assert told(batch, render) == "\n" + turn("tool", f"<image>{THREE}<image>") + NEXT
    assert render.vision.model.image_token not in batch.tokens


def test_a_long_result_loses_text_and_keeps_its_images():
    """The limit is 512 tokens. The short texts take 2 and 0, and the long one keeps 383 and 127 of the other 510."""
    long = "<image>" + "x" * 999 + "<image>"
    batch, render = played([CALL, END], [text(long), image(A), text("ab"), image(B)])
    kept = f"{long[:383]} [...] {long[-127:]}{THREE}ab{SEVEN}"
    assert told(batch, render) == "\n" + turn("tool", kept) + NEXT


def test_an_image_that_does_not_fit_is_left_out_whole():
    batch, render = played([CALL], picture(0, 1990, 1))
    assert batch.truncated.all()
    assert told(batch, render) == ""
    assert batch.episodes[0][0].turns[0].observation is None


def test_an_image_that_cannot_be_shown_does_not_stop_the_run():
    batch, _ = played([CALL, END], A.crop((0, 0, 0, 0)))
    (call,) = batch.episodes[0][0].calls
    assert call.failed
    assert "0x0 pixels" in call.result
    batch, _ = played([CALL], picture(0, 1, 101))
    assert "the image processor refuses: ValueError: too narrow" in batch.episodes[0][0].failure


def test_a_model_that_cannot_see_reads_a_note_or_is_refused(caplog):
    observations._warn_of_unseen_image.cache_clear()
    batch, render = played([CALL, END], [text("a"), image(A)], sees=False)
    assert told(batch, render) == "\n" + turn("tool", "a[image]") + NEXT
    assert "which the model cannot see" in caplog.text
    for environment in (replying(A), replying(None, A)):
        with pytest.raises(jr.ConfigError, match="gave an image, but the model has no vision tower"):
            played([END], environment=environment, sees=False)


def test_an_environments_prompt_and_observations_have_images(tmp_path):
    B.save(tmp_path / "b.png")
    messages = [{"role": "user", "content": [image(str(tmp_path / "b.png")), text("c")]}]
    batch, render = played([END] * 3, environment=replying([text("a"), image(A)], B, messages))
    assert readable(render.tokenizer, batch.examples[0].ids) == turn("user", f"a{THREE}") + NEXT
    assert told(batch, render) == "\n" + turn("user", SEVEN) + NEXT + "\n" + turn("user", f"{SEVEN}c") + NEXT


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ([{"role": "system", "content": [image(A)]}], "role 'system'"),
        ([{"role": "user", "content": "a", "image_parts": [A]}], "1 images and 0 <image> tags"),
        ([image("gone.png")], "'gone.png' is not a file"),
        ([{"type": "image"}], "None is not an image"),
    ],
)
def test_a_malformed_observation_is_refused(observation, message):
    with pytest.raises(jr.ConfigError, match=message):
        played([END], environment=replying(None, observation))


def test_a_game_that_gives_an_image_is_refused():
    with pytest.raises(jr.ConfigError, match="players of a game read only text"):
        EnvironmentPool(replying(A), [0], Limits()).reset({0: {}})


@pytest.mark.parametrize("in_file", [False, True])
def test_a_canvas_or_a_file_may_be_drawn_on_again(in_file, tmp_path):
    canvas = PIL.Image.new("RGB", (2, 2))
    colours = [(9, 8, 7), (1, 2, 3)]

    class Painting(replying(None, *colours)):
        def step(self, action):
            if not self.left:
                return Step()
            canvas.paste(self.left.pop(0), (0, 0, 2, 2))
            canvas.save(tmp_path / "screen.png")
            return Step([image(Path(tmp_path / "screen.png") if in_file else canvas)])

    batch, _ = played([END] * 3, environment=Painting)
    ids = dict.fromkeys(batch.tokens[batch.tokens < 0].tolist())
    assert [Image.with_id(each).open().getpixel((0, 0)) for each in ids] == colours


def test_a_stored_batch_brings_its_images_and_a_dropped_one_frees_them():
    batch, _ = played([CALL, END], picture(77, 3, 5))
    (image_id,) = set(batch.tokens[batch.tokens < 0].tolist())
    stored = json.dumps(batch_to_json(batch))
    del batch
    gc.collect()
    with pytest.raises(jr.TrainingError, match="no prompt holds"):
        Image.with_id(image_id)

    text_only, _ = played([END], "")
    batch = join([text_only, batch_from_json(json.loads(stored), [])]).take(np.array([1]))
    assert (batch.tokens == image_id).sum() == 3
    (shown,) = batch.episodes[0][0].messages[1]["image_parts"]
    np.testing.assert_array_equal(shown.open(), picture(77, 3, 5))


def test_an_episode_sends_the_other_hosts_each_image_once(monkeypatch):
    sent = []

    def gather(events):
        sent.extend(json.loads(json.dumps(events)))
        return [events]

    monkeypatch.setattr(hosts, "gather", gather)
    played([END] * 3, environment=replying(A, B, A))
    images = [read_image(arguments[1]) for kind, _, arguments in sent if kind == "image"]
    assert images == [read_image(A), read_image(B)]
    assert [kind for kind, _, _ in sent] == ["image", "prompt", "ask", "image", "ask", "ask", "end"]


def test_a_tagged_result_with_an_image_is_a_users_turn():
    pieces = ["<search>a</search>", "<answer>b</answer>"]
    batch, render = played(pieces, A, environment="Tagged")
    assert told(batch, render) == f"{END}\n" + turn("user", f"<information>{THREE}</information>") + NEXT


def test_a_trl_class_gives_content_blocks():
    class Camera:
        def reset(self):
            return [text(" <image>"), image(A)]

        def show(self) -> list:
            """Take a picture."""
            return [image(B), text("done")]

    batch, render = played([CALL, END], environment=Camera)
    assert readable(render.tokenizer, batch.examples[0].ids).endswith(turn("user", f"Well? <image>{THREE}") + NEXT)
    assert told(batch, render) == "\n" + turn("tool", f"{SEVEN}done") + NEXT


def test_a_gymnasium_observation_of_pixels_is_an_image():
    class Pixels:
        def reset(self, seed):
            return np.asarray(A), {}

        def step(self, action):
            return np.asarray(B), 1.0, action == "stop", False, {}

    batch, render = played([END, "stop" + END], environment={"name": "Gymnasium", "make": Pixels})
    assert readable(render.tokenizer, batch.examples[0].ids) == turn("user", f"Well?\n\n{THREE}") + NEXT
    assert set(batch.tokens[batch.tokens < 0].tolist()) == {read_image(B).id}


def test_an_mcp_result_keeps_the_images_that_can_be_read():
    png, svg = ({"type": "image", "data": base64.b64encode(data).decode()} for data in (saved(A), b"<svg/>"))
    result = result_with_images({"content": [text("a"), png, svg]})
    batch, render = played([CALL, END], result)
    assert told(batch, render) == "\n" + turn("tool", f"a\n{THREE}\n[image]") + NEXT
    assert result == "a\n[image]\n[image]"
