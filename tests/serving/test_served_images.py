"""Images in requests: the checks and the tokens with a scripted policy, and whole replies from tiny models."""

import base64
import gc
import re
import threading

import openai
import pictures
import PIL.Image
import pytest
import qwen_pictures
import tiny
from pictures import asking, picture, saved
from served import spelled, user

import jaxrl_llm as jr
from jaxrl_llm.cli import serve_command
from jaxrl_llm.cli.main import main
from jaxrl_llm.errors import TrainingError
from jaxrl_llm.models.vision.image_encoder import ImageEncoder
from jaxrl_llm.models.vision.images import Image, read_image
from jaxrl_llm.serving import request_images, sessions

A, B = picture(0), picture(1, 40, 10)
# Tiny SmolVLM gives A 4 tiles and B 2, and each one more for the whole image. A tile has 4 tokens.
A_TOKENS, B_TOKENS = 20, 12


def url_of(content):
    return (
        "data:image/png;base64," + base64.b64encode(content if isinstance(content, bytes) else saved(content)).decode()
    )


def chat_parts(*parts):
    return [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image_url", "image_url": {"url": url_of(p)}}
        for p in parts
    ]


def input_parts(*parts):
    return [
        {"type": "input_text", "text": p} if isinstance(p, str) else {"type": "input_image", "image_url": url_of(p)}
        for p in parts
    ]


def image_ids(request):
    return [token for token in request.ids if token < 0]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return pictures.write_model(tmp_path_factory.mktemp("smolvlm"), "smolvlm")


@pytest.fixture(scope="module")
def seeing(served, smolvlm):
    """Opens a session that renders as tiny SmolVLM does."""
    model = jr.load(smolvlm)
    settings = {"tokenizer": model.tokenizer, "stop_ids": (tiny.EOS,), "vision": model.decoder.vision}
    return lambda *turns, **more: served.open(*turns, **settings | more)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tokens"), [("smolvlm", 9 + 20 + 11 + 3), ("qwen", 9 + 4 + 2)])
