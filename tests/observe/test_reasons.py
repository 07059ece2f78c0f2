"""Every failed exchange has a reason in the log, and the reason holds no more of a vendor's words than is allowed."""

import socket
import ssl

import pytest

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


@pytest.mark.parametrize(("reason", "code"), [("stop", "EMPTY_ANSWER"), ("content_filter", "CONTENT_BLOCKED")])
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
