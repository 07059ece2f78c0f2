import contextlib

import pytest

from tests.quota.parts import ANSWER, Clock, config
from tests.support.harness import Proxy
from tests.support.redis_server import RedisServer


@pytest.fixture
def vendor(new_vendor):
    return new_vendor().plays(ANSWER)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def redis_server(cleanup, tmp_path):
    return cleanup.enter_context(contextlib.closing(RedisServer(tmp_path)))


@pytest.fixture
def store(request, tmp_path):
    """The `store` setting, for a test that is parametrized by its kind."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return {"memory": "off", "sqlite": str(tmp_path / "usage.db")}[request.param]


@pytest.fixture
def empty_store(request, store, tmp_path):
    """Makes the store lose all its data."""

    def empty():
        if store.startswith("redis"):
            request.getfixturevalue("redis_server").client().flushall()
        else:
            (tmp_path / "usage.db").unlink()

    return empty


@pytest.fixture
def start(cleanup, tmp_path, vendor, clock):
    def start(*args, **options):
        proxy = Proxy(tmp_path, config(vendor, *args, **options), wall_clock=clock)
        return cleanup.enter_context(contextlib.closing(proxy))

    return start
