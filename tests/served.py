"""A scripted policy behind a real server, for tests that call it with the stock client."""

import asyncio
import threading
import time
from types import SimpleNamespace

import openai
from chats import SPECIALS, byte_tokenizer

from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.sampler.requests import Draws
from jaxrl_llm.serving.server import Server
from jaxrl_llm.serving.sessions import Session

END = "<|im_end|>"
HANG = "<hang>"  # A turn that ends with this never finishes.
# The script is spelled a byte at a time, so tokenising a turn again would join each "th".
TOKENIZER = byte_tokenizer(specials=(*SPECIALS, HANG), merges=[("t", "h")])
NUMBER = {"type": "integer"}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add.",
        "parameters": {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]},
    },
}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1,   "b": 2}}</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def spelled(text, tokenizer=TOKENIZER):
    """The text's ids, with "th" as two tokens."""
    return [token for piece in text.replace("th", "t\0h").split("\0") for token in tokenizer.encode(piece)]


def eventually(condition):
    """Wait for something that the server's thread does."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Script:
    """A policy that takes its turns from a list, a token at a time. A turn may be an exception or a function."""

    def __init__(self, turns, tokenizer, stop_ids):
        self.turns = list(turns)
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        self.requests = []
        self.running = 0
        self.together = 0  # No token is drawn until this many requests have come.

    async def generate(self, request):
        self.requests.append(request)
        turn = self.turns.pop(0)
        if isinstance(turn, Exception):
            raise turn
        self.running += 1
        try:
            while len(self.requests) < self.together:
                await asyncio.sleep(0.05)
            tokens = spelled(turn(request) if callable(turn) else turn, self.tokenizer)
            for count, token in enumerate(tokens, 1):
                await asyncio.sleep(0)
                text = self.tokenizer.decode(tokens[:count])
                if text.endswith(HANG):
                    await asyncio.Event().wait()
                stopped = token in self.stop_ids or any(stop in text for stop in request.stop)
                finish = "stop" if stopped else "length" if count == request.max_tokens else None
                yield Draws([token], [-count / 8], finish)
                if finish:
                    return
        finally:
            self.running -= 1


class Served:
    """A server on an event loop in another thread, as training runs it."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.server = Server()
        self.wait(self.server.start())
        self.client = openai.OpenAI(base_url=self.server.base_url, api_key="none", max_retries=0, timeout=60)

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def call(self, function, *arguments):
        async def on_loop():
            return function(*arguments)

        return self.wait(on_loop())

    def open(self, *turns, tokenizer=TOKENIZER, stop_ids=None, key=None, chat=None, vision=None, **settings):
        """A new session whose policy writes `turns`, and a client that has its key."""
        stop_ids = stop_ids or (tokenizer.convert_tokens_to_ids(END),)
        policy = Script(turns, tokenizer, stop_ids)
        render = Renderer(tokenizer, chat or Chat(), stop_ids, vision)
        session = Session(policy, render, **{"models": ["policy"], "context": 4096, "record": True} | settings)
        key = self.call(self.server.open, session, key)
        client = self.client.with_options(api_key=key or "anything")

        def ask(messages, **more):
            return client.chat.completions.create(**{"model": "policy", "messages": messages} | more)

        return SimpleNamespace(policy=policy, session=session, key=key, client=client, ask=ask)

    def stop(self):
        self.client.close()
        self.wait(self.server.stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
