"""Bad requests get the API's errors, and clients that leave or crowd in do no harm."""

import asyncio
import gc
import http.client
import json
import logging
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
from chats import byte_tokenizer
from served import ADD, END, HANG, TOKENIZER, Served, eventually, spelled, user

from jaxrl_llm.errors import ConfigError
from jaxrl_llm.sampler.requests import OverLimit, Overloaded
from jaxrl_llm.serving.endpoints import MAX_BODY_BYTES
from jaxrl_llm.serving.server import ANY_KEY, Server

CHAT, RESPONSES, TEXT = "/v1/chat/completions", "/v1/responses", "/v1/completions"
VALID = {
    CHAT: {"model": "policy", "messages": [user("q")]},
    RESPONSES: {"model": "policy", "input": "q"},
    TEXT: {"model": "policy", "prompt": "q"},
}
GOOD_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
BAD_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{oops"}}


@pytest.fixture
def own_server():
    served = Served()
    yield served
    served.stop()


def send(served, key, body, path=CHAT, method="POST", **headers):
    """Send a request without the client, and return its connection."""
    connection = http.client.HTTPConnection(urlsplit(served.server.base_url).netloc, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, {"Authorization": f"Bearer {key}"} | headers)
    return connection


def refusal(connection):
    response = connection.getresponse()
    error = json.load(response)["error"]
    connection.close()
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
        (CHAT, {"presence_penalty": 0.5}, "presence_penalty"),
        (CHAT, {"guided_json": {}}, "guided_json"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"tools": [ADD], "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [ADD], "tool_choice": ADD}, "tool_choice"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": 1}}]}, "tools[0].function.name"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
        (CHAT, {"messages": [user([{"type": "image_url", "image_url": {}}])]}, "messages[0].content[0].image_url.url"),
        (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "messages[0].content[0]"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [user("q")] * 10_001}, "messages"),
        (CHAT, {"messages": [user("q"), {"role": "assistant", "tool_calls": [GOOD_CALL]}]}, "messages"),
        (CHAT, {"messages": ["q"]}, "messages[0]"),
        (CHAT, {"messages": [user(1)]}, "messages[0].content"),
        (CHAT, {"messages": [user(None)]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "pirate", "content": "q"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]}, "messages[0].tool_calls[0]"),
        (CHAT, {"model": None}, "model"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"stop": [1]}, "stop[0]"),
        (CHAT, {"stop": ["a"] * 17}, "stop"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [user("q")] * 10_001}, "input"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": "1"}]}, "input[0].call_id"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "input[0].content[0]"),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, "text.format"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"background": True}, "background"),
        (TEXT, {"echo": True}, "echo"),
        (TEXT, {"logprobs": 1}, "logprobs"),
        (TEXT, {"prompt": [1, 2]}, "prompt"),
    ],
)
def test_a_bad_parameter_is_named(served, path, change, param):
    agent = served.open()
    status, error = refusal(send(served, agent.key, VALID[path] | change, path))
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]
    assert not agent.policy.requests


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"model": "\xff"}',
        b"[" * 100_000,
        json.dumps(VALID[CHAT] | {"messages": [user("\ud800")]}).encode(),
        json.dumps(VALID[CHAT] | {"temperature": float("nan")}).encode(),
    ],
    ids=["empty", "cut", "list", "not UTF-8", "deep", "lone surrogate", "NaN"],
)
def test_a_body_that_is_not_a_json_object_is_refused(served, body):
    status, error = refusal(send(served, served.open().key, body))
    assert status == 400
    assert "JSON" in error["message"]


def test_an_oversized_body_is_refused_whether_or_not_it_declares_its_length(served):
    key = served.open().key
    assert refusal(send(served, key, None, **{"Content-Length": str(MAX_BODY_BYTES + 1)}))[0] == 413
    assert refusal(send(served, key, iter([b" " * (1 << 20)] * 17)))[0] == 413


def test_wrong_routes_and_keys_are_refused(served):
    key = served.open().key
    assert refusal(send(served, key, {}, "/v1/embeddings"))[0] == 404
    assert refusal(send(served, key, None, method="GET"))[0] == 405
    for wrong in (key[:-1], "", "\xe9"):
        status, error = refusal(send(served, wrong, VALID[CHAT]))
        assert (status, error["code"]) == (401, "invalid_api_key")


def test_a_huge_prompt_is_refused_without_reaching_the_policy(served):
    agent = served.open()
    status, error = refusal(send(served, agent.key, VALID[CHAT] | {"messages": [user("a b " * 10**6)]}))
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert not agent.policy.requests


@pytest.mark.parametrize(
    ("template", "words"), [(None, "/v1/completions"), ("{{ 1 / (messages|length - 2) }}", "zero")]
)
def test_a_conversation_that_the_model_cannot_render_is_the_requests_fault(served, template, words):
    agent = served.open(tokenizer=byte_tokenizer(template))
    with pytest.raises(openai.BadRequestError, match=words):
        agent.ask([user("q"), user("r")])


@pytest.mark.parametrize("path", VALID)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (OverLimit("Too long."), (400, "context_length_exceeded")),
        (Overloaded("Too busy."), (429, "rate_limit_exceeded")),
        (ValueError("Broken."), (500, None)),
    ],
)
def test_the_policys_refusal_comes_before_any_event(served, path, stream, raised, expected):
    status, error = refusal(send(served, served.open(raised).key, VALID[path] | {"stream": stream}, path))
    assert (status, error["code"]) == expected
    assert str(raised) in error["message"]


