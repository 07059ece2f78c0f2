"""Two promises: a program written against a release keeps working, and what a release stored opens whole.

The release itself says what is right. Both versions run as processes, so nothing here depends on the code's layout.
"""

import pytest

from tests.support.release import COMMITS, extract


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Every release, by its version number."""
    return {name: extract(name, tmp_path_factory.mktemp("release")) for name in COMMITS}


@pytest.fixture(scope="session", params=COMMITS)
def release(request, releases):
    return releases[request.param]
