"""The official SDKs against the mock vendors, with no gateway between."""

import json
import urllib.request

import anthropic
import openai
import pydantic
import pytest
from google import genai

from tests.support.strict import (
    Answer,
    Call,
    Cut,
    Delay,
    RateLimit,
    Search,
    ServerError,
    StrictVendor,
    Thought,
    Usage,
)
from tests.support.strict.sdk_clients import KEY, SCHEMA, Chat, Claude, Gemini, Reply, Responses

ERRORS = (openai.APIStatusError, anthropic.APIStatusError, genai.errors.APIError)


class DeepSeek(Chat):
    vendor, model = "deepseek", "deepseek-v4-pro"


class Kimi(Chat):
    vendor, model = "kimi", "kimi-k2.5"


class Mistral(Chat):
    vendor, model = "mistral", "mistral-large-latest"


class GeminiChat(Chat):
    vendor, model = "gemini", "gemini-3.5-flash"


MAKERS = (Chat, Responses, Claude, Gemini)
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture(params=MAKERS)
def kind(request):
    return request.param


@pytest.fixture
def vendor(kind):
    with StrictVendor(kind.dialect, kind.vendor, KEY) as vendor:
        yield vendor


@pytest.fixture
def client(kind, vendor):
    return kind(vendor.url)


def failure(client):
    with pytest.raises(ERRORS) as raised:
        client.ask(stream=True)
    return raised.value


def reader(asked):
    if not asked.calls:
        return Answer(Thought("Both at once."), "Reading.", Call("read", {"path": "a"}), Call("read", {"path": "b"}))
    if len(asked.calls) == 2:
        return Call("read", {"path": "ç"})
    return " ".join(f"{call.arguments['path']}={call.result}" for call in asked.calls)


@both_ways
@pytest.mark.parametrize("kind", [*MAKERS, DeepSeek, Kimi, Mistral, GeminiChat])
def test_a_tool_loop(vendor, client, stream):
    vendor.answers(reader)
    while (reply := client.ask(stream)).calls:
        client.give([(call, call[2]["path"].upper()) for call in reply.calls])
    assert reply.text == "a=A b=B ç=Ç"
    assert [turn.role for turn in vendor.conversations[1].turns] == ["user", "assistant", "tool", "tool"]
    assert vendor.conversations[0].tool("read").schema == SCHEMA


@both_ways
def test_a_search_is_cited_and_counted_and_may_come_back(vendor, client, stream):
    found = Search("weather", "https://example.com/rain")
    vendor.answers(Answer(found, "Rain.", usage=Usage(100, 20, cached=60, reasoning=5)))
    assert client.ask(stream) == Reply("Rain.", [], [found.url], (100, 60, 20))
    client.history.append(client.history[0])
    assert client.ask(stream).text == "Rain."


