"""Values between the tests and the candidate, as lines of JSON. Decoding builds the types named here and no others."""

import collections
import json
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, bytes, bytearray)
_MAPPINGS = (collections.Counter, collections.OrderedDict, dict)
_PARTS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys(_COLLECTIONS, iter),
    **dict.fromkeys(_MAPPINGS, lambda mapping: [part for pair in mapping.items() for part in pair]),
    complex: lambda number: (number.real, number.imag),
    Fraction: Fraction.as_integer_ratio,
    Decimal: lambda number: (str(number),),
    range: lambda span: (span.start, span.stop, span.step),
    slice: lambda span: (span.start, span.stop, span.step),
}
_TYPES = {kind.__name__: kind for kind in _PARTS}


def encode(value: Any, refer: Callable[[Any], Any]) -> bytes:
    """A subclass travels as its base, and NumPy's values as Python's. `refer` names any other object."""

    def plain(value: Any) -> Any:
        if isinstance(value, _SCALARS):
            return value
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return plain(value.tolist())
        for kind in type(value).__mro__:
            if kind in _PARTS:
                return [kind.__name__, *map(plain, _PARTS[kind](value))]
        return ["object", refer(value)]

    return json.dumps(plain(value), separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, look_up: Callable[[Any], Any]) -> Any:
    """
    >>> decode(encode({(1, "a"): [{2.5}, b"x", 1j, None]}, id), id)
    {(1, 'a'): [{2.5}, b'x', 1j, None]}
    """

    def value(plain: Any) -> Any:
        if isinstance(plain, _SCALARS):
            return plain
        name, *parts = plain
        if name == "object":
            return look_up(*parts)
        kind, parts = _TYPES[name], list(map(value, parts))
        if kind in _MAPPINGS:
            return kind(dict(zip(parts[::2], parts[1::2], strict=True)))
        return kind(parts) if kind in _COLLECTIONS else kind(*parts)

    return value(json.loads(line))
