"""A key that a vendor echoes reaches neither the client nor the log, wherever it stands and however it is spelled."""

import json
from urllib.parse import quote

import pytest

from tests.support.harness import HELLO, events, text_of
from tests.support.vendor import DONE, chunk, finish, frame, hang, hang_up, head, stream, text, whole

KEY = "sk-Hidden1/Hidden2+Hidden3=="
SPELLINGS = {
    "plain": KEY,
    "php": KEY.replace("/", "\\/"),
    "gson": KEY.replace("=", "\\u003d"),
    "url": quote(KEY, safe="").replace("%2F", "%2f"),
}


@pytest.fixture
def proxy(start):
    return start("{retries: 0}", first=f"keys: ['{KEY}']")


def ask(proxy, streamed):
    body = {"model": "chat", "messages": HELLO, "stream": streamed}
    response = proxy.request("POST", "/v1/chat/completions", body)
    seen = response.read().decode()
    assert "Hidden" not in seen + repr(response.headers.items()) + repr(proxy.record())
    return seen


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("status", [200, 400])
def test_an_error_may_quote_it_escaped(proxy, vendor, spelling, status):
    key = SPELLINGS[spelling]
    error = {"message": f'upstream said {{"key":"{key}"}}', "param": key, "type": "invalid_request_error"}
    vendor.plays(whole({"error": error}, status))
    assert "upstream said" in ask(proxy, streamed=True)


def test_any_secret_of_the_config_is_kept_out_of_an_errors_param(start, vendor):
    proxy = start(first="keys: [Hidden-short]")
    vendor.plays(whole({"error": {"message": "no", "param": "Hidden-short", "type": "invalid_request_error"}}))
    assert json.loads(ask(proxy, streamed=False))["error"]["param"] == "[redacted]"


def test_an_error_may_break_off_in_the_middle_of_it(proxy, vendor):
    vendor.plays([head(401, "text/plain"), chunk(f"no such key: {KEY[:-4]}".encode()), hang_up])
    assert "no such key" in ask(proxy, streamed=True)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_document_may_hold_it(proxy, vendor, spelling):
    vendor.plays(whole(b'{"choices":[],"debug":"Bearer %b"}' % SPELLINGS[spelling].encode()))
    assert json.loads(ask(proxy, streamed=False)) == {"choices": [], "debug": "Bearer [redacted]"}


@pytest.mark.parametrize("field", ["debug", "request_id"])
def test_every_frame_may_hold_it(proxy, vendor, field):
    vendor.plays(stream(*[frame({"content": "a."}, **{field: KEY})] * 20, finish(), DONE))
    assert ask(proxy, streamed=True).count("a.") == 20


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("place", ["content", "id"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/stream"])
def test_a_stream_that_the_pump_carries_may_hold_it(start, vendor, path, place, spelling):
    proxy = start("{flush: {tick: always, max_wait: 2ms}}", first=f"keys: ['{KEY}']")
    vendor.plays([head(), chunk(frame({"content": "a."}, id="b")), hang])
    response = proxy.request("POST", path, {"model": "chat", "messages": HELLO, "stream": True})

    def relayed(content, id):
        data = frame({"content": content}, id=id).replace(b"KEY", SPELLINGS[spelling].encode())
        vendor.requests[-1].peer.send(chunk(data))
        return next(line for line in response if content[:2].encode() in line)

    for _ in range(6):
        relayed("c.", "b")
    line = relayed("d. KEY", "b") if place == "content" else relayed("d.", "KEY")
    assert b"Hidden" not in line


def test_a_placeholder_key_is_left_in_an_answer(start, vendor):
    vendor.plays(stream(text("Run ollama."), finish(), DONE))
    assert text_of(events(start(first="keys: [ollama]").stream())) == "Run ollama."
