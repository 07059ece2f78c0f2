"""The Realtime API, between OpenAI's SDK and a real WebSocket server."""

import contextlib
import json
import threading
from socket import SHUT_RDWR

import openai
import pytest
from websockets.exceptions import ConnectionClosed, ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from rawproxy.wire.websocket import CLOSE, TEXT, write_message
from tests.gateway.endpoints.conftest import TOKEN
from tests.gateway.endpoints.vendors import KEY
from tests.support.process import serve as serve_process
from tests.support.raw import backend, dial  # noqa: F401
from tests.support.vendor import error, wait_until, whole

MIB = 1024 * 1024
UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")


@pytest.fixture
def live():
    """A vendor that greets each session and then echoes it. It keeps their `requests` and `sessions`."""

    def check(connection, request):
        server.requests.append(request)
        return None if request.headers.get("Authorization") == f"Bearer {KEY}" else connection.respond(401, "No.")

    def talk(connection):
        connection.send(json.dumps({"type": "session.created", "event_id": "e1", "session": {"type": "realtime"}}))
        server.sessions.append(connection)
        with contextlib.suppress(ConnectionClosedError):
            for message in connection:
                connection.send(message)

    def choose(connection, offered):
        return "realtime" if "realtime" in offered else None

    with serve(talk, "127.0.0.1", 0, process_request=check, select_subprotocol=choose, max_size=None) as server:
        server.requests = []
        server.sessions = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server


@pytest.fixture
def config(live, down):
    return lambda client="", rest="": (
        f"""
        {rest}
        providers:
          live: {{vendor: openai, base_url: "http://127.0.0.1:{live.socket.getsockname()[1]}/v1", keys: {KEY}}}
          down: {{dialect: openai, base_url: "{down.url}"}}
        routes:
          - {{model: voice, to: live/gpt-realtime}}
          - {{model: ears, to: live/whisper-1}}
          - {{model: backed, to: [down/other, live/gpt-realtime], retries: 0}}
          - {{model: "gpt-*", to: live}}
        clients: {{app: {{token: {TOKEN}, {client}}}}}
    """
    )


@pytest.fixture
def start(start_proxy, config):
    return lambda *settings: start_proxy(config(*settings))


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
        wait_until(lambda: proxy.open_streams["live/gpt-realtime"] == proxy.running == 1)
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


def settings(model, transcriber):
    return {"type": "realtime", "model": model, "audio": {"input": {"transcription": {"model": transcriber}}}}


@pytest.mark.parametrize("client", ["", "models: [voice, ears]"])
def test_models_inside_a_session_get_the_vendors_names(start, client):
    with start(client).openai(TOKEN) as sdk, sdk.realtime.connect(model="voice") as connection:
        connection.recv()
        for model in "voice", "gpt-realtime":
            connection.session.update(session=settings(model, "ears"))
            assert json.loads(connection.recv_bytes())["session"] == settings("gpt-realtime", "whisper-1")


def test_a_model_that_the_client_may_not_use_ends_the_session(start):
    proxy = start("models: [voice]")
    plain = json.dumps({"type": "session.update", "session": settings("voice", "ears")})
    beta = '{"session": {"input_audio_transcription": {"\\u006dodel": "ears"}}}'
    for number, event in enumerate([plain, plain.encode(), list(plain), beta], 1):  # A list is sent as fragments.
        with session(proxy) as socket:
            socket.recv()
            socket.send(event)
            assert json.loads(socket.recv())["error"]["message"] == "this token may not use the model 'ears'"
            with pytest.raises(ConnectionClosedError, match="1008"):
                socket.recv()
        assert (proxy.record(number).status, proxy.record(number).code) == (101, "FORBIDDEN")
    assert proxy.open_streams["live/gpt-realtime"] == proxy.running == 0


def test_messages_pass_unchanged_but_for_our_key(start):
    proxy = start("", "limits: {event: 256KiB}")
    with session(proxy) as socket:
        socket.recv()
        for message in "", '{ "model" : "\\u00e9" }', b"\xff" * 126, "é" * 70_000:
            socket.send(message)
            assert socket.recv() == message
        assert socket.ping().wait(30)
        socket.send(["Bad key ", KEY[:9], KEY[9:]])
        assert socket.recv() == "Bad key [redacted]"
        socket.send("a" * 300_000)
        assert "limits.event" in json.loads(socket.recv())["error"]["message"]
    assert (proxy.record().code, proxy.memory_used) == ("BAD_REQUEST", 0)


def test_a_vendor_that_drops_the_connection_is_a_failure_that_the_client_is_told_of(start, live):
    proxy = start()
    with session(proxy) as socket:
        socket.recv()
        wait_until(lambda: live.sessions)
        live.sessions[0].socket.shutdown(SHUT_RDWR)
        assert json.loads(socket.recv())["error"]["gateway_code"] == "TRUNCATED"
        with pytest.raises(ConnectionClosedError, match="1011"):
            socket.recv()
    record = proxy.record()
    assert (record.status, record.code, record.attempts[0].code) == (101, "TRUNCATED", "TRUNCATED")
    assert proxy.open_streams["live/gpt-realtime"] == proxy.running == 0


