"""The demo's page, in Chromium."""

import pytest

from rawproxy.tools.demo.answers import CHINESE, ENGLISH
from tests.support.browser import browser, page  # noqa: F401
from tests.support.process import Process, write_config
from tests.support.vendor import DONE, Gate, finish, frame, hang, stream, text

# ruff: noqa: F811

ANY_PORT = ("--listen", "127.0.0.1:0")
PANES = ("#off", "#smooth")
NOTHING_IS_CLIPPED = """[...document.querySelectorAll('.plot text, dd')].every(part => {
    const inner = part.getBoundingClientRect(), outer = part.closest('.plot, .pane').getBoundingClientRect();
    return inner.left >= outer.left && inner.right <= outer.right;
})"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Process("demo", *ANY_PORT, cwd=tmp_path_factory.mktemp("empty"), hurried=True).ready() as process:
        yield process


@pytest.fixture
def demo_at_its_own_pace(tmp_path):
    with Process("demo", *ANY_PORT, cwd=tmp_path).ready() as process:
        yield process


@pytest.fixture
def start_demo(cleanup, tmp_path, vendor):
    """With the models `chat` and `costly`, on a scripted vendor."""

    def start(more=""):
        routes = "routes: [{model: chat, to: real/m}, {model: costly, to: real/m}]"
        write_config(tmp_path, f'providers: {{real: {{base_url: "{vendor.url}/v1"}}}}\n{routes}\n{more}')
        return cleanup.enter_context(Process("demo", cwd=tmp_path).ready())

    return start


def endings(page):
    """Each pane's text, and the label and wording of its outcome, once it has one."""
    for pane in PANES:
        page.wait_for_selector(f"{pane}[data-state]:not([data-state=running])")
    return [
        tuple(page.text_content(f"{pane} {part}") for part in (".text", ".outcome b", ".outcome span"))
        for pane in PANES
    ]


def figures(page, pane):
    found = page.locator(f"{pane} [data-figure]").all()
    return {each.get_attribute("data-figure"): int(each.text_content().rstrip("mschar")) for each in found}


def models(page):
    page.wait_for_selector("#send:enabled")
    return [option.get_attribute("value") for option in page.locator("#model optgroup option").all()]


def test_the_first_minute(page, demo_at_its_own_pace):
    demo = demo_at_its_own_pace
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(demo.url)
    assert sorted(models(page)) == ["demo-a", "demo-b", "demo-c", "demo-d"]
    page.click("#send")
    assert endings(page) == [(ENGLISH, "Done", "Answered by demo-d/demo-d")] * 2
    lumpy, smooth = (figures(page, pane) for pane in PANES)
    assert lumpy["piece"] >= 200 and smooth["events"] > 2 * lumpy["events"]
    for pane, shown in zip(PANES, (lumpy, smooth), strict=True):
        assert page.get_attribute(f"{pane} .plot .line", "d").count("V") == shown["events"]
    assert [each.post_data_json["model"] for each in requests if each.post_data] == ["demo-d@off", "demo-d@smooth"]
    assert all(request.url.startswith(f"{demo.url}/") for request in requests) and not complaints


def test_the_figures_are_what_the_page_saw(page, start_demo, vendor):
    """The page's clock is the test's, so the times are exact."""
    gates = [Gate(), Gate()]
    vendor.plays(stream(gates[0], text("One."), gates[1], text("二👍"), finish(), DONE))
    page.add_init_script("window.clock = 1000; performance.now = () => window.clock")
    page.goto(start_demo().url)
    page.select_option("#model", "chat")
    page.click("#send")
    for gate, clock, count in zip(gates, (1250, 1950), ("1", "2"), strict=True):
        page.evaluate(f"window.clock = {clock}")
        gate.set()
        for pane in PANES:
            page.wait_for_selector(f"{pane} [data-figure=events]:text-is('{count}')")
    assert [figures(page, pane) for pane in PANES] == [{"first": 250, "gap": 700, "piece": 4, "events": 2}] * 2


@pytest.mark.parametrize(
    ("fault", "label", "wording"),
    [
        ("failover", "Done", "Answered by demo-d"),
        ("limit", "RATE_LIMIT", "Rate limit"),
        ("cut", "TRUNCATED", "demo-d"),
        ("silence", "TIMEOUT", "timeouts.idle"),
    ],
)
def test_a_fault_shows_the_failover_or_the_error(page, demo, fault, label, wording):
    page.goto(demo.url)
    page.click(f"[data-fault={fault}]", click_count=3)
    lumpy, smooth = endings(page)
    assert lumpy[:2] == smooth[:2] and ENGLISH.startswith(lumpy[0]) and bool(lumpy[0]) == (fault != "limit")
    assert lumpy[1] == label and wording in lumpy[2] and page.is_visible("#story")


