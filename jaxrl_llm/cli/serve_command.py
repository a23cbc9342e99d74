"""`jaxrl-llm serve`: the main thread decodes, while another thread's event loop answers HTTP requests."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

import jaxrl_llm as jr
from jaxrl_llm.cli.model_defaults import ModelDefaults
from jaxrl_llm.data.chat_templates import Chat, Renderer
from jaxrl_llm.errors import ConfigError, printable, whole_numbers
from jaxrl_llm.rewards.response_text import POST_COMPLETION
from jaxrl_llm.runs import oom
from jaxrl_llm.sampler.request_queue import RequestQueue
from jaxrl_llm.sampler.sampling import Sampling
from jaxrl_llm.serving.server import ANY_KEY, Server, is_loopback, listen, new_key
from jaxrl_llm.serving.sessions import Session
from jaxrl_llm.storage.compilation_cache import kept_programs

KEY_VARIABLE = "JAXRL_LLM_API_KEY"
DEFAULT_MAX_TOKENS = 8192


def run_server(
    name: str, host: str, port: int, api_key: str | None, max_tokens: int | None, slots: int | None, max_waiting: int
) -> None:
    """Serve a model until the process gets SIGINT or SIGTERM."""
    _check_limits(max_tokens, slots, max_waiting)
    given_key = _given_key(api_key)
    with listen(host, port) as listener:  # A busy port is found before the weights load.
        defaults = ModelDefaults.of(name)
        model = jr.load(name)
        model.check_writes()
        max_tokens = _longest_sequence(max_tokens, model.decoder.architecture.context)
        stops = tuple(dict.fromkeys([*model.files.stops, *defaults.reward_stops]))
        sampling = Sampling(max_new_tokens=max_tokens - 1, stop=stops, slots=slots)
        chat = Chat(system=defaults.system, template_args=defaults.template_args)
        render = Renderer(model.tokenizer, chat, model.files.stop_ids, model.decoder.vision)

        with _explaining_oom():
            with kept_programs():
                _remark("Compiling the sampler.")
                queue = RequestQueue(model, sampling, max_tokens, max_waiting)
                queue.warm_up()
            hidden = [POST_COMPLETION] if POST_COMPLETION in stops else []  # As in `generate`, others stay in the text.
            session = Session(queue, render, [name], max_tokens, stop=hidden)
            key = given_key or (ANY_KEY if is_loopback(listener.getsockname()[0]) else new_key())
            with _serving(session, key, listener) as base_url, _on_stop_signal(queue.stop):
                if not (defaults.chat and render.wraps):
                    _remark("This model was trained on plain text, so call it at /v1/completions.")
                lines = [
                    f"Serving the model {name} at {base_url}",
                    f"Limits: {max_tokens} tokens in a prompt and its completion, and {queue.capacity} requests.",
                    _key_notice(key, is_given=given_key is not None),
                ]
                print(printable("\n".join(lines)), flush=True)
                queue.run()


def _check_limits(max_tokens: int | None, slots: int | None, max_waiting: int) -> None:
    for flag, value, least in (("max-tokens", max_tokens, 8), ("slots", slots, 1), ("max-waiting", max_waiting, 0)):
        if value is not None:
            whole_numbers(least, "--", **{flag: value})


def _given_key(flag: str | None) -> str | None:
    """Return the key from the flag, or else from the environment, or None if there is neither."""
    key = os.environ.get(KEY_VARIABLE) if flag is None else flag
    if key is not None and not re.fullmatch("[!-~]+", key):
        source = KEY_VARIABLE if flag is None else "--api-key"
        raise ConfigError(f"{source} cannot be sent in a header. Give a key of one or more visible ASCII characters.")
    return key


def _longest_sequence(max_tokens: int | None, context: int) -> int:
    if max_tokens is None:
        return min(DEFAULT_MAX_TOKENS, context)
    if max_tokens > context:
        raise ConfigError(f"--max-tokens is {max_tokens}, but the model's context is {context}. Lower it.")
    return max_tokens


def _key_notice(key: str, is_given: bool) -> str:
    """Return the line that says which key clients need. A key that the user gave is never printed."""
    if is_given:
        return "API key: the one that you gave."
    if key == ANY_KEY:
        return "API key: any, for programs on this machine."
    return f"API key: {key}"


@contextlib.contextmanager
def _explaining_oom() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not oom.shortage(error):
            raise
        raise ConfigError("The server ran out of memory. Lower --slots or --max-tokens.") from error


@contextlib.contextmanager
def _serving(session: Session, key: str, listener: socket.socket) -> Iterator[str]:
    """Serve a session on another thread for the length of the block, and yield the base URL."""
    server = Server()
    server.open(session, key)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="server", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(server.start(listener=listener), loop).result()
        yield server.base_url
    finally:
        asyncio.run_coroutine_threadsafe(server.stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def _on_stop_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` at the first SIGINT or SIGTERM. A second signal has its usual effect."""

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        stop()

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()


def _remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
