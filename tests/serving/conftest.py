import pytest
from served import Served


@pytest.fixture(scope="module")
def served():
    running = Served()
    yield running
    running.stop()
