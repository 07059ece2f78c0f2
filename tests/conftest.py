import contextlib
import gc
import os
import sys
import time

import pytest
import trustme

from tests.support import loopback
from tests.support.vendor import Vendor

loopback.switch_off_searches()

# The tests start hundreds of processes. Many images turn Python's bytecode cache off, and each process would then spend
# most of its start on compiling rawproxy again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.fixture(scope="session", autouse=True)
def short_collections():
    """Hides the SDKs and the collected tests from the garbage collector.

    A full collection would otherwise stop every thread for long enough to upset a test that measures a rhythm.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_system_authority(tmp_path_factory):
    """Replaces the system's authorities, which every SDK client and every https provider would take 30 ms to load."""
    path = tmp_path_factory.mktemp("system") / "authorities.pem"
    trustme.CA().cert_pem.write_to_path(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(path))
        yield


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(autouse=True)
def within_one_day():
    """Waits out the last minute of a day in UTC, since a new day resets counts and moves every token's expiry."""
    if (until_midnight := -time.time() % 86400) < 60:
        time.sleep(until_midnight)


@pytest.fixture
def new_vendor(cleanup):
    return lambda **options: cleanup.enter_context(contextlib.closing(Vendor(**options)))


@pytest.fixture
def vendor(new_vendor):
    return new_vendor()


@pytest.fixture
def start_proxy(cleanup, tmp_path):
    """Starts a gateway from YAML text."""
    from tests.support.harness import Proxy

    return lambda config, environ=None: cleanup.enter_context(contextlib.closing(Proxy(tmp_path, config, environ)))
