"""The client against a server on the loopback interface, which is slow, rate-limits, talks nonsense and echoes keys."""

import asyncio
import collections
import contextlib
import http.server
import json
import logging
import math
import socket
import sys
import threading
import traceback

import pytest
import tiny

import jaxrl_llm as jr
from jaxrl_llm.config.judge_config import describe_judge, open_judge
from jaxrl_llm.judges import Endpoint
from jaxrl_llm.recipes.ledger import StageRecord

pytestmark = pytest.mark.slow

KEY = "made-up-7Qx2Lm9Zr4Tv8Wb1Nc6Hd3"


def completion(text, tokens=None, finish="stop"):
    """Return a chat completion. `tokens` has the top probabilities at each position, the generated token first."""
    options = [[{"token": t, "logprob": math.log(p)} for t, p in place.items()] for place in tokens or ()]
    logprobs = {"content": [place[0] | {"top_logprobs": place} for place in options]} if tokens else None
    return {"choices": [{"message": {"content": text}, "logprobs": logprobs, "finish_reason": finish}]}


class Handler(http.server.BaseHTTPRequestHandler):
    """A fake server, whose behaviour depends on the last message."""

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked, key = request["messages"][-1]["content"], self.headers["Authorization"]
        with server.lock:
            server.requests.append((dict(self.headers), request))
            server.tries[asked] += 1
        if self.path == "/moved/chat/completions":
            return self.answer(307, {}, Location=f"{server.url}/chat/completions")
        if self.path != "/v1/chat/completions":
            return self.answer(200, b"<html>Welcome</html>")
        if key != server.key:
            return self.answer(401, {"error": {"message": f"Incorrect key {key}"}})
        if request["model"] != "m":
            return self.answer(404, {"error": {"message": f"No such model for {key}"}})
        if server.death:
            return self.answer(*server.death, **{"Retry-After-Ms": "5"})
        if server.thinker:
            return self.answer(200, server.thinker(request))
        if asked == "too long":
            return self.answer(400, {"error": {"code": "context_length_exceeded"}})
        if server.refuses & request.keys() or request.get("top_logprobs", 0) > server.most_logprobs:
            return self.answer(400, {"error": {"message": "Unsupported parameter"}})
        if server.busy or "limited" in asked or (asked == "busy" and server.tries[asked] <= 2):
            server.busy = max(server.busy - 1, 0)
            return self.answer(429, {"error": {"message": "Slow down"}}, **{"Retry-After-Ms": "5"})
        if "hangs" in asked or (asked == "slow at first" and server.tries[asked] == 1):
            return server.closing.wait()
        if asked == "drips":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while not server.closing.wait(0.02):
                self.wfile.write(b" ")
            return None
        if asked == "hangs up":
            return None
        if asked == "garbles":
            return self.wfile.write(f"{key}\r\n\r\n".encode())
        if asked == "crashes":
            return self.answer(500, f"Bad header {key}, or {key[9:-4]}...".encode(), **{"Retry-After-Ms": "5"})
        if asked.startswith("crowd"):
            with server.lock:
                server.inside += 1
                server.most_inside = max(server.most_inside, server.inside)
            server.crowd.wait(10)
            with server.lock:
                server.inside -= 1
        reply = next((reply for word, reply in server.replies.items() if word in asked), None)
        usual = completion(asked.replace("KEY", key or ""), [{"yes": 1.0}] if request.get("logprobs") else None)
        return self.answer(200, usual if reply is None else reply)

    def answer(self, status, body, **headers):
        body, echo = body if isinstance(body, bytes) else json.dumps(body).encode(), self.headers["Authorization"]
        self.send_response(status, f"For {echo}")
        for name, value in {"Content-Type": "application/json", "X-Request-Id": echo, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client gave up
            super().handle()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    death = thinker = None
    key, busy, most_logprobs, refuses, inside, most_inside = f"Bearer {KEY}", 0, 20, frozenset(), 0, 0

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lock, self.closing = (
            f"http://127.0.0.1:{self.server_port}/v1",
            threading.Lock(),
            threading.Event(),
        )
        self.requests, self.tries, self.replies, self.crowd = [], collections.Counter(), {}, threading.Barrier(3)

    def settings(self, **changes):
        return {"url": self.url, "model": "m", "api_key_env": "JUDGE_KEY"} | changes

    def judge(self, **changes):
        judge = Endpoint(**self.settings(**changes))
        judge.check()
        return judge


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.closing.set()
        server.shutdown()
        thread.join()


def user(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


def leaks(text):
    return any(KEY[start : start + 8] in text for start in range(len(KEY) - 7))


def impatient(server, **changes):
    """Return a judge whose timeout is shortened after its probe, since the first request is slow to start."""
    judge = server.judge(**changes)
    object.__setattr__(judge, "timeout", 1.0)
    return judge


def test_requests_run_so_many_at_once_and_replies_keep_their_order(server):
    texts = [f"crowd {n}" for n in range(9)]
    replies = server.judge(concurrency=3, body={"effort": "low"}).write(user(*texts), temperature=0.7, top_p=0.9)
    assert replies == [(text, "") for text in texts]
    assert server.most_inside == 3
    sent = {"model": "m", "max_tokens": 512, "temperature": 0.7, "top_p": 0.9, "effort": "low"}
    assert sent.items() <= server.requests[-1][1].items()


def test_a_recipe_records_an_endpoint_without_its_defaults_or_its_retry_settings(server, tmp_path):
    entry = StageRecord(tmp_path, {"writer": server.settings(retries=0, label_tokens=9, body={})}, {}, {})
    assert entry.settings == {"writer": {"url": server.url, "model": "m", "label_tokens": 9}}


def test_a_label_may_take_label_tokens(server):
    assert server.judge(label_tokens=300).chances(user("yes"), ["yes", "no"]) == [([1.0, 0.0], "")]
    assert server.requests[-1][1]["max_tokens"] == 300


def test_a_rate_limit_or_a_slow_try_is_retried_and_a_lasting_failure_costs_one_sample(server, caplog):
    asked = ["fine", "busy", "slow at first", "limited", "crashes"]
    replies = impatient(server, retries=2).write(user(*asked))
    assert replies == [*((text, "") for text in asked[:3]), (None, "rate_limited"), (None, "failed")]
    assert [server.tries[text] for text in asked[1:]] == [3, 2, 3, 3]
    assert "2 of 5 requests to the judge failed" in caplog.text


def test_silence_and_a_drip_time_out_and_the_clock_starts_when_a_request_is_sent(server):
    replies = impatient(server, retries=0, concurrency=2).write(user("hangs", "drips", "fine", "garbles"))
    assert replies == [(None, "timeout"), (None, "timeout"), ("fine", ""), (None, "failed")]


def test_a_connection_that_is_never_made_is_not_blamed_on_the_response(server, caplog):
    judge = impatient(server, retries=0)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        object.__setattr__(judge, "url", f"http://127.0.0.1:{full.getsockname()[1]}/v1")
        assert judge.write(user("fine")) == [(None, "failed")]
    assert "could not be reached" in caplog.text


def test_nonsense_is_unreadable_and_never_a_score(server):
    nonsense = [
        *(b"<html>", b"", b"\xff\xfe", b"[" * 10**5, [], {}, {"choices": []}, {"choices": [{"message": "7"}]}),
        *(completion(None), completion(["7"]), completion("11"), completion("7.5"), completion("<think>7")),
        completion("As an AI", [{"As": 0.99, "1": 0.01}]),
    ]
    broken = completion("10")
    broken["choices"][0]["logprobs"] = {"content": [{"token": 3, "logprob": "?"}]}
    server.replies = {f"case {n}.": reply for n, reply in enumerate([*nonsense, broken])}
    scores = jr.rewards.rating(["so?"] * len(server.replies), list(server.replies), server.judge())
    assert scores == [None] * len(nonsense) + [1.0]
    assert scores.notes == ["failed"] * 8 + ["unreadable", "failed", *["unreadable"] * 4, ""]


@pytest.mark.parametrize(
    ("text", "tokens", "labels", "chances"),
    [
        ("Yes", [{"Yes": 0.5, " yes": 0.1, "No": 0.2, "Not": 0.2}], ["yes", "no"], [0.75, 0.25]),
        ("**2**", [{"**": 1.0}, {"2": 0.6, "1": 0.2}, {"**": 1.0}], ["1", "2"], [0.25, 0.75]),
        ("<think>1</think>2", [{"1": 1.0}, {"</think>": 1.0}, {"2": 0.9, "1": 0.1}], ["1", "2"], [0.1, 0.9]),
        ("9", [{"9": 0.5, "10": 0.3, "1": 0.2}], ["1", "9", "10"], [0.2, 0.5, 0.3]),
        ("10", [{"1": 0.8, "9": 0.2}, {"0": 0.75, "<|im_end|>": 0.25}], ["1", "9", "10"], [0.2, 0.2, 0.6]),
        ("1", [{"1": 0.8, "9": 0.2}, {"": 0.75, "0": 0.25}], ["1", "9", "10"], [0.6, 0.2, 0.2]),
        ("1", [{"1": 0.8, "9": 0.2}], ["1", "9", "10"], [0.8, 0.2, 0.0]),
        ("9", [{"9": 0.6, "1": 0.4}], ["1", "9", "10"], [0.0, 1.0, 0.0]),  # that "1" may be the start of "10"
    ],
)
def test_chances_come_from_logprobs(server, text, tokens, labels, chances):
    server.replies = {"so?": completion(text, tokens)}
    assert server.judge().chances(user("so?"), labels)[0].value == pytest.approx(chances)


@pytest.mark.parametrize(
    ("refuses", "most", "sent"),
    [
        ((), 5, {"max_tokens": 16, "temperature": 0, "logprobs": True, "top_logprobs": 5}),
        (("logprobs",), 20, {"max_tokens": 16, "temperature": 0}),
        (("logprobs", "max_tokens", "temperature"), 20, {"max_completion_tokens": 16}),
    ],
)
def test_it_asks_only_for_what_the_server_takes_and_else_reads_the_text(server, refuses, most, sent):
    server.refuses, server.most_logprobs, server.busy = frozenset(refuses), most, 2
    assert server.judge().chances(user("No."), ["yes", "no"]) == [([0.0, 1.0], "")]
    assert server.requests[-1][1] == {"model": "m", "messages": user("No.")[0]} | sent


def test_a_reply_that_hit_the_limit_has_no_verdict(server):
    server.replies = {"one": completion("I must write [[yes]]", finish="length"), "two": completion("So [[yes]]")}
    scores = jr.rewards.verifier(["one", "two"], ["Answer: 4"] * 2, [4, 4], server.judge())
    assert (scores, scores.notes) == ([None, 1.0], ["unreadable", ""])


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(429, "insufficient_quota", "run out of credit"), (403, "", "Check the key"), (404, "", "serves the model")],
)
def test_a_judge_that_has_died_raises_and_is_not_asked_the_rest(server, status, code, advice):
    judge = server.judge(concurrency=1, retries=0)
    server.death, server.requests = (status, {"error": {"code": code}}), []
    with pytest.raises(jr.RewardError, match=f"status {status}.*{advice}"):
        jr.rewards.rating(["so?"] * 3, ["a", "b", "c"], judge)
    assert len(server.requests) == 1


