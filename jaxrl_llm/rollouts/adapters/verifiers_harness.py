"""This module is a verifiers harness: a chat loop in this process, whose only tools are the task's own.

It needs verifiers 0.4, and is imported only when a taskset is used.
"""

import contextlib
import json
from typing import Any

import aiohttp
import mcp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

from jaxrl_llm.rollouts.adapters.mcp_tools import as_json, result_text

__all__ = ["ChatHarness"]

type Json = dict[str, Any]


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """A harness that asks the model and runs its tool calls, until a reply has no call."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_MCP = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        """Play the conversation. verifiers records it, since each request goes through its server at `endpoint`."""
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())

        async with contextlib.AsyncExitStack() as stack:
            schemas = []
            servers = {}  # This maps the name that the model sees to a server's client and the server's own name.
            for prefix, url in mcp_urls.items():
                server = await stack.enter_async_context(mcp.Client(url))
                for tool in as_json(await server.list_tools())["tools"]:
                    name = f"{prefix}_{tool['name']}" if prefix else tool["name"]
                    servers[name] = (server, tool["name"])
                    described = {"description": tool.get("description", ""), "parameters": tool["inputSchema"]}
                    schemas.append({"type": "function", "function": {"name": name} | described})

            headers = {"Authorization": f"Bearer {secret}"}
            session = aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout())
            await stack.enter_async_context(session)
            request = {"model": ctx.model, "messages": messages} | ({"tools": schemas} if schemas else {})
            while True:
                async with session.post(f"{endpoint}/chat/completions", json=request) as response:
                    text = await response.text()
                if not response.ok:
                    # An episode that has used up its tokens or turns is over, and is scored as it stands.
                    is_over = "context_length_exceeded" in text
                    return vf.ProgramResult(exit_code=0 if is_over else 1, stdout="", stderr=text)
                reply = json.loads(text)["choices"][0]["message"]
                messages.append(reply)
                if not reply.get("tool_calls"):
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                for call in reply["tool_calls"]:
                    content = await _result(servers, call["function"])
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})


async def _result(servers: dict[str, tuple[Any, str]], function: Json) -> str:
    """Return what the model reads after a call."""
    if function["name"] not in servers:
        return f"Error: there is no tool {function['name']}. The tools are: {', '.join(servers)}"
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        return "Error: write the arguments as a JSON object"
    server, name = servers[function["name"]]
    result = as_json(await server.call_tool(name, arguments))
    return f"Error: {result_text(result)}" if result.get("isError") else result_text(result)
