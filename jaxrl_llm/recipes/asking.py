"""Calling a judge from a data generation stage: to write text, and so that every host gets the same replies."""

import dataclasses
from collections.abc import Sequence

from jaxrl_llm.config.values import Setting
from jaxrl_llm.data.chat_templates import Prompt
from jaxrl_llm.judges import Judge, Reply
from jaxrl_llm.rewards.judges.judge import Conversation
from jaxrl_llm.rewards.judges.questions import Question
from jaxrl_llm.rewards.response_text import answer_part
from jaxrl_llm.runtime.hosts import divided
from jaxrl_llm.sampler.sampling import Sampling


@dataclasses.dataclass
class Writer:
    """A judge that is used to generate text, with a stage's `max_new_tokens`, `temperature` and `top_p`."""

    judge: Judge
    sampling: Sampling
    draws: int = 0  # The number of calls so far. The judge receives it as `draw`, so each call samples afresh.

    def __call__(
        self, template: str, *, until: str | None = None, **fields: Sequence[Prompt | None]
    ) -> list[str | None]:
        """Fill in the template from each position in the fields' lists, and return the replies without their thinking.

        A reply is None if it failed, is blank or hit the token limit, or if one of its fields is None. A reply is cut
        at the stop string `until`, which a base model needs because it does not stop by itself.
        """
        rows = list(zip(*fields.values(), strict=True))
        conversations = Question(template, tuple(fields)).conversations([row for row in rows if None not in row])
        replies: list[Reply] = []
        if conversations:
            replies = self.judge.write(
                conversations,
                max_new_tokens=self.sampling.max_new_tokens,
                temperature=self.sampling.temperature,
                top_p=self.sampling.top_p,
                draw=self.draws,
            )
        self.draws += 1
        remaining = iter(replies)
        return [None if None in row else _reply_text(next(remaining), until) for row in rows]


def divided_among_hosts(judge: Judge) -> Judge:
    """Return a judge whose replies are the same on every host. A model on the mesh already is such a judge."""
    return judge if judge.on_mesh else _DividedJudge(judge)


@dataclasses.dataclass(frozen=True)
class _DividedJudge(Judge):
    """A judge for which each host sends a share of the requests, and then receives all the replies."""

    judge: Judge

    def write(self, conversations: Sequence[Conversation], **sampling: Setting) -> list[Reply]:  # type: ignore[override]
        """Return the judge's text for each conversation."""
        replies = divided(lambda share: self.judge.write(share, **sampling), conversations)
        return [Reply(*fields) for fields in replies]

    def chances(self, conversations: Sequence[Conversation], labels: Sequence[str]) -> list[Reply]:
        """Return the probabilities of the labels for each conversation."""
        replies = divided(lambda share: self.judge.chances(share, labels), conversations)
        return [Reply(*fields) for fields in replies]


def _reply_text(reply: Reply, until: str | None) -> str | None:
    """Return the answer in a reply, or None. A reply with a note, such as "cut", counts only if it reached `until`."""
    text = reply.value or ""
    if until and until in text:
        text = text.partition(until)[0]
    elif reply.note:
        return None
    return answer_part(text) or None
