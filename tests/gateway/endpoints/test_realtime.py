"""The Realtime API, between OpenAI's SDK and a real WebSocket server."""

import json
import threading

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.gateway.endpoints.conftest import TOKEN
from tests.gateway.endpoints.vendors import KEY
from tests.support.vendor import error, wait_until, whole


@pytest.fixture
def live():
    """A vendor that greets each session and then echoes it. `requests` has their handshakes."""

    def check(connection, request):
        server.requests.append(request)
        return None if request.headers.get("Authorization") == f"Bearer {KEY}" else connection.respond(401, "No.")

    def talk(connection):
        connection.send(json.dumps({"type": "session.created", "event_id": "e1", "session": {"type": "realtime"}}))
        for message in connection:
            connection.send(message)

    def choose(connection, offered):
        return "realtime" if "realtime" in offered else None

    with serve(talk, "127.0.0.1", 0, process_request=check, select_subprotocol=choose, max_size=None) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server


@pytest.fixture
def start(start_proxy, live, down):
    return lambda client="": start_proxy(f"""
        providers:
          live: {{vendor: openai, base_url: "http://127.0.0.1:{live.socket.getsockname()[1]}/v1", keys: {KEY}}}
          down: {{dialect: openai, base_url: "{down.url}"}}
        routes:
          - {{model: voice, to: live/gpt-realtime}}
          - {{model: backed, to: [down/other, live/gpt-realtime], retries: 0}}
          - {{model: "gpt-*", to: live}}
        clients: {{app: {{token: {TOKEN}, {client}}}}}
    """)


def session(proxy, query="model=voice", token=TOKEN):
    url = f"ws://127.0.0.1:{proxy.port}/v1/realtime?{query}"
    return connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None)


def refusal(proxy, *args, **options):
    with pytest.raises(InvalidStatus) as raised, session(proxy, *args, **options):
        pass
    return raised.value.response.status_code, json.loads(raised.value.response.body)["error"]["message"]


def test_a_session_is_relayed_with_our_key_and_holds_a_stream(start, live):
    proxy = start("quota: {streams: 1}")
    with proxy.openai(TOKEN) as client, client.realtime.connect(model="voice") as connection:
        assert connection.recv().type == "session.created"
        connection.input_audio_buffer.append(audio="QUJD" * 100_000)
        assert json.loads(connection.recv_bytes())["audio"] == "QUJD" * 100_000
        assert refusal(proxy)[0] == 429
        assert proxy.open_streams["live/gpt-realtime"] == proxy.running == 1
    record = proxy.record(2)
    assert (record.status, record.code, record.client, record.model, record.cost) == (101, "OK", "app", "voice", None)
    assert live.requests[0].path == "/v1/realtime?model=gpt-realtime"
    assert TOKEN not in str(live.requests[0].headers)
    assert proxy.open_streams["live/gpt-realtime"] == proxy.running == 0
    with session(proxy) as again:
        assert "session.created" in again.recv()


def test_azures_sdk_and_a_session_that_only_transcribes(start, live):
    proxy = start()
    options = {"azure_endpoint": proxy.url, "websocket_base_url": f"ws://127.0.0.1:{proxy.port}/openai"}
    azure = openai.AzureOpenAI(api_version="2025-04-01-preview", api_key=TOKEN, **options)
    with azure, azure.realtime.connect(model="voice") as connection:
        assert connection.recv().type == "session.created"
    with session(proxy, "intent=transcription"):
        assert live.requests[1].path == "/v1/realtime?intent=transcription"


def test_a_browser_sends_its_token_as_a_subprotocol(start, live):
    offered = ["realtime", f"openai-insecure-api-key.{TOKEN}", "openai-project.theirs"]
    with connect(f"ws://127.0.0.1:{start().port}/v1/realtime?model=voice", subprotocols=offered, proxy=None) as socket:
        assert socket.subprotocol == live.requests[0].headers["Sec-WebSocket-Protocol"] == "realtime"


@pytest.mark.parametrize("script", [error(429), whole({"no": "upgrade"})])
def test_the_handshake_fails_over(start, down, script):
    down.plays(script)
    with session(start(), "model=backed") as socket:
        assert socket.response.headers["X-Rawproxy-Target"] == "live/gpt-realtime"


@pytest.mark.parametrize("quota", ["cost_per_day", "tokens_per_day", "tokens_per_minute"])
def test_a_client_with_a_budget_is_refused(start, live, quota):
    status, message = refusal(start(f"quota: {{{quota}: 1000}}"))
    assert (status, live.requests) == (403, [])
    assert "not metered" in message


def test_other_refusals(start, live):
    proxy = start("models: [voice]")
    assert refusal(proxy, token="wrong")[0] == 401
    assert refusal(proxy, "model=gpt-realtime")[0] == 403
    assert refusal(proxy, "") == (400, "model: is required")
    assert refusal(proxy, "model=voice&call_id=rtc_1")[0] == 400
    assert proxy.request("GET", "/v1/realtime?model=voice", headers={"x-api-key": TOKEN}).status == 426
    assert live.requests == []


def test_a_shutdown_ends_a_session_and_logs_it(start):
    proxy = start()
    with session(proxy):
        proxy.shut_down()
        assert proxy.record().status == 101
        wait_until(lambda: proxy.running == 0)
