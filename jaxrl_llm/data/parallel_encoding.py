"""This module tokenises a large source on all the cores of all the hosts.

The main process reads the rows and runs `data.map`, in order, since a map function may keep state. Chunks of rows
then go to worker processes, which render and tokenise them. Each host takes its share of the chunks, and receives
the other hosts' results.
"""

import base64
import collections
import contextlib
import itertools
import pickle
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import loky

from jaxrl_llm.data.dataset import ColumnTypes, column_types, encode_rows
from jaxrl_llm.data.dropped_rows import RowTally
from jaxrl_llm.data.encoding import Encoder
from jaxrl_llm.data.example_files import serialised
from jaxrl_llm.data.readers import Located
from jaxrl_llm.data.row_pickles import pickled_rows
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.runtime import hosts

_CHUNK_ROWS = 1024
_CHUNK_BYTES = 2**20
_MOST_WORKERS = 48  # The main process cannot read rows fast enough for more.
_SECONDS_BEFORE_WORKERS = 3.0  # Workers take about this long to start, so a short job is better done without them.
_IDLE_SECONDS = 60  # An idle worker then exits, so none outlives a main process that was killed.
_WORKER_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}


class EncodedChunk(NamedTuple):
    """The result of tokenising some consecutive rows."""

    examples: bytes  # What `serialised` returns for them.
    tally: RowTally
    types: ColumnTypes


class _Work(NamedTuple):
    """How rows are to be tokenised."""

    encoder: Encoder
    prompt_limit: int

    def encode(self, chunk: list[bytes]) -> EncodedChunk:
        """Tokenise a chunk of pickled rows."""
        tally = RowTally()
        examples = list(encode_rows(map(pickle.loads, chunk), self.encoder, self.prompt_limit, tally))
        return EncodedChunk(serialised(examples), tally, column_types(examples))


_WORK_OF_THIS_WORKER: list[_Work] = []


def encoded_chunks(rows: Located, encoder: Encoder, prompt_limit: int, shared: bool) -> Iterator[EncodedChunk]:
    """Yield the tokenised chunks of a source in order.

    With `shared`, every host must call this with the same rows, inside `hosts.agreed`.
    """
    work = _Work(encoder, prompt_limit)
    chunks = _chunks(pickled_rows(rows))
    if not shared or hosts.is_alone():
        yield from _encode_on_this_host(chunks, work)
        return
    own_chunks = itertools.islice(chunks, hosts.rank(), None, len(hosts.members()))
    for own in itertools.chain(_encode_on_this_host(own_chunks, work), [None]):
        results = hosts.exchange(own and base64.b64encode(pickle.dumps(own)).decode())
        yield from (pickle.loads(base64.b64decode(result)) for result in results if result)
        if not all(results):  # The chunks are dealt in turn, so the first host without one marks the end.
            break
    collections.deque(chunks, maxlen=0)  # Any rows that are left must pass `data.map`, which counts those it drops.


def _chunks(rows: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk: list[bytes] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row)
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _encode_on_this_host(chunks: Iterator[list[bytes]], work: _Work) -> Iterator[EncodedChunk]:
    """Yield each chunk's result in order. The first chunks are done here, and any others by worker processes."""
    workers = min(loky.cpu_count(), _MOST_WORKERS)
    deadline = time.monotonic() + _SECONDS_BEFORE_WORKERS
    for chunk in chunks:
        yield work.encode(chunk)
        if workers > 1 and time.monotonic() > deadline:
            break
    with _pool(workers, work) as pool:
        pending: collections.deque[Future[EncodedChunk]] = collections.deque()
        for chunk in chunks:
            pending.append(pool.submit(_encode_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


@contextlib.contextmanager
def _pool(workers: int, work: _Work) -> Iterator[loky.ProcessPoolExecutor]:
    """Yield a pool whose workers start with its first job. Unlike multiprocessing, loky does not rerun `__main__`."""
    pool = loky.ProcessPoolExecutor(
        workers, timeout=_IDLE_SECONDS, initializer=_start_worker, initargs=(work,), env=_WORKER_ENVIRONMENT
    )
    try:
        yield pool
    except loky.BrokenProcessPool as error:
        raise ConfigError(
            "A process that was tokenising the data has died, perhaps for lack of memory. Set the environment variable "
            f"LOKY_MAX_CPU_COUNT to fewer than {workers} processes."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def _start_worker(work: _Work) -> None:
    _WORK_OF_THIS_WORKER.append(work)


def _encode_in_worker(chunk: list[bytes]) -> EncodedChunk:
    return _WORK_OF_THIS_WORKER[0].encode(chunk)