@pytest.mark.parametrize(
    ("status", "code"),
    [(1000, "OK"), (1001, "OK"), (1011, "UPSTREAM_ERROR"), (1013, "OVERLOADED"), (1008, "BAD_REQUEST")],
)
def test_the_status_that_a_vendor_closes_with_is_passed_on_and_logged(start, live, status, code):
    proxy = start()
    with session(proxy) as socket:
        socket.recv()
        wait_until(lambda: live.sessions)
        live.sessions[0].close(status, "Private words")
        with pytest.raises(ConnectionClosed, match=f"{status}.*Private words"):
            socket.recv()
    assert proxy.record().code == code
    assert "Private" not in str(proxy.record())


@pytest.mark.parametrize(
    ("leave", "code"),
    [(lambda socket: socket.close(1011), "OK"), (lambda socket: socket.socket.shutdown(SHUT_RDWR), "CANCELLED")],
)
def test_a_clients_leaving_is_not_held_against_the_vendor(start, leave, code):
    proxy = start()
    with session(proxy) as socket:
        socket.recv()
        leave(socket)
        assert (proxy.record().code, proxy.record().attempts[0].code) == (code, None)


@pytest.fixture
def bare(start_proxy, backend, dial):  # noqa: F811
    """A gateway, and a function that opens a session and returns the bare sockets of its client and its vendor."""
    proxy = start_proxy(f"""
        providers: {{live: {{dialect: openai, base_url: "{backend.url}"}}}}
        routes: [{{model: voice, to: live}}]
        limits: {{bodies: 16MiB, body: 1MiB}}
    """)

    def open_session():
        client = dial(proxy, small=True).ask("GET", "/v1/realtime?model=voice", "Sec-WebSocket-Key: a2V5", *UPGRADE)
        vendor, _ = backend.request()
        vendor.send_head("HTTP/1.1 101 Switching Protocols", *UPGRADE)
        assert client.head().status == 101
        return client, vendor

    return proxy, open_session


def test_a_session_ends_with_its_vendor_though_the_client_stays_connected(bare):
    proxy, open_session = bare
    client, vendor = open_session()
    last_words = write_message(TEXT, b"Bye") + write_message(CLOSE, (1001).to_bytes(2))
    vendor.send(last_words).close()
    assert (proxy.record().code, sum(proxy.open_streams.values()), proxy.running) == ("OK", 0, 0)
    assert client.rest() == last_words


def test_a_session_ends_with_its_client_though_the_vendor_stays_connected(bare):
    proxy, open_session = bare
    client, vendor = open_session()
    last_words = write_message(TEXT, b"Bye", b"mask")
    client.send(last_words).close()
    assert (proxy.record().code, sum(proxy.open_streams.values()), proxy.running) == ("CANCELLED", 0, 0)
    assert vendor.rest() == last_words


def test_large_messages_that_clients_do_not_read_do_not_pile_up(bare):
    proxy, open_session = bare
    message = write_message(TEXT, b"a" * 8 * MIB)
    clients = []
    # The kernel takes some of each message, so the number of sessions that it takes to fill the limit varies.
    while not proxy.records:
        assert len(clients) < 10
        client, vendor = open_session()
        clients.append(client)
        with contextlib.suppress(ConnectionError):
            vendor.send(message)
        wait_until(lambda: not clients[-1].is_quiet())
        proxy.skip(0)
    assert b"limits.bodies" in clients.pop().rest()
    assert all(client.read(len(message)) == message for client in clients)
    wait_until(lambda: proxy.memory_used == 0)


def test_a_session_is_counted_and_traced(tmp_path, config, new_vendor):
    protobufs = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    collector = new_vendor().plays(whole(b"", content_type="application/x-protobuf"))
    rest = f"admin: 127.0.0.1:0\n        tracing: {{endpoint: '{collector.url}'}}"
    with serve_process(tmp_path, config("", rest)) as proxy:
        with session(proxy) as socket:
            socket.recv()
        assert proxy.record()["code"] == "OK"
        assert proxy.metric("gen_ai_server_request_duration_seconds_count", gen_ai_operation_name="realtime") == 1
        assert proxy.stop() == 0
    exports = [protobufs.ExportTraceServiceRequest.FromString(each.body) for each in collector.requests]
    spans = [span for each in exports for batch in each.resource_spans for span in batch.scope_spans[0].spans]
    assert [span.name for span in spans if span.kind == span.SPAN_KIND_CLIENT] == ["realtime gpt-realtime"]


def test_a_shutdown_ends_a_session_and_logs_it(start):
    proxy = start()
    with session(proxy):
        proxy.shut_down()
        assert (proxy.record().status, proxy.record().code) == (101, "SHUTTING_DOWN")
        wait_until(lambda: proxy.running == 0)
