"""Every failed exchange has a reason in the log, and the reason holds no more of a vendor's words than is allowed."""

import pytest

from tests.support.harness import HELLO
from tests.support.streams import ask
from tests.support.vendor import DONE, error, finish, frame, sse, stream, text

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
