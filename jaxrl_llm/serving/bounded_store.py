"""A least-recently-used store with a bound on the total size of its values."""

from collections import OrderedDict

_ENTRY_BYTES = 1024  # Each entry is charged this much for its key and its containers.


class BoundedStore[Value]:
    """A mapping that forgets its least recently used entries once they exceed `max_bytes`, but never the newest."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[str, tuple[Value, int]] = OrderedDict()

    def get(self, key: str) -> Value | None:
        """Return the key's value, or None if it was never stored or has been forgotten."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: str, value: Value, size: int) -> None:
        """Store a value that takes about `size` bytes."""
        if key in self._entries:
            self._bytes -= self._entries.pop(key)[1]
        self._entries[key] = (value, size + _ENTRY_BYTES)
        self._bytes += size + _ENTRY_BYTES
        while self._bytes > self._max_bytes and len(self._entries) > 1:
            _, (_, freed) = self._entries.popitem(last=False)
            self._bytes -= freed
