"""The format in which values travel between the tests and the generated code: one line of JSON for each message.

A scalar travels as itself, and any other value as a list of its type's name and its parts. The generated code is not
trusted, so decoding builds the types that are listed here and no others.
"""

import collections
import json
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, bytes, bytearray)
_MAPPINGS = (collections.Counter, collections.OrderedDict, dict)
# For each type that travels by value, this gives the function that splits a value into its parts.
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


def encode(value: object, refer: Callable[[object], int | str]) -> bytes:
    """Return a value as one line of JSON.

    An instance of a subclass travels as its base type, and a NumPy value as the Python equivalent. Any other object
    stays where it is, and `refer` gives the key that travels in its place.
    """

    def to_json(value: object) -> object:
        if isinstance(value, _SCALARS):
            return value
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return to_json(value.tolist())
        for kind in type(value).__mro__:
            if kind in _PARTS:
                return [kind.__name__, *map(to_json, _PARTS[kind](value))]
        return ["object", refer(value)]

    return json.dumps(to_json(value), separators=(",", ":")).encode() + b"\n"


def decode(line: bytes, look_up: Callable[[int | str], object]) -> Any:
    """Return the value that a line encodes. `look_up` gives the object for a key that `encode` sent in its place.

    >>> decode(encode({(1, "a"): [{2.5}, b"x", 1j, None]}, id), id)
    {(1, 'a'): [{2.5}, b'x', 1j, None]}
    """

    def from_json(encoded: Any) -> object:
        if isinstance(encoded, _SCALARS):
            return encoded
        name, *parts = encoded
        if name == "object":
            return look_up(*parts)
        kind = _TYPES[name]
        parts = list(map(from_json, parts))
        if kind in _MAPPINGS:
            return kind(dict(zip(parts[::2], parts[1::2], strict=True)))
        return kind(parts) if kind in _COLLECTIONS else kind(*parts)

    return from_json(json.loads(line))