def test_a_dropped_connection_is_taken_up_again(page, demo_at_its_own_pace):
    reads = []
    page.on("request", lambda request: "/v1/stream/" in request.url and reads.append(request))
    page.goto(demo_at_its_own_pace.url)
    page.click("[data-fault=drop]")
    assert endings(page) == [(ENGLISH, "Done", "Answered by demo-d/demo-d")] * 2
    assert sorted(bool(request.headers.get("last-event-id")) for request in reads) == [False, False, True, True]
    assert page.is_visible("#story")


def test_chinese_on_a_narrow_dark_screen(page, demo):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    page.goto(demo.url)
    page.select_option("#model", "demo-c")
    page.click("[lang=zh]")
    assert [ending[0] for ending in endings(page)] == [CHINESE] * 2
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_a_real_model_is_asked_twice_and_its_text_stays_text(page, start_demo, vendor):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    vendor.plays(stream(frame({"reasoning_content": "Hm. "}), text(markup), finish(), DONE))
    page.goto(start_demo().url)
    page.select_option("#model", "chat")
    assert "twice" in page.text_content("#about")
    page.click("#send")
    assert endings(page) == [(f"Hm. {markup}", "Done", "Answered by real/m")] * 2
    assert page.locator(".text img, .text b").count() == 0 and len(vendor.requests) == 2


def test_stop_closes_both_streams(page, start_demo, vendor):
    vendor.plays(stream(text("So far"), hang))
    page.goto(start_demo().url)
    page.select_option("#model", "chat")
    page.click("#send")
    for pane in PANES:
        page.wait_for_selector(f"{pane} .answer")
    page.click("#stop")
    assert [ending[:2] for ending in endings(page)] == [("So far", "Stopped")] * 2
    assert all(request.peer.closed.wait(30) for request in vendor.requests)


def test_with_clients_each_token_is_offered_its_own_models(page, start_demo):
    demo = start_demo("clients: {web: {token: web-token, models: [chat]}}")
    page.goto(demo.url)
    page.wait_for_selector("#problem:has-text('needs a token')")
    assert page.is_disabled("#send")
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    page.wait_for_selector("#problem:has-text('not one of')")
    page.fill("#token", "web-token")
    page.press("#token", "Enter")
    assert models(page) == ["chat"] and page.is_disabled("[data-fault=cut]")
    page.reload()
    page.click("#send")
    assert [ending[0] for ending in endings(page)] == ["Hello"] * 2

    # This client may not use the simulated vendors, so none of them can be blamed.
    page.select_option("#model", label="Another model…")
    for name, about in ("nope", "not among the listed"), ("demo-failover", "simulated"), ("demo-a:cut", "simulated"):
        page.fill("#name", name)
        assert about in page.text_content("#about")
    page.press("#name", "Enter")
    assert [ending[1] for ending in endings(page)] == ["FORBIDDEN"] * 2
    page.wait_for_load_state("networkidle")
    assert page.is_hidden("#bytes")

    page.goto(demo.said(r"Open (\S+)")[1])
    page.wait_for_selector("[data-fault=cut]:enabled")
    assert "chat" not in models(page) and "token" not in page.evaluate("location.href")
    page.reload()
    page.click("[data-fault=limit]")
    assert [ending[1] for ending in endings(page)] == ["RATE_LIMIT"] * 2


def ask(page, url, model):
    page.goto(url)
    page.select_option("#model", model)
    page.click("#send")


def test_a_very_long_answer_is_counted_exactly_and_what_is_drawn_stays_bounded(page, start_demo, vendor):
    line = "Twenty characters.\n\n"
    vendor.plays(stream(*[text(line) * 500] * 30, finish(), DONE))
    page.set_viewport_size({"width": 360, "height": 640})
    ask(page, start_demo().url, "chat")
    for shown, label, _ in endings(page):
        assert shown.startswith(line * 10_000) and shown.endswith("The rest is measured, but not shown.")
        assert label == "Done"
    assert page.text_content("#off [data-figure=events]") == "15000"
    assert page.get_attribute("#off .plot .line", "d").count("V") <= 1200
    assert max(map(len, page.locator("#off .answer").all_text_contents())) < 7000
    assert page.evaluate(NOTHING_IS_CLIPPED)


@pytest.mark.parametrize(
    ("model", "theirs", "sentence"),
    [("demo-b", "the connection stays open", "never said [DONE]"), ("demo-c", "\\xf0", "characters in two")],
)
def test_a_vendors_own_bytes_are_shown_beside_ours(page, demo, model, theirs, sentence):
    ask(page, demo.url, model)
    page.wait_for_selector("#bytes")
    assert theirs in page.text_content("#theirs") and sentence in page.text_content("#difference")
    assert 'data: {"type":"done"' in page.text_content("#ours") and "\\x" not in page.text_content("#ours")


