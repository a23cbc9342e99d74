"""Two processes on loopback, as the hosts of a pod."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

HOST = """
import sys
import jax
from jaxrl_llm.cli.main import main
from jaxrl_llm.doctor import runner

all_checks = runner.all_checks

def chosen(sizes):
    kernel = all_checks(sizes)["experts, few tokens"]
    return {"faulty chip": lambda found: jax.process_index() != 1, "kernel": kernel}

runner.all_checks = chosen
sys.exit(main(sys.argv[1:]))
"""


def test_a_failure_on_any_process_reaches_the_one_report_and_every_exit_status(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-c", HOST, "doctor", "--distributed", "--coordinator", f"127.0.0.1:{port}"]
    hosts = [
        subprocess.Popen(
            [*command, "--processes", "2", "--process", str(n), "--into", tmp_path / f"{n}.json"],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        )
        for n in range(2)
    ]
    try:
        assert [host.wait(120) for host in hosts] == [1, 1]
    finally:
        for host in hosts:
            host.kill()
    assert [path.name for path in tmp_path.iterdir()] == ["0.json"]
    report = json.loads((tmp_path / "0.json").read_text())
    assert report["devices"]["processes"] == 2
    assert report["checks"]["faulty chip"]["failed_processes"] == [1]
    assert report["checks"]["kernel"]["passed"]
