"""One gateway and one vendor for each module, since loading a config costs more than most of these tests."""

import contextlib

import pytest

from rawproxy.llm.formats.registry import DIALECTS
from tests.support.harness import Proxy
from tests.support.vendor import Vendor

PRESETS = ("deepseek", "groq", "openrouter")


def config(url):
    """A route named after each dialect and preset, which keeps the client's model name after a colon."""
    entries = {name: f"dialect: {name}" for name in DIALECTS} | {
        name: f"vendor: {name}, dialect: openai" for name in PRESETS
    }
    entries["custom"] += ", stream: {text: text, done: {event: done}}"
    lines = ["providers:", *[f'  {name}: {{{entry}, base_url: "{url}"}}' for name, entry in entries.items()], "routes:"]
    for name in entries:
        lines += [
            f"  - {{model: {name}, to: {name}}}",
            f"  - {{model: smooth-{name}, to: {name}, flush: {{mode: smooth, max_lag: 100ms}}}}",
            f"  - {{model: agent-{name}, to: {name}, drop: [web_search], heartbeat: 5s}}",
        ]
    lines += [
        "  - {model: claude-sonnet-4-5, to: anthropic}",
        "  - {model: responses-or-chat, to: [responses/one, openai/two]}",
        "defaults: {retries: 0, timeouts: {first_byte: 10m, idle: 10m}}",
    ]
    return "\n".join(lines)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with (
        contextlib.closing(Vendor()) as vendor,
        contextlib.closing(Proxy(tmp_path_factory.mktemp("dialects"), config(vendor.url))) as proxy,
    ):
        yield vendor, proxy


@pytest.fixture
def vendor(rig):
    rig[0].requests.clear()
    return rig[0]


@pytest.fixture
def proxy(rig):
    rig[1].skip(3600)  # past any cooldown that an earlier test's failure earned
    return rig[1]
