"""The recipe's page in real Chromium, on another origin, and with a link to the gateway that the test can break."""

import contextlib
import random

import pytest

from tests.gateway.state.parts import config, ticket, transcript
from tests.support import manual
from tests.support.browser import browser, page  # noqa: F401
from tests.support.link import Link
from tests.support.vendor import error, hang, stream, text, wait_until, whole

WORDS = ["你好，", "<b>world</b> ", "🌍", '"quoted"\n', "👩‍👩‍👧", "再见。"]
NEVER_CLOSES = """url => {
    window.seen = [];
    window.source = new EventSource(url);
    source.onmessage = ({data}) => seen.push(JSON.parse(data).content || JSON.parse(data).type);
}"""


class Tab:
    """The recipe's page, and the gateways behind its link."""

    def __init__(self, page, site, link, proxies):  # noqa: F811
        self.page, self.link, self.proxies = page, link, proxies
        self.proxy = proxies[0]
        script = manual.recipe("A browser app", "js")
        html = manual.recipe("A browser app", "html").replace(manual.URL, link.url)

        def serve(peer):
            is_script = site.requests[-1].target.endswith(".js")
            body, kind = (script, "text/javascript") if is_script else (html, "text/html")
            peer.send(whole(body.encode(), content_type=kind)[0])

        site.plays([serve])
        page.goto(site.url)

    def ask(self):
        self.url = ticket(self.proxy)
        self.page.evaluate("url => show(url)", self.url)

    def shows(self, text):
        self.page.wait_for_function("text => document.querySelector('output').textContent === text", arg=text)

    def matches(self, pattern):
        self.page.wait_for_function("it => RegExp(it).test(document.querySelector('output').textContent)", arg=pattern)


@pytest.fixture
def open_tab(page, new_vendor, vendor, start_proxy, cleanup):  # noqa: F811
    def open_tab(route="reconnect: 30s", store="off", instances=1):
        site = new_vendor()
        settings = config(vendor, route, f'cors: [{site.url}]\n        store: "{store}"')
        proxies = [start_proxy(settings) for _ in range(instances)]
        return Tab(page, site, cleanup.enter_context(contextlib.closing(Link(proxies[0].port))), proxies)

    return open_tab


def test_a_link_that_is_cut_at_any_byte_loses_and_repeats_nothing(open_tab, vendor, writer):
    tab = open_tab()
    rng = random.Random(24)
    # The first stream is cut in its second event, and each later one somewhere in what it has missed or just after.
    tab.link.cut_after = [120, *(rng.randrange(20, 140) for _ in range(3))]
    tab.ask()
    for count, word in enumerate(WORDS, 1):
        writer.says(word)
        tab.shows("".join(WORDS[:count]))
    writer.ends()
    assert transcript(tab.proxy, tab.url)["content"] == "".join(WORDS)
    tab.shows("".join(WORDS))
    assert (tab.link.cut_after, len(vendor.requests), tab.proxy.spending("web")["tokens_today"]) == ([], 1, 30)


def test_an_event_source_reconnects_by_itself(open_tab, vendor, writer):
    tab = open_tab()
    tab.page.evaluate(NEVER_CLOSES, tab.link.url + ticket(tab.proxy))
    writer.says("Half")
    tab.page.wait_for_function("seen.length")
    tab.link.cut()
    writer.says(" more")
    writer.ends()
    tab.page.wait_for_function("source.readyState === EventSource.CLOSED")
    assert tab.page.evaluate("seen") == ["Half", " more", "done"]
    wait_until(lambda: tab.proxy.records[-1].status == 204)
    assert len(vendor.requests) == 1


def test_a_silent_link_a_reload_and_another_instance(open_tab, vendor, writer, redis_server):
    tab = open_tab(store=redis_server.url, instances=2)
    tab.page.clock.install()
    tab.ask()
    writer.says(*WORDS[:2])
    tab.shows("".join(WORDS[:2]))

    tab.link.silence()
    tab.link.to_port = tab.proxies[1].port
    writer.says(WORDS[2])
    tab.page.clock.fast_forward(5000)
    tab.shows("".join(WORDS[:3]))

    tab.link.cut()
    tab.page.reload()
    writer.says(*WORDS[3:])
    writer.ends()
    tab.shows("".join(WORDS))
    assert (transcript(tab.proxies[1], tab.url)["type"], len(vendor.requests)) == ("done", 1)


def test_the_stop_button_closes_the_vendors_call(open_tab, vendor, writer):
    tab = open_tab()
    tab.ask()
    writer.says("Half")
    tab.shows("Half")
    tab.page.click("button")
    tab.matches(r"^Half \[CANCELLED: The answer was stopped\. Request id: \w+\]$")
    assert vendor.requests[0].peer.closed.wait(10)


@pytest.mark.parametrize(
    ("script", "shown"),
    [(error(429, "slow down"), r"^ \[RATE_LIMIT: The service is busy"), (stream(text("Half")), r"^Half \[TRUNCATED: ")],
    ids=["refused", "cut"],
)
def test_a_failure_is_shown(open_tab, vendor, script, shown):
    vendor.plays(script)
    tab = open_tab()
    tab.ask()
    tab.matches(shown)
    assert len(vendor.requests) == 1


def test_without_reconnect_a_cut_ends_the_answer(open_tab, vendor):
    vendor.plays(stream(text("Half"), hang))
    tab = open_tab(route="")
    tab.page.clock.install()
    tab.ask()
    tab.shows("Half")
    tab.link.cut()
    assert vendor.requests[0].peer.closed.wait(10)

    def has_given_up():
        tab.page.clock.fast_forward(300)
        return tab.page.text_content("output") == "Half [connection lost]"

    wait_until(has_given_up)
    wait_until(lambda: tab.proxy.records[-1].status == 204)
    assert len(vendor.requests) == 1
