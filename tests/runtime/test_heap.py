"""On a CPU, the heap keeps freed memory until a large program needs it."""

import platform
import subprocess
import sys

import pytest

from jaxrl_llm.runtime import process_settings

HOLE = """
import mmap, pathlib, numpy
from jaxrl_llm.runtime import process_settings

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

with process_settings.reused_heap():
    before = resident()
    numpy.ones(2**27, "uint8")
    for size in (0, 2**27 - 1, 2**27):
        process_settings.make_room(size)
        print(round((resident() - before) / 2**27))
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not process_settings._has_huge_pages(), reason="it would do nothing here"
)
def test_a_freed_block_is_kept_until_a_large_program_needs_its_room():
    assert subprocess.check_output([sys.executable, "-c", HOLE], text=True).split() == ["1", "1", "0"]
