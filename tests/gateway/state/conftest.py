import contextlib

import pytest

from tests.gateway.state.parts import Writer
from tests.support.redis_server import RedisServer


@pytest.fixture
def writer(vendor):
    writer = Writer()
    vendor.plays(writer.script)
    return writer


@pytest.fixture
def redis_server(cleanup, tmp_path):
    return cleanup.enter_context(contextlib.closing(RedisServer(tmp_path)))
