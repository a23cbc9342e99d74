"""A digest of everything that a function can reach, by which the cache of tokenised data notices another `data.map`.

No run folder stores it. Unlike the digests that a resume compares, it would rather change without cause than miss a
change.
"""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType

from jaxrl_llm.runs.function_digests import CONSTANT, FactReader, Scope, instructions_of, is_user_code

_READ_IN_PARTS = (*CONSTANT, FunctionType, MethodType, ModuleType, type, functools.partial)


def state_digest(function: object) -> str:
    """Return a hash of a function's code and of every value that it can reach."""
    return f"{sys.implementation.cache_tag}:{_StateReader().digest(function)}"


class _StateReader(FactReader):
    """Lists the current value of every variable, including containers, arrays and the files that a value names."""

    def __init__(self) -> None:
        super().__init__(as_written=False)

    def facts(self, value: object, follow: bool = False) -> Iterator[str]:
        """Yield the facts of a value. An object from an installed package is represented by its pickle."""
        if isinstance(value, str | PurePath):
            yield from _file_facts(value)
        if isinstance(value, re.Pattern):  # A long pattern's repr is cut short.
            yield repr((value.pattern, value.flags))
        elif isinstance(value, set | frozenset):
            yield repr(sorted(map(repr, value)))
        elif isinstance(value, dict | list | tuple):
            yield from self._container(value)
        elif isinstance(value, FunctionType | ModuleType) and not is_user_code(value):
            file = value.__code__.co_filename if isinstance(value, FunctionType) else vars(value).get("__file__")
            yield from _source_facts(file)
        elif not isinstance(value, _READ_IN_PARTS) and not is_user_code(type(value)):
            yield from _pickle_facts(value)
        yield from super().facts(value, follow)

    def _container(self, container: dict | list | tuple) -> Iterator[str]:
        """Yield the facts of a container's items. Secrets are not masked, since that could hide a change."""
        yield f"{type(container).__name__} {len(container)}"
        if id(container) not in self.seen:
            self.seen[id(container)] = container
            for item in itertools.chain(*container.items()) if isinstance(container, dict) else container:
                yield from self.facts(item)

    def _function(self, function: FunctionType) -> Iterator[str]:
        yield from super()._function(function)
        yield from self.facts([function.__defaults__, function.__kwdefaults__])
        folder = Path(function.__code__.co_filename).parent
        for op in instructions_of(function.__code__):
            if op.opname == "IMPORT_NAME":
                yield from _imported_file_facts(op.argval)
            elif op.opname == "LOAD_CONST" and isinstance(op.argval, str):
                yield from _file_facts(op.argval)
                yield from _file_facts(folder / op.argval)

    def _attributes(self, instance: object) -> Iterator[str]:
        yield from super()._attributes(instance)
        yield from self.facts(object.__getstate__(instance))  # This holds its `__dict__` and its slots.

    def _argument(self, name: str, value: object, is_mutable: bool) -> Iterator[str]:
        yield from self.facts(value)

    def _variable(self, name: str, value: object, scope: Scope, attributes: list[str]) -> Iterator[str]:
        if isinstance(value, ModuleType) and is_user_code(value):
            for attribute in sorted(vars(value).keys() & set(attributes)):
                others = [other for other in attributes if other != attribute]
                yield from self._variable(attribute, vars(value)[attribute], scope, others)
        else:
            yield from self.facts(value)


def _pickle_facts(value: object) -> Iterator[str]:
    with contextlib.suppress(Exception):  # A lock or a connection has no pickle, and may raise anything.
        yield hashlib.sha256(pickle.dumps(value)).hexdigest()


def _source_facts(file: str | None) -> Iterator[str]:
    """Yield a hash of a module's file, if it has one. Its times would not do, since they differ among hosts."""
    if file and os.path.isfile(file):
        yield hashlib.sha256(Path(file).read_bytes()).hexdigest()


def _imported_file_facts(module: str) -> Iterator[str]:
    """Yield the facts of the file that an import inside a function would run."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module)
        yield from _source_facts(spec.origin if spec else None)


def _file_facts(name: str | PurePath) -> Iterator[str]:
    """Yield the size and the times of the file that a value names, if it names one."""
    if os.path.isfile(name):
        status = os.stat(name)
        yield f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