@pytest.mark.parametrize("kind", [Responses, Claude, Gemini])
def test_another_vendors_signature_is_refused(vendor, client, kind, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.strict.signatures.MAKERS", {kind.vendor: "another"})
        vendor.answers(reader)
        client.give([(call, "text") for call in client.ask(stream=True).calls])
    assert failure(client).response.status_code == 400
    assert any(words in str(vendor.refused) for words in ("signature", "could not be verified"))


@pytest.mark.parametrize("kind", [Responses])
def test_free_text_and_namespaced_calls(vendor, client):
    vendor.answers(Answer(Call("exec", "print(1)"), Call("read", {"path": "a"})))
    read = {"type": "function", "name": "read", "parameters": SCHEMA}
    tools = [
        {"type": "custom", "name": "exec"},
        {"type": "namespace", "name": "files", "description": "", "tools": [read]},
    ]
    offer = {"type": "additional_tools", "role": "developer", "tools": tools}
    with client.sdk.responses.stream(model=client.model, input=[offer, *client.history]) as events:
        free, named = events.get_final_response().output
    assert (free.type, free.input, named.namespace, named.name) == ("custom_tool_call", "print(1)", "files", "read")


def test_free_text_for_a_function_is_its_one_argument(vendor, client):
    vendor.answers(Call("read", "a"))
    assert client.ask(stream=True).calls[0][1:] == ("read", {"path": "a"})


def test_the_model_list(vendor, client):
    vendor.models = ["one", "two"]
    assert client.models() == ["one", "two"]


@pytest.mark.parametrize("kind", [Responses, Claude, Gemini])
def test_a_longer_prompt_counts_more(client):
    short = client.count()
    client.history *= 5
    assert 0 < short < client.count()


def test_a_wrong_key(vendor, kind):
    error = failure(kind(vendor.url, key="sk-wrong"))
    assert error.response.status_code == (400 if kind is Gemini else 401)
    assert "key" in str(error) and not vendor.conversations


def test_the_context_limit(vendor, client, kind):
    vendor.context_limit = 5
    words = {Chat: "maximum context length", Responses: "context window", Claude: "too long", Gemini: "token count"}
    assert words[kind] in str(failure(client))


def test_faults_come_in_order_and_use_up_no_answer(vendor, client):
    vendor.answers("first", "second").fails(RateLimit(2), ServerError(), None, Delay(0.01))
    limited = failure(client).response
    assert (limited.status_code, limited.headers["retry-after"]) == (429, "2")
    assert failure(client).response.status_code == 500
    assert client.ask(stream=True).text == "first"
    client.history.pop()
    assert client.ask(stream=True).text == "second"


@both_ways
def test_a_cut_answer_comes_whole_the_next_time(vendor, client, stream):
    vendor.answers("a text of several pieces", "second").fails(Cut())
    with pytest.raises(Exception, match=r"peer closed|Connection error"):
        client.ask(stream)
    assert client.ask(stream).text == "a text of several pieces"


def test_a_delay_that_outlasts_the_client(vendor, client, kind):
    vendor.answers("first", "second").fails(Delay(30))
    with pytest.raises(Exception, match="timed out"):
        kind(vendor.url, timeout=0.2).ask(stream=True)
    vendor.peers[0].closed.wait(30)
    assert client.ask(stream=True).text == "first"


EVERYTHING = Answer(Thought("Hm."), Search("weather"), "Rain.", Call("read", {"path": "a"}))


def post(vendor, path, body):
    headers = {"authorization": f"Bearer {KEY}", "x-goog-api-key": KEY, "anthropic-version": "2023-06-01"}
    request = urllib.request.Request(vendor.url + path, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


@pytest.mark.parametrize(
    ("kind", "path", "member", "event"),
    [
        (Chat, "/chat/completions", "messages", openai.types.chat.ChatCompletionChunk),
        (Responses, "/responses", "input", openai.types.responses.ResponseStreamEvent),
        (Claude, "/messages", "messages", anthropic.types.RawMessageStreamEvent),
    ],
    ids=["chat", "responses", "anthropic"],
)
def test_each_frame_is_of_the_sdks_type(vendor, client, path, member, event):
    """These SDKs build their objects from whatever comes, unchecked."""
    body = {"model": client.model, member: client.history, "stream": True}
    text = post(vendor.answers(EVERYTHING), path, body | ({"max_tokens": 9} if path == "/messages" else {}))
    frames = [line[6:] for line in text.splitlines() if line.startswith("data: {") and '"ping"' not in line]
    adapter = pydantic.TypeAdapter(event)
    assert len([adapter.validate_json(frame) for frame in frames]) > 5


@pytest.mark.parametrize("kind", [Gemini])
def test_geminis_stream_as_an_array(vendor, client):
    text = post(vendor.answers(EVERYTHING), "/v1beta/models/m:streamGenerateContent", {"contents": client.history})
    *_, last = map(genai.types.GenerateContentResponse.model_validate, json.loads(text))
    assert last.function_calls[0].args == {"path": "a"}