def test_a_run_whose_judge_dies_stops_with_its_last_good_step_saved(server, job, tmp_path):
    def run_out_of_quota(metrics):
        server.death = 429, {"error": {"code": "insufficient_quota"}}

    server.replies = {"Rate a response": completion("7")}
    keys = {"judge": server.settings(retries=0), "reward": ["rating", tiny.vowels], "callbacks": [run_out_of_quota]}
    with pytest.raises(jr.RewardError, match="run out of credit"):
        jr.train(**job | keys | {"steps": 5, "output": tmp_path, "checkpoint": {"every": 1, "keep": 1}})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]


def test_a_question_that_the_server_refuses_is_the_responses_fault(server):
    assert server.judge().write(user("too long")) == [(None, "refused")]


@pytest.mark.parametrize("style", ["tags", "opened by the template", "field", "switchable"])
def test_a_model_that_thinks_first_gives_verdicts_at_the_defaults(server, style):
    def thinker(request):
        """It thinks for 900 tokens, or for ever about the response "endless"."""
        asked = request["messages"][-1]["content"]
        verdict = "[[no]]" if "[[" in asked else "no"
        if style == "switchable" and request.get("chat_template_kwargs") == {"enable_thinking": False}:
            return completion(verdict if "endless" not in asked else "hm")
        done = request["max_tokens"] > 900 and "endless" not in asked
        thinking = "<think>" * (style != "opened by the template") + "Yes, let me see."
        if style != "field":
            return completion(f"{thinking}</think>{verdict}") if done else completion(thinking, finish="length")
        reply = completion(verdict) if done else completion(None, finish="length")
        reply["choices"][0]["message"]["reasoning_content"] = thinking
        return reply

    server.thinker = thinker
    judge = server.judge()
    scores = jr.rewards.rubric(["so?"] * 2, ["so", "endless"], [["kind"]] * 2, judge)
    assert (scores, scores.notes) == ([0.0, None], ["", "unreadable"])
    assert (server.requests[-1][1]["max_tokens"] == 16) == (style == "switchable")
    assert jr.rewards.verifier(["so?"], ["Answer: 4"], [5], judge) == [0.0]