def test_each_way_of_ending_says_what_happened(page, start_demo, vendor):
    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    url = start_demo().url
    for steps, expected in [
        ([text("Once upon"), finish("length")], ("Once upon", "Cut short")),
        ([finish()], ("", "Empty")),
        ([frame({"reasoning_content": "Hm."}), finish()], ("Hm.", "Empty")),
        ([frame({"tool_calls": [call]}), finish("tool_calls")], ("look({})", "Tool call")),
    ]:
        vendor.plays(stream(*steps, DONE))
        ask(page, url, "chat")
        assert [ending[:2] for ending in endings(page)] == [expected] * 2
        assert page.locator("[data-state=noted]").count() == 2

    silence = Gate()
    vendor.plays(stream(text("All said."), silence, finish(), DONE))
    page.add_init_script("window.clock = 0; performance.now = () => window.clock")
    ask(page, url, "chat")
    for pane in PANES:
        page.wait_for_selector(f"{pane} .answer:text-is('All said.')")
    page.evaluate("window.clock = 8000")
    page.wait_for_selector("#off [data-figure=gap]:has-text('8000')")
    silence.set()
    late = "The stream ended 8.0 s after the last text from real/m."
    assert endings(page) == [("All said.", "Ended late", late)] * 2


@pytest.mark.parametrize(
    ("wait_ms", "rest"),
    [
        (3000, frame({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "look", "arguments": "{}"}}]})),
        (1000, b""),
    ],
    ids=["a tool call", "our wait after the finish"],
)
def test_our_own_waits_are_not_shown_as_the_vendors(page, start_demo, vendor, wait_ms, rest):
    gate = Gate()
    vendor.plays(stream(text("So."), gate, rest + finish() + DONE))
    page.add_init_script("window.clock = 0; performance.now = () => window.clock")
    ask(page, start_demo().url, "chat")
    for pane in PANES:
        page.wait_for_selector(f"{pane} .answer:text-is('So.')")
    page.evaluate(f"window.clock = {wait_ms}")
    gate.set()
    endings(page)
    assert (figures(page, "#off")["gap"], figures(page, "#off")["piece"]) == (0, 3)


def test_clients_that_are_added_later_bring_the_token_field(page, start_demo, tmp_path):
    demo = start_demo("admin: 127.0.0.1:0")
    page.goto(demo.url)
    page.select_option("#model", "chat")
    write_config(tmp_path, (tmp_path / "config.yaml").read_text() + "\nclients: {web: {token: web-token}}")
    demo.reloaded(1)
    demo.said("#token=")
    page.click("#send")
    page.fill("#token", "密码")
    page.press("#token", "Enter")
    page.wait_for_selector("#problem:has-text('only ASCII')")
    page.fill("#token", "web-token")
    page.press("#token", "Enter")
    page.select_option("#model", "chat")
    page.click("#send")
    assert [ending[0] for ending in endings(page)] == ["Hello"] * 2
    assert demo.request("GET", "/demo/transcript/demo-a").status == 401


def test_a_model_behind_a_wildcard_can_be_named(page, cleanup, tmp_path, vendor):
    routes = "[{model: 'gpt-*', to: real}, {model: 'real/*', to: real, strip_prefix: true}]"
    write_config(tmp_path, f"providers: {{real: {{base_url: '{vendor.url}'}}}}\nroutes: {routes}")
    page.goto(cleanup.enter_context(Process("demo", cwd=tmp_path).ready()).url)
    page.select_option("#model", label="Another model…")
    for name, wording in ("gpt-9", "by real/gpt-9"), ("real/m", "by real/m"), ("nope", "the model 'nope';"):
        page.fill("#name", name)
        page.press("#name", "Enter")
        assert all(wording in ending[2] for ending in endings(page))
    assert [request.json["model"] for request in vendor.requests if request.body] == ["gpt-9", "gpt-9", "m", "m"]


def test_a_double_click_is_one_run(page, start_demo, vendor):
    page.goto(start_demo().url)
    page.select_option("#model", "chat")
    page.dblclick("#send", delay=150)  # long enough for the first run to be over
    assert [ending[0] for ending in endings(page)] == ["Hello"] * 2 and len(vendor.requests) == 2


def test_on_a_phone_both_answers_come_into_view_and_an_error_has_no_inner_names(page, demo):
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(demo.url)
    page.click("[data-fault=cut]")
    assert all(wording.startswith("demo-d: ") and "@" not in wording for _, _, wording in endings(page))
    page.wait_for_function("""() => [...document.querySelectorAll('.text')]
        .map(box => box.getBoundingClientRect()).every(box => box.top >= 0 && box.bottom <= innerHeight)""")