def test_a_served_model_sees_as_generate_does(family, tokens, smolvlm, tmp_path, monkeypatch, capsys):
    """The text has 9 tokens. SmolVLM's 20 for A come with 11 tags and 3 newlines, and Qwen's 4 with 2 tags."""
    folder = str(smolvlm if family == "smolvlm" else qwen_pictures.write_model(tmp_path))
    questions = [(A, "what?"), (PIL.Image.new("RGB", A.size, "red"), "what?"), ("is ", A, " as ", B, "?")]
    expected = jr.generate(jr.load(folder), [asking(*parts) for parts in questions], max_new_tokens=8)
    assert expected[0] != expected[1]
    embeddings, run = ImageEncoder.embeddings, serve_command.RequestQueue.run
    monkeypatch.setattr(
        ImageEncoder,
        "embeddings",
        lambda *given: embeddings(*given) if all(image.size[0] > 9 for image in given[1]) else 1 / 0,
    )
    failures = []

    def call(client):
        def ask(*parts):
            messages = [user(chat_parts(*parts))]
            return client.chat.completions.create(model=folder, messages=messages, max_tokens=8, temperature=0)

        with pytest.raises(openai.BadRequestError, match=r"cannot encode <image of 9x9 pixels.*ZeroDivisionError"):
            ask(picture(3, 9, 9))
        with pytest.raises(openai.BadRequestError, match="context length is 128"):
            ask(*[A] * 32)
        answers = [ask(*parts) for parts in questions]
        assert [answer.choices[0].message.content for answer in answers] == expected
        assert answers[0].usage.prompt_tokens == tokens
        items = [user(input_parts(*questions[2]))]
        response = client.responses.create(model=folder, input=items, max_output_tokens=8, temperature=0)
        assert (response.output_text, response.usage.input_tokens) == (expected[2], answers[2].usage.prompt_tokens)

    def serve(queue):
        def as_client(url):
            try:
                with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as client:
                    call(client)
            except BaseException as error:
                failures.append(error)
            queue.stop()

        threading.Thread(target=as_client, args=re.findall(r"http\S+", capsys.readouterr().out), daemon=True).start()
        run(queue)

    monkeypatch.delenv(serve_command.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(serve_command.RequestQueue, "run", serve)
    assert main(["serve", folder, "--port=0", "--slots=1", "--max-tokens=128"]) == 0
    for failure in failures:
        raise failure


def test_text_that_spells_the_tag_is_no_image(seeing):
    agent = seeing("a</s>")
    agent.ask([user(chat_parts("<ima", "ge>", B, "<image>"))])
    [request] = agent.policy.requests
    assert image_ids(request) == [read_image(B).id] * B_TOKENS
    assert len(tiny.VOCAB) not in request.ids  # This is the id of the token <image>.


def test_a_history_keeps_its_sampled_tokens_only_with_the_same_images(seeing):
    agent = seeing("the</s>", "a</s>", "a</s>")
    reply = agent.ask([user(chat_parts(A, "what?"))]).choices[0].message
    for image in (A, picture(2)):
        agent.ask([user(chat_parts(image, "what?")), reply, user(chat_parts("and ", B))])
    first, same, other = agent.policy.requests
    sampled = spelled("the</s>", agent.policy.tokenizer)
    assert same.ids[: len(first.ids + sampled)] == first.ids + sampled
    assert image_ids(same) == [read_image(A).id] * A_TOKENS + [read_image(B).id] * B_TOKENS
    assert image_ids(other) == [read_image(picture(2)).id] * A_TOKENS + [read_image(B).id] * B_TOKENS
    assert tiny.VOCAB.index("th") in other.ids


def test_a_tools_result_may_have_an_image_in_either_api(seeing):
    agent = seeing("a</s>", "a</s>")
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": chat_parts("see ", B)}
    agent.ask([user("what?"), {"role": "assistant", "tool_calls": [call]}, result])
    items = [
        {"type": "function_call", "call_id": "1"} | call["function"],
        {"type": "function_call_output", "call_id": "1", "output": input_parts("see ", B)},
    ]
    agent.client.responses.create(model="policy", input=[user("what?"), *items])
    chat, response = agent.policy.requests
    assert chat.ids == response.ids
    assert image_ids(chat) == [read_image(B).id] * B_TOKENS


def test_a_stored_response_holds_its_images_until_it_is_forgotten(seeing, monkeypatch):
    """Each image is 30 kB of noise, so the store has room for one conversation."""
    monkeypatch.setattr(sessions, "MAX_STORED_BYTES", 50_000)
    agent = seeing(*["a</s>"] * 3, record=False)

    def respond(*parts, **more):
        return agent.client.responses.create(model="policy", input=[user(input_parts(*parts))], **more)

    first = respond(picture(10, 100, 100))
    gc.collect()
    second = respond("why?", previous_response_id=first.id)
    before, after = map(image_ids, agent.policy.requests)
    assert before == after == [before[0]] * A_TOKENS
    respond(picture(11, 100, 100))
    with pytest.raises(openai.BadRequestError, match="names no response"):
        respond("why?", previous_response_id=second.id)
    gc.collect()
    with pytest.raises(TrainingError):
        Image.with_id(before[0])


def test_an_image_is_decoded_once_and_not_on_the_event_loop(served, seeing, monkeypatch):
    threads = []
    monkeypatch.setattr(request_images, "read_image", lambda c: threads.append(threading.get_ident()) or read_image(c))
    agent = seeing("a</s>", "a</s>")
    for _ in range(2):
        agent.ask([user(chat_parts(A))])
    assert len(threads) == 1
    assert threads[0] != served.thread.ident


def test_no_file_is_read_and_no_url_is_fetched(served, seeing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "data:a.png"):
        A.save(name)
    agent = seeing()
    for url in (f"{tmp_path}/a.png", f"file://{tmp_path}/a.png", "data:a.png", f"{served.server.base_url}/models"):
        with pytest.raises(openai.BadRequestError, match="reads no file and fetches no URL"):
            agent.ask([user([{"type": "image_url", "image_url": {"url": url}}])])
        with pytest.raises(openai.BadRequestError, match="reads no file and fetches no URL"):
            agent.client.responses.create(model="policy", input=[user([{"type": "input_image", "image_url": url}])])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user(chat_parts("a", b"words")), r"content\[1\] cannot be used.*not in a known format"),
        (user(chat_parts(saved(A)[:200])), "cannot be read"),
        (user(chat_parts(PIL.Image.new("1", (8001, 8000)))), "limit is 64,000,000"),
        (user([{"type": "image_url", "image_url": "data:;base64,a"}]), "data: URL is not valid"),
        (user([{"type": "image_url", "image_url": {"url": url_of(A), "detail": "low"}}]), "detail is 'low'"),
        (user(chat_parts(*[A] * 4)), "has 4 images. Send at most 3"),
        (user(chat_parts(*[A] * 3)), "over 1,000 pixels"),
        (user(chat_parts(saved(A) + bytes(2**20))), "over 1 MiB"),
        ({"role": "system", "content": chat_parts(A)}, "Only a user's message or a tool's result"),
    ],
)
def test_a_bad_image_is_refused(seeing, monkeypatch, message, cause):
    for name, limit in {"MAX_IMAGES": 3, "MAX_PIXELS": 1000, "MAX_IMAGE_BYTES": 2**20}.items():
        monkeypatch.setattr(request_images, name, limit)
    agent = seeing()
    with pytest.raises(openai.BadRequestError, match=cause):
        agent.ask([message])
    assert not agent.policy.requests


def test_a_model_without_a_tower_refuses_an_image(served):
    with pytest.raises(openai.BadRequestError, match="no vision tower"):
        served.open().ask([user(chat_parts(A))])


def test_a_client_cannot_name_an_image_by_its_id(seeing):
    held = read_image(A)
    for prompt in ([held.id] * A_TOKENS, [[held.id]], [-1]):
        with pytest.raises(openai.BadRequestError, match="as text"):
            seeing().client.completions.create(model="policy", prompt=prompt)