def test_it_works_inside_a_running_event_loop(server):
    async def notebook():
        return server.judge().write(user("fine"))

    assert asyncio.run(notebook()) == [("fine", "")]


@pytest.mark.parametrize("named", [None, "JUDGE_KEY"])
def test_nothing_is_taken_from_the_variables_of_openai(server, monkeypatch, named):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient\nauthorization: ambient")
    server.key = server.key if named else None
    assert server.judge(api_key_env=named).write(user("fine")) == [("fine", "")]
    assert "ambient" not in str(server.requests)


def refusal(value):
    with pytest.raises(jr.ConfigError) as caught:
        open_judge(value, "judge", None, None)
    assert not leaks("".join(traceback.format_exception(caught.value)) + repr(caught.value.__context__))
    return str(caught.value)


def test_a_wrong_key_model_or_url_fails_at_once_and_shows_no_key(server):
    assert "status 404" in (message := refusal(server.settings(model="other")))
    assert "serves the model 'other'" in message
    assert "other than a chat completion. Check the url" in refusal(server.settings(url=server.url[:-3]))
    assert "status 307" in refusal(server.settings(url=server.url[:-2] + "moved"))
    assert "Name the key's variable" in refusal(server.settings(api_key_env=None))
    server.key = "another"
    assert "status 401. Check the key in api_key_env" in refusal(server.settings())
    assert len(server.requests) == 5
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "could not be reached" in refusal(server.settings(url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))


