"""The columns of other trainers' files, under the names that we read. A row keeps its own columns too."""

from collections.abc import Mapping
from typing import Any

from jaxrl_llm.data.cells import is_blank, parsed
from jaxrl_llm.data.conversations import as_content
from jaxrl_llm.data.files import Row

_PROMPT_COLUMNS = {"prompt", "instruction", "input", "messages", "conversations", "conversation", "text"}


def with_usual_columns(row: Row) -> Row:
    """Return the row with any of our columns that it has in OpenAI's, ms-swift's or LLaMA-Factory's spelling."""
    row = row | _openai(row)
    row = row | _swift(row)
    if "kto_tag" in row and "label" not in row:  # LLaMA-Factory
        row["label"] = row["kto_tag"]
    return row


def _openai(row: Row) -> Row:
    """Return the columns of a preference file, and the tools of a file from before they were called so."""
    found: Row = {}
    if row.get("functions") and "messages" in row and not row.get("tools"):
        found["tools"] = row["functions"]
    request = row.get("input")
    if isinstance(request, Mapping) and "messages" in request and "preferred_output" in row:
        found |= {"prompt": request["messages"], "tools": request.get("tools")}
        found |= {"chosen": row["preferred_output"], "rejected": row.get("non_preferred_output")}
    return found


def _swift(row: Row) -> Row:
    """Return the columns of its query and response, its exchanges, its plain text and its pairs."""
    found: Row = {}
    if "query" in row and "response" in row and not row.keys() & _PROMPT_COLUMNS:
        found["instruction"] = row["query"]
    exchanges = row.get("conversation")
    if _is_list_with(exchanges, "human") and "messages" not in row:
        found["messages"] = [
            {"role": role, "content": exchange[key]}
            for exchange in exchanges  # type: ignore[union-attr]
            for key, role in (("human", "user"), ("assistant", "assistant"))
            if key in exchange
        ]
    messages = row.get("messages")
    if isinstance(messages, list) and len(messages) == 1 and _is_list_with(messages, "role", "assistant"):
        return {"text": messages[0].get("content"), "messages": None}
    if row.get("chosen") is None and not all(is_blank(row.get(f"rejected_{n}")) for n in ("response", "messages")):
        found |= _swift_pair(row | found)
    return found


def _swift_pair(row: Row) -> Row:
    """Return `chosen` and `rejected`, where the row's own response is the chosen one."""
    if is_blank(row.get("messages")):
        return {"chosen": row.get("response"), "rejected": row.get("rejected_response")}
    if not is_blank(row.get("rejected_messages")):
        return {"chosen": row["messages"], "rejected": row["rejected_messages"]}
    messages = parsed(row["messages"])
    if not _is_list_with(messages, "role"):
        return {}
    asked = max((turn for turn, message in enumerate(messages) if message["role"] == "user"), default=0) + 1
    rejected = as_content(row["rejected_response"], "rejected_response")
    turns = [{"role": "assistant", "content": rejected}] if isinstance(rejected, str) else rejected
    return {"chosen": messages, "rejected": [*messages[:asked], *turns]}


def _is_list_with(value: Any, key: str, wanted: str | None = None) -> bool:
    """Return whether it is a list of mappings that all have `key`, with the `wanted` value if one is given."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, Mapping) and key in item and wanted in (None, item[key]) for item in value)
