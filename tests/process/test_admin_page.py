"""The admin page in a real browser."""

import json
import socket
import time

import pytest

from tests.support.browser import browser, page  # noqa: F401
from tests.support.harness import HELLO
from tests.support.process import serve, write_config
from tests.support.streams import Streams, ask
from tests.support.vendor import DONE, error, finish, hang, stream, text, usage, wait_until, whole

WEB = {"x-api-key": "token-of-web"}
LUMP = stream(text("A whole answer, which comes in a single lump.") + finish() + usage(1_000_000, 750_000) + DONE)

# The text that is too faint or too small to read, or is a figure that wraps or spills out of its cell.
FLAWS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const layer of layers) (canvas.fillStyle = layer), canvas.fillRect(0, 0, 1, 1);
    const linear = (value) => (value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim());
  const flawed = [...document.body.querySelectorAll("*")].filter(hasText).filter((node) => {
    const style = getComputedStyle(node);
    const [ink, paper] = [luminance([style.color]), luminance(behind(node))];
    const edge = node.closest("td")?.getBoundingClientRect().right;
    const broken = node.getClientRects().length > 1 || node.getBoundingClientRect().right > edge;
    const faint = Math.max(ink / paper, paper / ink) < 4.5 || parseFloat(style.fontSize) < 12;
    return faint || (node.matches("b, .figure") && broken);
  });
  const wide = document.documentElement.scrollWidth > innerWidth;
  return [...flawed.map((node) => node.textContent), ...(wide ? ["the page scrolls sideways"] : [])];
}"""


def row(page, table, name):  # noqa: F811
    return page.locator(f"#{table} tbody tr", has_text=name)


def shows(locator, *texts):
    for each in texts:
        locator.get_by_text(each).first.wait_for()


def test_it_points_at_the_vendor_that_stutters(site, page):  # noqa: F811
    site.quick.plays(stream(text("A") + finish() + DONE))
    proxy = site.serve()
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(proxy.admin_url)
    running = Streams(proxy, site.slow, 1, {"X-Request-Id": "the-long-one"})
    ask(proxy, "quick")
    while not row(page, "targets", "slow/m").get_by_text("stuttering").count():
        assert len(running.said) < 50
        time.sleep(0.7)
        running.say("a")
    shows(page.locator("#notices"), "slow/m is stuttering: running request the-long-one has paused")
    running.end()
    shows(row(page, "targets", "slow/m"), "stuttering", "longest gaps average")
    shows(row(page, "targets", "quick/m"), "steady")
    assert page.locator("#targets td.warn path.value").get_attribute("d")
    assert all(url.startswith(proxy.admin_url) for url in fetched)

    site.write(model="<b>bold</b>")
    shows(page, "quick/<b>bold</b>")
    shows(page.locator("#log"), "reloaded, config")
    write_config(site.folder, "<i>: 1")
    shows(page, "The last reload was refused")
    assert page.locator("main i").count() == 0
    page.keyboard.press("ControlOrMeta+a")
    proxy.stop()
    shows(page, "no answer", "rawproxy is stopped")


def test_it_says_why_requests_fail(tmp_path, cleanup, new_vendor, page):  # noqa: F811
    frozen = new_vendor().plays(stream(b": still here\n\n", hang))
    chinese = new_vendor().plays(error(400, "<i>参数</i>有误"))
    unheard = cleanup.enter_context(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    config = f"""
        admin: 127.0.0.1:0
        clients: {{web: {{token: token-of-web}}}}
        providers:
          frozen: {{base_url: '{frozen.url}', max_streams: 2}}
          chinese: {{base_url: '{chinese.url}'}}
        routes:
          - {{model: frozen, to: frozen/m, timeouts: {{queue: 150ms}}}}
          - {{model: chinese, to: chinese/m}}
          - {{path: /app/, to: 'http://127.0.0.1:{unheard.getsockname()[1]}'}}
    """
    proxy = cleanup.enter_context(serve(tmp_path, config))
    ask(proxy, "chinese", headers=WEB | {"X-Request-Id": "reported-by-a-user"})
    waiting = [proxy.send("POST", "/v1/stream", {"model": "frozen", "messages": HELLO}, WEB) for _ in range(2)]
    frozen.wait_for_request(2)
    assert [ask(proxy, "frozen", headers=WEB)["code"] for _ in range(2)] == ["OVERLOADED"] * 2
    for connection in waiting:
        connection.close()
    for _ in range(10):
        ask(proxy, "<i>", headers={"x-api-key": "token-of-stranger"})
    proxy.request("GET", "/app/").read()
    wait_until(lambda: proxy.metric("rawproxy_target_silent", target="frozen/m") == 1)

    page.goto(proxy.admin_url)
    shows(row(page, "targets", "frozen/m"), "silent", "2 of 2 attempts gave no output")
    shows(
        page.locator("#notices"),
        "frozen/m is silent",
        "2 of 4 requests to frozen failed with OVERLOADED",
        "10 requests failed with UNAUTHORIZED",
        "(from 127.0.0.1)",
        "1 of 1 request to /app/ failed with UPSTREAM_ERROR",
    )
    shows(page.locator("#failures"), "8 of 16")
    for width in (360, 1024):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FLAWS) == []
    page.fill("#filter", " Reported-by-a-user ")
    shows(row(page, "failures", "reported-by-a-user"), "web", "chinese/m", "BAD_REQUEST", "log_vendor_errors: true")
    assert page.locator("main tbody tr:visible").count() == 1
    page.fill("#filter", "&limit=<i>")
    shows(page.locator("#failures"), "None of the 16 failures")

    amounts = """(quotas) => quotas.map(([setting, used, limit]) =>
      quotaBar([setting, { used, limit, share: used / limit }]).querySelector(".figure").textContent)"""
    quotas = {
        ("tokens_per_day", 43_500, 150_000): "43,500 of 150,000 (29%)",
        ("tokens_per_day", 1_499_999, 1_500_000): "1,499,999 of 1,500,000 (99%)",
        ("cost_per_day", 0.014, 0.015): "$0.014 of $0.015 (93%)",
        ("cost_per_day", 9.999, 10): "$9.999 of $10.00 (99%)",
        ("cost_per_day", 0.0000421, 1.005): "$0.0000421 of $1.005 (0%)",
        ("cost_per_day", None, 5): "unknown of $5.00",
    }
    assert page.evaluate(amounts, [list(quota) for quota in quotas]) == list(quotas.values())


@pytest.fixture
def troubled(tmp_path, cleanup, new_vendor):
    """A proxy with something of everything to show. It has been restarted since its client spent money."""
    frozen, lumpy, picky, limited, dead, silent = (new_vendor() for _ in range(6))
    lumpy.plays(LUMP), picky.plays(error(400)), dead.plays(error(401)), silent.plays([hang])
    limited.plays(error(429, headers={"Retry-After": "200"}))
    config = f"""
        admin: 127.0.0.1:0
        store: usage.db
        clients:
          web: {{token: token-of-web, models: ["*", typo], quota: {{tokens_per_month: 50000000}}}}
          batch: {{token: token-of-batch, models: [lumpy], quota: {{cost_per_day: 10, cost_per_month: 300}}}}
        providers:
          frozen: {{base_url: '{frozen.url}', max_streams: 1}}
          lumpy: {{base_url: '{lumpy.url}', models: {{m: {{price: {{input: 1, output: 10}}}}}}}}
          free: {{base_url: '{lumpy.url}'}}
          picky: {{base_url: '{picky.url}'}}
          limited: {{base_url: '{limited.url}', keys: [sk-one, sk-two]}}
          dead: {{base_url: '{dead.url}', keys: [sk-three]}}
          gpus: {{base_url: ['{silent.url}/a', '{silent.url}/b'], timeouts: {{first_byte: 200ms}}}}
        routes:
          - {{model: slow, to: frozen/m}}
          - {{model: lumpy, to: lumpy/m}}
          - {{model: picky, to: picky/m}}
          - {{model: limited, to: limited/m}}
          - {{model: dead, to: dead/m}}
          - {{model: gpus, to: [gpus/m, free/m], hedge: 20ms}}
    """
    with serve(tmp_path, config) as proxy:
        ask(proxy, "lumpy", headers={"x-api-key": "token-of-batch"})
        assert proxy.stop() == 0
    proxy = cleanup.enter_context(serve(tmp_path, config))
    for model in ("picky", "limited", "dead", "gpus"):
        ask(proxy, model, headers=WEB)
    cleanup.callback(Streams(proxy, frozen, 1, WEB).end)
    cleanup.callback(proxy.send("POST", "/v1/stream", {"model": "slow", "messages": HELLO}, WEB).close)
    return proxy


def test_it_tells_the_truth_and_can_be_read(troubled, page):  # noqa: F811
    page.goto(troubled.admin_url)
    shows(row(page, "targets", "frozen/m"), "silent for")
    shows(row(page, "targets", "free/m"), "answers in one lump")
    shows(row(page, "targets", "picky/m"), "in use", "it refused 1 attempt, the last with BAD_REQUEST")
    shows(row(page, "targets", "limited/m"), "resting for", "all its keys are rate-limited")
    shows(page.locator("#notices"), "Key #1 of dead is refused", "the model typo, which has no route")
    shows(row(page, "clients", "batch"), "$8.50 of $10.00 (85%)", "$8.50 of $300.00 (2%)")
    shows(row(page, "clients", "web"), "unpriced", "1 refused", "BAD_REQUEST")
    shows(page.locator("#notices"), "frozen is at its limit, and its queue has 1 request waiting")
    assert "$0" not in page.locator("#clients").inner_text() + page.locator("#costs").inner_text()
    assert "lumpy/m" in page.locator("#costs tbody tr").first.inner_text()
    shows(row(page, "fleet", "Queue for frozen"), "1 waiting", "longest")
    shows(row(page, "fleet", "Hedges"), "1 in all")
    assert row(page, "replicas", "gpus/m").count() == 2
    assert troubled.metric("rawproxy_key_dead") == troubled.metric("rawproxy_key_dead", provider="dead") == 1
    assert troubled.metric("rawproxy_silence_seconds", target="frozen/m") >= 1

    for width, scheme in ((1024, "light"), (360, "dark"), (1280, "dark")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(FLAWS) == []

    silence, waited = row(page, "targets", "frozen/m").locator(".chip"), row(page, "fleet", "Queue for frozen")
    silence.select_text()
    selected = page.evaluate("getSelection().toString()")
    for _ in range(2):
        page.locator("#fleet").filter(has_not_text=waited.locator("td").last.inner_text()).wait_for()
    assert page.evaluate("getSelection().toString()") == selected != ""


def test_it_shows_top_users_and_their_names_stay_text(tmp_path, vendor, page):  # noqa: F811
    vendor.plays(LUMP)
    name = "<img src=x onerror=alert(1)>"
    config = f"""
        admin: 127.0.0.1:0
        clients: {{web: {{token: token-of-web, users: {{header: X-User, quota: {{tokens_per_day: 1000}}}}}}}}
        providers: {{p: {{base_url: '{vendor.url}'}}}}
        routes: [{{model: quick, to: p/m}}]
    """
    with serve(tmp_path, config) as proxy:
        for user in name, "x" * 10_000, "":
            ask(proxy, headers=WEB | {"X-User": user})
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto(proxy.admin_url)
        shows(page.locator("#users"), name, "(no user named)", "xxx…", "spent; resets")
        assert (page.locator("#users img").count(), page.evaluate(FLAWS)) == (0, [])


def test_a_thousand_clients_and_replicas_stay_usable(tmp_path, vendor, page):  # noqa: F811
    vendor.plays(LUMP)
    config = {
        "admin": "127.0.0.1:0",
        "clients": {f"c{n}": {"token": f"token-of-c{n}", "quota": {"tokens_per_day": 10**6}} for n in range(1000)},
        "providers": {"p": {"base_url": [f"{vendor.url}/r{n}" for n in range(1000)]}},
        "routes": [{"model": "quick", "to": "p/m"}],
    }
    with serve(tmp_path, "\n".join(f"{name}: {json.dumps(value)}" for name, value in config.items())) as proxy:
        ask(proxy, headers={"x-api-key": "token-of-c777"})
        page.goto(proxy.admin_url)
        shows(page.locator("#clients tbody tr").first, "c777", "spent; resets")
        shows(page, "1,000 ready")
        assert page.locator("main *").count() < 2000
        page.locator("#clients button").click()
        shows(page.locator("#clients"), "125 of 1,000")
        page.fill("#filter", "C998")
        assert page.locator("#clients tbody th div").all_inner_texts() == ["c998"]


def test_a_foreign_page_cannot_spend_a_ticket(site, new_vendor, page):  # noqa: F811
    ours, theirs = (new_vendor().plays(whole(b"<p>", content_type="text/html")) for _ in range(2))
    proxy = site.serve(f"cors: [{ours.url}]")
    url = proxy.url + json.load(proxy.request("POST", "/v1/tickets", {"model": "quick", "messages": HELLO}))["url"]
    opened = """(url) => new Promise((resolve) => {
      const source = new EventSource(url);
      source.onopen = source.onerror = ({ type }) => resolve(type);
    })"""
    page.goto(theirs.url)
    assert page.evaluate(opened, url) == "error"
    page.evaluate("(url) => fetch(url, { mode: 'no-cors' }).catch(() => {})", url)
    assert [proxy.record(number)["code"] for number in (2, 3)] == ["FORBIDDEN"] * 2
    assert not site.quick.requests
    page.goto(ours.url)
    assert page.evaluate(opened, url) == "open"
    site.quick.wait_for_request()
