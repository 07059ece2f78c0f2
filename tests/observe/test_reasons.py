"""Every failed exchange has a reason in the log, and the reason holds no more of a vendor's words than is allowed."""

import socket
import ssl

import pytest

from rawproxy.gateway.model.attempt import CHECK_THE_DIALECT, CHECK_THE_SCHEME
from rawproxy.llm.errors.classify import CHECK_THE_PATH, CHECK_THE_WAY
from rawproxy.observe.failures import why_it_failed
from tests.support.harness import HELLO
from tests.support.raw import Authority
from tests.support.streams import ask
from tests.support.vendor import DONE, error, finish, frame, sse, stream, text, whole

WEB = {"x-api-key": "token-of-web"}
CHINESE = "当前分组上游负载已饱和，请稍后再试"


def config(vendor, extra=""):
    return f"""
        {extra}
        defaults: {{retries: 0}}
        clients: {{web: {{token: token-of-web}}}}
        providers:
          p: {{base_url: '{vendor.url}', keys: [sk-the-key]}}
          claude: {{vendor: anthropic, base_url: '{vendor.url}', keys: [sk-the-key]}}
        routes: [{{model: quick, to: p/m}}, {{model: claude, to: claude/claude-sonnet-4-5}}]
    """


def test_our_own_refusals_are_logged_as_the_client_got_them(start_proxy, vendor):
    proxy = start_proxy(config(vendor))
    told = proxy.request("POST", "/v1/chat/completions", {"model": "claude", "n": 2, "messages": HELLO}, WEB).read()
    assert proxy.record(1).reason.startswith("n: ") and proxy.record(1).reason.encode() in told
    assert proxy.record(1).peer is None
    ask(proxy, headers={"x-api-key": "token-of-stranger"})
    assert (proxy.record(2).peer, proxy.record(2).reason[:16]) == ("127.0.0.1", "the token is not")
    ask(proxy, "token-of-web", headers=WEB)
    assert proxy.record(3).reason.startswith("no route matches the model '[redacted]'")


@pytest.mark.parametrize("in_mid_stream", [False, True])
def test_a_vendors_whole_message_is_kept_only_if_the_operator_asks(start_proxy, vendor, in_mid_stream):
    message = f"{CHINESE} sk-the-key " + "and so on " * 100 + "to the end"
    vendor.plays(stream(text("A"), sse({"error": {"message": message}})) if in_mid_stream else error(400, message))
    proxy = start_proxy(config(vendor))
    ask(proxy, headers=WEB)
    assert CHINESE not in repr(proxy.record(1))
    assert "log_vendor_errors: true" in proxy.record(1).reason

    proxy.reload(config(vendor, "log_vendor_errors: true"))
    ask(proxy, headers=WEB)
    [attempt] = proxy.record(2).attempts
    assert (attempt.reason, attempt.verbatim) == (message.replace("sk-the-key", "[redacted]"), True)
    assert proxy.record(2).reason == f"p/m: {attempt.reason}"


def test_a_models_refusal_is_an_answer_and_so_is_never_logged(start_proxy, vendor):
    vendor.plays(stream(frame({"refusal": "I will not, Zebulon."}), finish(), DONE))
    proxy = start_proxy(config(vendor, "log_vendor_errors: true"))
    assert "Zebulon" in str(ask(proxy, headers=WEB))
    assert proxy.record().reason == "the model refused"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (whole({"detail": "Not Found"}, 404), f"Not Found; {CHECK_THE_PATH}"),
        (whole(b"404 page not found", 404), f"answered HTTP 404 Not Found: 404 page not found; {CHECK_THE_PATH}"),
        (whole(b"<html>", 404), f"answered HTTP 404 Not Found with an HTML page; {CHECK_THE_PATH}"),
        (whole(b"", 405), f"answered HTTP 405 Method Not Allowed with no message; {CHECK_THE_PATH}"),
        (error(404, "The model was not found"), "The model was not found"),
        (whole(b"<html>", 403), f"answered HTTP 403 Forbidden with an HTML page; {CHECK_THE_WAY}"),
        (whole(b"", 522), "answered HTTP 522 with no message"),
        (
            whole(b"", 308, headers={"Location": "https://llm.test/sk-the-key/v1?state=secret"}),
            "answered HTTP 308 Permanent Redirect with no message; "
            "rawproxy does not follow its redirect to https://llm.test/[redacted]/v1, so check `base_url`",
        ),
    ],
)
def test_an_error_that_is_not_the_apis_own_says_what_to_check(start_proxy, vendor, script, reason):
    vendor.plays(script)
    proxy = start_proxy(config(vendor))
    told = str(ask(proxy, headers=WEB))
    assert proxy.record().reason == f"p/m: {reason}"
    assert "base_url" not in told and "llm.test" not in told


