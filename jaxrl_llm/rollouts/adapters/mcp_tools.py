"""This module offers the policy the tools of a Model Context Protocol (MCP) server, over stdio."""

import asyncio
import base64
import contextlib
import functools
import json
import os
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any

from jaxrl_llm.errors import ConfigError, suggest, summary
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.rewards.calling import event_loop
from jaxrl_llm.rollouts.adapters.extras import import_extra
from jaxrl_llm.rollouts.adapters.services import Service
from jaxrl_llm.rollouts.observations import ContentPart, ResultWithImages
from jaxrl_llm.rollouts.tool_calls import DescribedTool

type Json = dict[str, Any]


def mcp_server(
    *,
    command: tuple[str, ...],
    only: tuple[str, ...] = (),
    pass_env: tuple[str, ...] = (),
    start_timeout: float = 60.0,
) -> list[DescribedTool]:
    """Start an MCP server, and return its tools. All the episodes of a host share the one server.

    Args:
        command: The program and its arguments, as a list. No shell reads it.
        only: The names of the tools to offer. The default is all of them.
        pass_env: The environment variables that the server gets, beyond a few such as `PATH` and `HOME`.
        start_timeout: The seconds that the server may take to start.
    """
    mcp = import_extra("mcp", "mcp")
    if not command:
        raise ConfigError("tools.command is empty. Give the server's program and arguments, as in [python, server.py].")
    if unset := [name for name in pass_env if name not in os.environ]:
        raise ConfigError(f"tools.pass_env names {unset[0]}, which is not set. Set that variable, or leave it out.")
    variables = {name: os.environ[name] for name in pass_env}
    parameters = mcp.StdioServerParameters(command=command[0], args=list(command[1:]), env=variables, cwd=os.getcwd())
    server = Service(functools.partial(_session, parameters, start_timeout))
    try:
        listed = asyncio.run_coroutine_threadsafe(_list_tools(server), event_loop()).result()
    except Exception as error:  # The server's own output, which is above this error, has the cause.
        raise ConfigError(
            f"The MCP server {command[0]!r} did not start ({summary(error)}). tools.command must be a list of a "
            "program and its arguments, and the program must speak MCP on stdio within tools.start_timeout."
        ) from None
    by_name = {tool["name"]: tool for tool in listed}
    if not by_name:
        raise ConfigError(f"The MCP server {command[0]!r} has no tools. Name a server that has.")
    for name in only:
        if name not in by_name:
            raise ConfigError(f"tools.only names {name!r}, which the MCP server lacks. {suggest(name, by_name)}")
    return [
        DescribedTool(name, tool.get("description") or "", tool["inputSchema"], functools.partial(_call, server, name))
        for name, tool in by_name.items()
        if name in only or not only
    ]


def result_text(result: Mapping[str, Any]) -> str:
    r"""Return the text of an MCP tool's result. A block that has no text, such as an image, is only named.

    >>> result_text({"content": [{"type": "text", "text": "A cat:"}, {"type": "image", "data": "AA=="}]})
    'A cat:\n[image]'
    """
    texts = [_block_text(block) for block in result["content"]]
    if not texts and result.get("structuredContent") is not None:
        return json.dumps(result["structuredContent"], ensure_ascii=False)
    return "\n".join(texts)


def result_with_images(result: Mapping[str, Any]) -> str:
    """Return the text of an MCP tool's result, which also keeps each image that can be read."""
    parts: list[ContentPart] = []
    for block in result["content"]:
        if parts:
            parts.append({"type": "text", "text": "\n"})
        parts.append(_image_part(block) or {"type": "text", "text": _block_text(block)})
    return ResultWithImages.of(parts) if any(part["type"] == "image" for part in parts) else result_text(result)


def _block_text(block: Json) -> str:
    return block.get("resource", block).get("text", f"[{block['type']}]")


def _image_part(block: Json) -> ContentPart | None:
    """Return an image block as a content part. Return None for any other block, and for a format such as SVG."""
    if block["type"] != "image":
        return None
    try:
        return {"type": "image", "image": read_image(base64.b64decode(block.get("data", "")))}
    except (ConfigError, ValueError):
        return None


@contextlib.asynccontextmanager
async def _session(parameters: Any, start_timeout: float) -> AsyncIterator[Any]:
    import mcp

    # A notebook's `sys.stderr` has no file descriptor for the server to inherit.
    async with mcp.stdio_client(parameters, errlog=sys.__stderr__) as streams, mcp.ClientSession(*streams) as session:
        async with asyncio.timeout(start_timeout):
            await session.initialize()
        yield session


async def _list_tools(server: Service[Any]) -> list[Json]:
    from mcp.types import PaginatedRequestParams

    session = await server.get()
    page = as_json(await session.list_tools())
    tools = page["tools"]
    while cursor := page.get("nextCursor"):
        page = as_json(await session.list_tools(params=PaginatedRequestParams(cursor=cursor)))
        tools += page["tools"]
    return tools


async def _call(server: Service[Any], name: str, /, **arguments: object) -> str:
    """Call a tool. If the server has died, the call fails, and the next call starts the server again."""
    session = await server.get()
    try:
        result = as_json(await session.call_tool(name, arguments))
    except Exception:
        try:
            await session.send_ping()
        except Exception:
            await server.discard(session)
        raise
    return f"Error: {result_text(result)}" if result.get("isError") else result_with_images(result)


def as_json(message: Any) -> Json:
    """Return an MCP message with the protocol's field names, since the attributes' names differ between versions."""
    return message.model_dump(mode="json", by_alias=True, exclude_none=True)