def test_one_refused_choice_cancels_the_others(served):
    agent = served.open(f"a{HANG}", Overloaded("Too busy."))
    with pytest.raises(openai.RateLimitError):
        agent.ask([user("q")], n=2, stream=True)
    assert (agent.policy.running, agent.session.exchanges) == (0, [])


def test_a_stream_that_its_client_leaves_is_cancelled_and_recorded(served):
    agent = served.open(f"the{HANG}")
    with agent.ask([user("q")], stream=True) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content.endswith("e"))
    eventually(lambda: agent.policy.running == 0)
    [exchange] = agent.session.exchanges
    assert (exchange.tokens, exchange.reply["content"]) == (spelled("the"), "the")


@pytest.mark.parametrize("path", VALID)
def test_a_plain_request_that_its_client_abandons_is_cancelled_and_not_recorded(served, path):
    agent = served.open(f"the{HANG}")
    connection = send(served, agent.key, VALID[path], path)
    eventually(lambda: agent.policy.running == 1)
    connection.close()
    eventually(lambda: agent.policy.running == 0)
    assert agent.session.exchanges == []


def test_exchanges_are_in_the_order_in_which_they_started(served):
    agent = served.open(f"first{HANG}", f"second{END}")
    with agent.ask([user("q")], stream=True) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content.endswith("t"))
        agent.ask([user("r")])
        seen_at_close = served.call(lambda: served.server.close(agent.key) or list(agent.session.exchanges))
    assert [exchange.text for exchange in seen_at_close] == ["first", "second"]


def test_closing_a_key_ends_its_requests_and_frees_its_session(served):
    agent = served.open(f"a{END}", f"b{HANG}", f"c{HANG}")
    agent.ask([user("q")])
    chunks = agent.ask([user("q")], stream=True)
    plain = send(served, agent.key, VALID[CHAT])
    eventually(lambda: agent.policy.running == 2)
    served.call(served.server.close, agent.key)
    assert refusal(plain)[0] == 401
    with pytest.raises(openai.APIError, match="closed"):
        list(chunks)
    with pytest.raises(openai.AuthenticationError):
        agent.ask([user("q")])
    assert agent.policy.running == 0
    session = weakref.ref(agent.session)
    agent.__dict__.clear()
    gc.collect()
    assert session() is None


def test_256_clients_at_once_each_get_their_own_answer(served):
    def echo(request):
        return TOKENIZER.decode(request.ids).split("\n")[1]

    agent = served.open(*[echo] * 256)
    agent.policy.together = 256

    async def ask(client, number):
        stream = number % 2 == 0
        answer = await client.chat.completions.create(model="policy", messages=[user(str(number))], stream=stream)
        if not stream:
            return answer.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])

    async def crowd():
        async with openai.AsyncOpenAI(base_url=served.server.base_url, api_key=agent.key, max_retries=0) as client:
            client = client.with_options(timeout=120)
            return await asyncio.gather(*(ask(client, number) for number in range(256)))

    assert asyncio.run(crowd()) == [str(number) for number in range(256)]


def test_an_idle_connection_stays_open(own_server):
    served = own_server
    agent = served.open(f"a{END}", f"b{END}")
    connection = send(served, agent.key, VALID[CHAT])
    connection.getresponse().read()
    clock = served.loop.time
    served.loop.time = lambda: clock() + 3600
    served.wait(asyncio.sleep(0.01))
    connection.request("POST", CHAT, json.dumps(VALID[CHAT]), {"Authorization": f"Bearer {agent.key}"})
    assert json.load(connection.getresponse())["choices"][0]["message"]["content"] == "b"
    connection.close()


def test_without_a_key_programs_are_answered_and_web_pages_are_not(own_server):
    agent = own_server.open(f"a{END}", f"b{END}", key=ANY_KEY)
    assert agent.ask([user("q")]).choices[0].message.content == "a"
    assert agent.ask([user("q")], extra_headers={"Host": "localhost:1"}).choices[0].message.content == "b"
    for headers in ({"Origin": "null"}, {"Host": "page.invalid"}, {"Host": "["}, {"Sec-Fetch-Site": "cross-site"}):
        assert refusal(send(own_server, "any", VALID[CHAT], **headers))[0] == 403


def test_stopping_ends_the_requests_in_progress():
    served = Served()
    agent = served.open(f"a{HANG}")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(refusal, send(served, agent.key, VALID[CHAT]))
        eventually(lambda: agent.policy.running == 1)
        served.stop()
        assert answer.result()[0] == 503
    assert agent.policy.running == 0


def test_a_server_leaves_signals_and_logging_alone_and_names_a_busy_port():
    def process_state():
        loggers = [logging.getLogger(name) for name in ("", "uvicorn", "uvicorn.error", "uvicorn.access")]
        return signal.getsignal(signal.SIGTERM), [(each.level, [*each.handlers], each.propagate) for each in loggers]

    async def start_twice():
        before = process_state()
        server = Server()
        await server.start()
        assert process_state() == before
        port = urlsplit(server.base_url).port
        with pytest.raises(ConfigError, match=f"port {port}: Address already in use. Choose"):
            await Server().start(port=port)
        await server.stop()

    asyncio.run(start_twice())
