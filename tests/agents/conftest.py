import json
import subprocess

import pytest
import yaml

from tests.agents.job import Job
from tests.agents.programs import AGENTS, TOKEN
from tests.agents.targets import TARGETS
from tests.support import needs
from tests.support.manual import recipe
from tests.support.process import serve
from tests.support.storing_vendor import StoringVendor
from tests.support.strict import StrictVendor

KEY = "the-vendors-own-key"


@pytest.fixture(autouse=True)
def only_loopback():
    routes = subprocess.check_output([needs.program("ip"), "-json", "route", "show", "table", "all"])
    if any(route.get("dev") != "lo" for route in json.loads(routes)):
        pytest.fail("agents call home, so they run only in a network namespace of their own: use `make agents`")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def job(agent, home):
    return Job(AGENTS[agent], home)


@pytest.fixture
def strict(cleanup):
    """Starts a vendor. The test fails if it finds a request wrong, other than for what `repaired` names."""
    vendors = []

    def start(dialect, model, repaired=()):
        vendor = StoringVendor(KEY) if dialect == "responses" else StrictVendor(dialect, TARGETS[dialect][0], KEY)
        cleanup.enter_context(vendor)
        vendors.append((vendor, repaired))
        return vendor.answers(model)

    yield start
    for vendor, repaired in vendors:
        assert [body for _, body in vendor.refused if not any(words in str(body) for words in repaired)] == []


@pytest.fixture
def gateway(cleanup, tmp_path):
    """Starts rawproxy with the manual's config, and these vendors in place of its own."""

    def start(*vendors, preset=True, workers=1, **route):
        config = yaml.safe_load(recipe("A coding agent on another model"))
        config["workers"] = workers
        config["providers"] = {
            vendor.vendor: {"base_url": vendor.url, "keys": [KEY]}
            | ({"vendor": vendor.vendor} if preset else {"dialect": vendor.dialect})
            for vendor in vendors
        }
        config["routes"][0] |= {"to": ["/".join(TARGETS[vendor.dialect]) for vendor in vendors], **route}
        return cleanup.enter_context(serve(tmp_path, yaml.safe_dump(config), {"RAWPROXY_TOKEN": TOKEN}))

    return start
