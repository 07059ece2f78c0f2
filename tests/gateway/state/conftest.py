import contextlib

import pytest

from rawproxy.gateway.state import shared
from tests.gateway.state.parts import Writer
from tests.support.redis_server import RedisServer


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """A gateway that closes waits by the real clock for a store that a test has stopped."""
    monkeypatch.setattr(shared, "CLOSING_S", 0.2)


@pytest.fixture
def writer(vendor):
    writer = Writer()
    vendor.plays(writer.script)
    return writer


@pytest.fixture
def redis_server(cleanup, tmp_path):
    return cleanup.enter_context(contextlib.closing(RedisServer(tmp_path)))
