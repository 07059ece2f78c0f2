"""Each config of docs/recipes.md does what the page says. Only the vendors' addresses are replaced."""

import contextlib
import json
import re
import shlex

import pytest
import yaml

from rawproxy.credentials import aws
from tests.support import eventstream
from tests.support.clouds import TokenEndpoint, botocore_authorization, loopback_only  # noqa: F401
from tests.support.harness import HELLO, events, text_of
from tests.support.manual import URL, recipe
from tests.support.process import run
from tests.support.raw import authority  # noqa: F401
from tests.support.strict import Answer, Call, RateLimit, StrictVendor, Usage
from tests.support.vendor import DONE, finish, hang_up, stream, text

KEY = "the-vendors-own-key"


@pytest.fixture
def strict(cleanup):
    return lambda dialect, vendor=None, key=KEY: cleanup.enter_context(StrictVendor(dialect, vendor, key))


@pytest.fixture
def start(start_proxy):
    """Takes an address for each provider. A client's token is the name of its variable, in lower case."""

    def start(title, **base_urls):
        config = yaml.safe_load(recipe(title))
        for name, provider in config["providers"].items():
            provider["base_url"] = base_urls[name]
        variables = re.findall(r"\$\{(\w+)\}", recipe(title))
        proxy = start_proxy(
            yaml.safe_dump(config), {name: KEY if "KEY" in name else name.lower() for name in variables}
        )
        assert proxy.config.warnings == ()
        return proxy

    return start


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_two_vendors_with_failover(start, strict):
    openai = strict("openai").answers("From OpenAI").fails(None, RateLimit())
    anthropic = strict("anthropic").answers("From Claude")
    client = start("Two vendors with failover", openai=f"{openai.url}/v1", anthropic=anthropic.url).openai()
    answers = [client.chat.completions.create(model="chat", messages=HELLO) for _ in range(2)]
    assert [answer.choices[0].message.content for answer in answers] == ["From OpenAI", "From Claude"]


def test_a_coding_agent_on_another_model(start, strict):
    """`make agents` runs the real ones on this config."""
    deepseek = strict("openai", "deepseek").answers(Call("Read", {"path": "a"}), lambda asked: asked.calls[-1].result)
    client = start("A coding agent on another model", deepseek=deepseek.url).anthropic("rawproxy_token")
    asked = {
        "model": "claude-opus-5",
        "max_tokens": 99,
        "tools": [{"name": "Read", "input_schema": {"type": "object"}}],
    }
    first = client.messages.create(**asked, messages=HELLO)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "The file"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert client.messages.create(**asked, messages=HELLO + turns).content[-1].text == "The file"
    assert [each.model for each in deepseek.conversations] == ["deepseek-v4-flash"] * 2


def test_a_vllm_fleet(start, new_vendor):
    gpus = [new_vendor().plays(stream(text("whole."), finish(), DONE)) for _ in range(2)]
    proxy = start("A vLLM fleet", gpus=[f"{gpu.url}/v1" for gpu in gpus])

    def take_turn(number):
        history = HELLO + [{"role": "assistant", "content": "Hi"}, *HELLO] * number
        return text_of(events(proxy.stream(headers=bearer("web_token"), messages=history)))

    assert {take_turn(number) for number in range(6)} == {"whole."}
    other, home = sorted(gpus, key=lambda gpu: len(gpu.requests))
    assert (len(other.requests), len(home.requests)) == (0, 6)
    home.plays(stream(text("Half, then "), hang_up))
    assert take_turn(6) == "Half, then whole."
    assert other.requests[0].json["continue_final_message"]


def test_a_cloud(start, strict, vendor, cleanup, tmp_path, authority, monkeypatch):  # noqa: F811
    for kind in ("pod-identity", "federation", "aks"):
        tokens = cleanup.enter_context(contextlib.closing(TokenEndpoint(kind, tmp_path, authority)))
        for name, value in tokens.environ.items():
            monkeypatch.setenv(name, value)
    aws._session.cache_clear()
    claude = (
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
        {"type": "message_stop"},
    )
    vendor.plays(stream(*map(eventstream.chunk, claude), content_type="application/vnd.amazon.eventstream"))
    google, azure = strict("gemini", "vertex", tokens.token(1)), strict("openai", "azure", tokens.token(1))
    proxy = start("A cloud", aws=vendor.url, google=google.url, azure=f"{azure.url}/openai/v1")
    assert [text_of(events(proxy.stream(model))) for model in ("claude", "gemini", "gpt")] == ["Hello"] * 3
    (signed,) = vendor.requests
    assert signed.headers["authorization"] == botocore_authorization(signed, tokens.secret_key(1), "us-east-1")


def test_team_budgets(start, strict, tmp_path):
    openai = strict("openai").answers(Answer("Hello", usage=Usage(8_000_000, 1_000_000)))
    proxy = start("Team budgets", openai=f"{openai.url}/v1")
    assert text_of(events(proxy.stream(headers=bearer("search_token")))) == "Hello"
    proxy.record()
    (refusal,) = events(proxy.stream(headers=bearer("search_token")))
    assert refusal["code"] == "CLIENT_LIMIT" and "cost_per_day" in refusal["content"]
    assert text_of(events(proxy.stream(headers=bearer("support_token")))) == "Hello"
    proxy.record(3)
    proxy.close()
    rows = json.loads(run("usage", "--json", cwd=tmp_path).stdout)
    assert {row["client"]: row["cost"] for row in rows} == {"search": 20, "support": 20}


def test_a_company_chat_ui(start, strict, tmp_path):
    openai = strict("openai").answers(Answer("Hello", usage=Usage(8, 199_999)))
    proxy = start("A company chat UI", openai=f"{openai.url}/v1")

    def last_event(person):
        return list(events(proxy.stream(headers=bearer("webui_token") | {"X-OpenWebUI-User-Email": person})))[-1]

    answers = [last_event(f"{name}@example.com") for name in ("ann", "ann", "bob")]
    assert [answer["code"] for answer in answers] == [None, "CLIENT_LIMIT", None]
    proxy.close()
    rows = json.loads(run("usage", "--json", "--by", "user", cwd=tmp_path).stdout)
    assert {row["user"]: row["cost"] for row in rows} == {"ann@example.com": 2, "bob@example.com": 2}


def test_a_browser_app(start, strict):
    """tests/quota/test_browser.py runs the page's lines in Chromium."""
    proxy = start("A browser app", openai=f"{strict('openai').url}/v1")
    _, url, _, header, _, body = shlex.split(
        recipe("A browser app", "sh").replace("\\\n", "").replace("$WEB_TOKEN", "web_token")
    )
    ticket = proxy.request("POST", url.removeprefix(URL), body, [header.split(": ")])
    response = proxy.request("GET", json.load(ticket)["url"], headers={"Origin": "https://app.example.com"})
    assert response.headers["Access-Control-Allow-Origin"] == "https://app.example.com"
    assert text_of(events(response)) == "Hello"