@pytest.mark.parametrize(
    ("refusal", "next_key"), [(whole(b"<html>", 403), "first"), (whole(b"<html>", 401), "spare"), (error(403), "spare")]
)
def test_a_firewalls_page_does_not_take_a_key_out_of_use(start_proxy, vendor, refusal, next_key):
    vendor.plays(refusal, stream(text("Hi"), finish(), DONE))
    proxy = start_proxy(config(vendor).replace("[sk-the-key]", "[first, spare]"))
    ask(proxy, headers=WEB)
    ask(proxy, headers=WEB)
    assert [each.headers["authorization"].split()[1] for each in vendor.requests] == ["first", "spare", next_key]


def test_a_server_that_speaks_another_dialect_or_tls_is_suspected_of_it(start_proxy, new_vendor, tmp_path):
    chat = new_vendor().plays(stream(text("Hi"), finish(), DONE), stream(text("Hi")))
    proxy = start_proxy(config(chat))
    ask(proxy, "claude", headers=WEB)
    assert proxy.record(1).reason.endswith(CHECK_THE_DIALECT)
    ask(proxy, headers=WEB)
    assert proxy.record(2).reason == "p/m: the stream stopped before the answer's end"

    secure = new_vendor(tls=Authority(tmp_path).server())
    proxy = start_proxy(config(secure).replace("https:", "http:"))
    ask(proxy, headers=WEB)
    assert proxy.record().reason.endswith(CHECK_THE_SCHEME)


@pytest.mark.parametrize("knows_authority", [False, True])
def test_ca_file_is_advised_only_for_an_unknown_authority(start_proxy, new_vendor, tmp_path, knows_authority):
    authority = Authority(tmp_path)
    vendor = new_vendor(tls=authority.server("another.test"))
    trust = f"ca_file: '{authority.file}', " if knows_authority else ""
    proxy = start_proxy(config(vendor).replace("p: {", f"p: {{{trust}"))
    ask(proxy, headers=WEB)
    assert "its certificate was not trusted" in proxy.record().reason
    assert ("ca_file" in proxy.record().reason) is not knows_authority


def test_reasoning_that_uses_up_the_limit_is_explained_and_tries_no_other_target(start_proxy, vendor):
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    usage = {"prompt_tokens": 5, "completion_tokens": 16, "completion_tokens_details": {"reasoning_tokens": 16}}
    vendor.plays(whole({"choices": [choice], "usage": usage}))
    for number, routing in enumerate(["to: p/m", "to: [p/m, p/other], failover_on: EMPTY_ANSWER"], 1):
        proxy = start_proxy(config(vendor).replace("to: p/m", routing))
        proxy.request("POST", "/v1/chat/completions", {"model": "quick", "messages": HELLO}, WEB).read()
        assert "used up `max_tokens`" in why_it_failed(proxy.record())
        assert len(vendor.requests) == number


@pytest.mark.parametrize(
    ("reason", "code"), [("stop", "EMPTY_ANSWER"), ("content_filter", "CONTENT_BLOCKED"), ("length", "OUTPUT_LIMIT")]
)
def test_an_empty_answer_is_explained_though_it_is_no_error(start_proxy, vendor, reason, code):
    choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": reason}
    document = {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 0}}
    vendor.plays(stream(finish(reason), DONE), whole(document), stream(text("Hi"), finish(reason), DONE))
    proxy = start_proxy(config(vendor))
    for streams in True, False, True:
        body = {"model": "quick", "stream": streams, "messages": HELLO}
        proxy.request("POST", "/v1/chat/completions", body, WEB).read()
    records = [proxy.record(number) for number in (1, 2, 3)]
    assert [(record.code, record.attempts[0].empty) for record in records] == [("OK", code), ("OK", code), ("OK", None)]
    assert why_it_failed(records[0]).endswith("so the client got an empty answer")


def test_a_clients_failed_handshake_is_explained_but_a_check_of_the_port_is_not(start_proxy, vendor, tmp_path):
    authority = Authority(tmp_path)
    listen = f"listen: {{address: '127.0.0.1:0', tls: {authority.pair('127.0.0.1')}, client_ca: '{authority.file}'}}"
    proxy = start_proxy(config(vendor, listen))
    address = proxy.addresses[0].host, proxy.addresses[0].port
    distrustful = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    socket.create_connection(address).close()
    with socket.create_connection(address) as plain:
        plain.sendall(b"GET /v1/models HTTP/1.1\r\n\r\n")
        assert "it sent plain HTTP" in proxy.record(1).reason
    with socket.create_connection(address) as plain, pytest.raises(ssl.SSLCertVerificationError):
        distrustful.wrap_socket(plain, server_hostname="127.0.0.1")
    assert "it does not trust our certificate" in proxy.record(2).reason
    with authority.client().wrap_socket(socket.create_connection(address), server_hostname="127.0.0.1"):
        assert "no certificate that `client_ca` accepts" in proxy.record(3).reason

    hello = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        distrustful.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="127.0.0.1").do_handshake()
    with socket.create_connection(address) as plain:
        plain.sendall(hello.read())
        plain.recv(65536)
    assert "it hung up half-way" in proxy.record(4).reason
    assert (proxy.record(2).code, proxy.record(2).status, proxy.record(1).peer) == ("BAD_REQUEST", None, "127.0.0.1")
