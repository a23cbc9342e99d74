"""Tools from a real MCP server. `make test-environments` runs this with both major versions of mcp."""

import sys

import pytest
from adapting import asking, has_ended, opened, results, started
from pictures import picture
from psutil import pid_exists

import jaxrl_llm as jr
from jaxrl_llm.models.vision.images import read_image
from jaxrl_llm.rollouts.adapters.services import closing_services
from jaxrl_llm.rollouts.environment_pool import step_environment

pytest.importorskip("mcp")
pytestmark = pytest.mark.environments

SERVER = '''
import os, sys
from pathlib import Path
try:
    from mcp.server.mcpserver import Image, MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer, Image

server = MCPServer("test", log_level="CRITICAL")
Path(sys.argv[1], f"{os.getpid()}.pid").touch()

@server.tool()
def divide(a: int, b: int = 1) -> float:
    """Divide two numbers."""
    return a / b

@server.tool(name="read-variable")
def variable(name: str) -> str:
    """Read an environment variable."""
    return os.getenv(name, "unset")

@server.tool()
def die() -> str:
    """End the server."""
    os._exit(1)

server.run()
'''


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    command = [sys.executable, str(tmp_path / "server.py"), str(tmp_path)]
    return {"name": "mcp_server", "command": command, "pass_env": ["PYTHONPATH"]}


def pids(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def test_results_and_errors_reach_the_model_and_a_dead_server_is_restarted(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED", "yes")
    monkeypatch.setenv("PRIVATE", "no")
    with closing_services():
        episodes = opened(tools=["calculator", server | {"pass_env": ["PYTHONPATH", "SHARED"]}])
        shown = {tool["function"]["name"]: tool["function"] for tool in episodes.tools}
        assert list(shown) == ["calculator", "divide", "read-variable", "die"]
        assert (shown["divide"]["description"], shown["divide"]["parameters"]["required"]) == (
            "Divide two numbers.",
            ["a"],
        )

        environment, _ = started(episodes)
        turn = asking("divide", a=3, b=2) + asking("divide", a=1, b=0) + asking("divide", a="x")
        good, raised, mistyped = environment.step(turn).calls
        assert (good.result, good.failed, raised.failed) == ("1.5", False, True)
        assert raised.result.startswith("Error: Error executing tool divide")
        assert mistyped.result == "Error: divide needs a to be of type integer"
        variables = [asking("read-variable", name=name) for name in ("SHARED", "PRIVATE")]
        assert results(environment, *variables) == ["yes", "unset"]
        assert len(pids(tmp_path)) == 1

        died, after = results(environment, asking("die"), asking("divide", a=4))
        assert (died[:6], after) == ("Error:", "4.0")
    assert [has_ended(pid) for pid in pids(tmp_path)] == [True, True]


def test_one_tool_can_serve_tagged(server):
    with closing_services():
        environment, _ = started(opened("Tagged", [server | {"only": "read-variable"}]))
        assert environment.step("<search>NO_SUCH</search>").observation == "\n<information>unset</information>\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": ["no-such-program-here"]}, "did not start.*FileNotFoundError"),
        ({"command": ["true"]}, "did not start"),
        ({"command": ["sleep", "600"], "start_timeout": 0.2}, "did not start.*TimeoutError"),
        ({"command": []}, "command is empty"),
        ({"pass_env": "NO_SUCH_VARIABLE"}, "NO_SUCH_VARIABLE, which is not set"),
        ({"only": "divde"}, "Did you mean 'divide'"),
    ],
)
def test_a_fault_is_reported_and_leaves_no_server(job, server, tmp_path, no_weights, settings, message):
    with pytest.raises(jr.ConfigError, match=message):
        jr.train(**job, tools=server | settings)
    assert all(map(has_ended, pids(tmp_path)))


def test_the_server_lasts_as_long_as_the_run(job, server, tmp_path, monkeypatch):
    def run_job(*_):  # The loop is left out, since it has no part in starting or ending the server.
        return [pid_exists(pid) for pid in pids(tmp_path)]

    monkeypatch.setattr("jaxrl_llm.training.loop.run_job", run_job)
    assert jr.train(**job, tools=server) == [True]
    assert not pid_exists(*pids(tmp_path))


def test_an_image_of_a_result_reaches_the_observation(server, tmp_path):
    picture(0).save(tmp_path / "a.png")
    tool = f'''
@server.tool()
def photo():
    """Take a photo."""
    return ["Here:", Image({str(tmp_path / "a.png")!r})]

server.run()
'''
    (tmp_path / "server.py").write_text(SERVER.replace("server.run()", tool))
    with closing_services():
        environment, _ = started(opened(tools=[server]))
        (message,) = step_environment(environment, asking("photo")).observation
    assert (message["content"], message["image_parts"]) == ("Here:\n<image>", [read_image(picture(0))])
