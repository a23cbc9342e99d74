"""Asking a judge outside the loop: for text, and with every host getting the same replies."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrl_llm.judges import Judge, Reply
from jaxrl_llm.rewards.judges.judge import Conversation
from jaxrl_llm.rewards.judges.questions import Question
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.runtime.hosts import divided
from jaxrl_llm.sampler.sampling import Sampling


def shared_out(judge: Judge) -> Judge:
    return judge if judge.on_mesh else _SharedOut(judge)


@dataclasses.dataclass(frozen=True)
class _SharedOut(Judge):
    judge: Judge

    def write(self, conversations: Sequence[Conversation], **sampling: Any) -> list[Reply]:  # type: ignore[override]
        return [Reply(*each) for each in divided(lambda own: self.judge.write(own, **sampling), conversations)]

    def chances(self, conversations: Sequence[Conversation], labels: Sequence[str]) -> list[Reply]:
        return [Reply(*each) for each in divided(lambda own: self.judge.chances(own, labels), conversations)]


@dataclasses.dataclass
class Writer:
    """A judge that writes text, with a stage's `max_new_tokens`, `temperature` and `top_p`."""

    judge: Judge
    sampling: Sampling
    draws: int = 0

    def __call__(self, template: str, *, until: str | None = None, **fields: Sequence[Any]) -> list[str | None]:
        """Fill in the template from each place in the fields' lists, and return the replies without their thinking.

        A reply is None if it failed, is blank or hit the limit, or if one of its fields is None. It ends at `until`,
        which a base model needs.
        """
        rows, sampling = list(zip(*fields.values(), strict=True)), self.sampling
        asked = Question(template, tuple(fields)).conversations([row for row in rows if None not in row])
        settings: dict[str, Any] = {key: getattr(sampling, key) for key in ("max_new_tokens", "temperature", "top_p")}
        replies = iter(self.judge.write(asked, **settings, draw=self.draws) if asked else ())
        self.draws += 1

        def text(reply: Reply) -> str | None:
            said, ended, _ = (reply.value or "").partition(until) if until else (reply.value or "", "", "")
            return None if reply.note and not ended else answer_part(said) or None

        return [None if None in row else text(next(replies)) for row in rows]
