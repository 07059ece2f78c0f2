"""Tickets in real Chromium, from a page of another origin."""

import pytest

from tests.quota.parts import ENDLESS, ticket_url
from tests.support.browser import browser, page  # noqa: F401
from tests.support.manual import recipe
from tests.support.vendor import DONE, error, finish, stream, text, whole

DOCUMENTED = recipe("A browser app", "js")
NEVER_CLOSES = """url => {
    window.seen = [];
    window.source = new EventSource(url);
    source.onmessage = ({data}) => seen.push(JSON.parse(data).type);
}"""


@pytest.fixture
def site(new_vendor):
    html = f"<!doctype html><meta charset=utf-8><output></output><script>{DOCUMENTED}</script>"
    return new_vendor().plays(whole(html.encode(), content_type="text/html"))


@pytest.fixture
def proxy(start, site):
    return start(more=f"cors: [{site.url}]")


@pytest.fixture
def tab(page, site):  # noqa: F811
    page.goto(site.url)
    return page


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        (stream(text("你好，"), text("<b>world</b> 🌍"), finish(), DONE), "你好，<b>world</b> 🌍"),
        (error(429, "slow down"), r" \[RATE_LIMIT: .*slow down.*\]"),
        (stream(text("Half")), r"Half \[TRUNCATED: .+\]"),
    ],
    ids=["whole", "refused", "cut"],
)
def test_the_documented_lines_show_the_answer_or_the_failure(tab, proxy, vendor, script, shown):
    vendor.plays(script)
    tab.evaluate("urls => showAnswer(...urls, document.querySelector('output'))", [proxy.url, ticket_url(proxy)])
    tab.wait_for_function("shown => RegExp(shown).test(document.querySelector('output').textContent)", arg=f"^{shown}$")
    assert len(vendor.requests) == 1


@pytest.mark.parametrize("dropped", [False, True])
def test_a_reconnection_is_stopped_and_calls_no_vendor(tab, proxy, vendor, dropped):
    if dropped:
        vendor.plays(ENDLESS)
    tab.evaluate(NEVER_CLOSES, proxy.url + ticket_url(proxy))
    tab.wait_for_function("seen.length")
    if dropped:
        proxy.call(lambda: [connection.drop() for connection in proxy.connections])
    tab.wait_for_function("source.readyState === EventSource.CLOSED")
    assert tab.evaluate("seen") == (["delta"] if dropped else ["delta", "done"])
    assert (proxy.record(3).status, len(vendor.requests)) == (204, 1)