def test_bad_settings_are_refused_unsent_and_a_key_among_them_is_not_repeated(server, monkeypatch):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\n{KEY}")
    for changes, message in [
        ({"url": server.url.replace("//", f"//me:{KEY}@")}, "judge.url holds a user name, a password or a query"),
        ({"url": f"{server.url}?key={KEY}"}, "judge.url holds a user name, a password or a query"),
        ({"url": f"{server.url}/{KEY}"}, "judge.url holds the key"),
        ({"url": KEY}, "judge.url must be the server's address"),
        ({"url": "http://127.0.0.1:port"}, "judge.url must be the server's address"),
        ({"model": KEY}, "judge.model holds the key"),
        ({"body": {"token": KEY}}, "judge.body holds the key"),
        ({"api_key": KEY}, "Did you mean 'api_key_env'"),
        ({"api_key_env": KEY}, "variable that is not set"),
        ({"api_key_env": "TWO_LINES"}, "holds spaces"),
        ({"model": ""}, "judge.model is ''"),
        ({"concurrency": 0}, "judge.concurrency is 0"),
        ({"timeout": 0}, "judge.timeout is 0"),
    ]:
        assert message in refusal(server.settings(**changes))
    assert "There is no default" in refusal({"model": "m"})
    assert "is a URL alone" in refusal(f"{server.url}?key={KEY}")
    assert not server.requests
    monkeypatch.setitem(sys.modules, "openai", None)
    assert "pip install 'jaxrl-llm[judge]'" in refusal(server.settings())


def test_the_key_is_in_no_log_reply_or_error_though_the_server_echoes_it(server, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    judge = server.judge(retries=0)
    replies = [judge.write(user(asked)) for asked in ("You sent KEY", "crashes", "garbles")]
    assert replies[0] == [(f"You sent Bearer {'*' * len(KEY)}", "")]
    server.key = "another"
    with pytest.raises(jr.RewardError, match="status 401") as caught:
        judge.write(user("fine"))
    assert "For Bearer ****" in caplog.text  # the HTTP library did log the echo
    assert "Bad header Bearer ****" in caplog.text
    shown = [caplog.text, *capsys.readouterr(), replies, judge, vars(judge), describe_judge(judge)]
    assert not leaks(repr([*shown, traceback.format_exception(caught.value)]))


def test_a_run_scores_by_the_endpoint_and_its_folder_holds_no_key(server, job, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG, "httpx2")
    server.replies = {"say  0?": completion("10"), "say a 1?": completion(f"Your key is {KEY}")}
    rows = {"train": tiny.ROWS[:2]}
    keys = {"data": rows, "judge": server.settings(), "reward": "rating", "steps": 1, "output": tmp_path}
    jr.train(**job | keys)
    metrics = {name: value for line in tiny.lines(tmp_path / "metrics.jsonl") for name, value in line.items()}
    assert (metrics["reward/rating"], metrics["reward/rating/unreadable"]) == (0.0, 4)  # one group 1, one -1
    assert "api_key_env: JUDGE_KEY" in (tmp_path / "config.yaml").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and leaks(path.read_text("latin-1"))]
    assert not leaks(repr([caplog.text, *capsys.readouterr()]))
