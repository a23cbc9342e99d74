"""Saying what became of a response, beside its score."""

from collections.abc import Iterable

Score = tuple[float | None, str]  # and its note


class Noted(list[float | None]):
    """A reward's scores, made of (score, note) pairs. A run counts each note that is not empty.

    A bare None means that the reward does not apply, and leaves the others to score the response. None with a note
    means that it should have and could not. A run then gives the response that reward's worst score, so that breaking
    the scorer never pays. If a service was at fault, use the note "failed" or "rate_limited": the response is left out.

    >>> scores = Noted([(1.0, ""), (None, "timeout")])
    >>> scores, scores.notes
    ([1.0, None], ['', 'timeout'])
    """

    def __init__(self, results: Iterable[Score] = ()) -> None:
        pairs = list(results)
        super().__init__(score for score, _ in pairs)
        self.notes = [str(note or "") for _, note in pairs]
