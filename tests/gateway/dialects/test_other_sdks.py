"""Tool loops by Google's SDK and by Azure's client, against vendors that check each signature and id."""

import contextlib
import itertools
import json

import openai
import pytest
import yaml

from tests.gateway.dialects.clients import gemini
from tests.support.harness import Proxy
from tests.support.strict import Answer, Call, Search, ServerError, StrictVendor, Thought

TOKEN = "token-0123456789abcdef"
TARGETS = {
    "deepseek": ("openai", "deepseek-v4-pro"),
    "openai": ("responses", "gpt-5.6-sol"),
    "anthropic": ("anthropic", "claude-sonnet-4-5"),
    "gemini": ("gemini", "gemini-3-flash-preview"),
}
PAIRS = list(itertools.permutations(TARGETS, 2))
FILES = {"a.txt": "apples", "b.txt": "pears", "c.txt": "plums"}
STEPS = (
    Answer(Thought("Two files first."), "Reading. ", Call("read", {"path": "a.txt"}), Call("read", {"path": "b.txt"})),
    Answer(Thought("One more."), Call("read", {"path": "c.txt"})),
)


def job(asked):
    if len(asked.calls) < len(FILES):
        return STEPS[bool(asked.calls)]
    assert all(FILES[call.arguments["path"]] in call.result for call in asked.calls)
    return Answer(Thought("That is all."), "All read.")


def read(path: str) -> str:
    """Reads a file."""
    return FILES[path]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        vendors = {name: stack.enter_context(StrictVendor(each[0], name, "key")) for name, each in TARGETS.items()}
        config = {
            "providers": {
                name: {"vendor": name, "dialect": TARGETS[name][0], "base_url": vendor.url, "keys": "key"}
                for name, vendor in vendors.items()
            },
            "routes": [
                {"model": "-".join(names), "to": [f"{name}/{TARGETS[name][1]}" for name in names]}
                for names in [*zip(TARGETS), *PAIRS]
            ],
            "defaults": {"retries": 0},
            "anonymous": True,
        }
        with contextlib.closing(Proxy(tmp_path_factory.mktemp("sdks"), yaml.safe_dump(config))) as proxy:
            yield vendors, proxy


@pytest.fixture
def proxy(strict):
    strict[1].skip(3600)
    return strict[1]


@pytest.fixture
def vendors(strict):
    for vendor in strict[0].values():
        vendor.answers(job).fails()
        vendor.refused.clear()
        vendor.conversations.clear()
    yield strict[0]
    assert [refusal for vendor in strict[0].values() for refusal in vendor.refused] == []


@pytest.fixture
def google(proxy):
    with proxy.gemini() as client:
        yield client


def chat_through(google, model, stream=True, thoughts=False):
    config = {"tools": [read], "thinking_config": {"thinking_budget": 2048, "include_thoughts": thoughts}}
    chat = google.chats.create(model=model, config=config)
    for words in "Read the files.", "Are you sure?":
        chunks = list(chat.send_message_stream(words)) if stream else [chat.send_message(words)]
        said = "".join(part.text or "" for chunk in chunks for part in chunk.parts or () if not part.thought)
        assert said.endswith("All read.")


@pytest.mark.parametrize(("stream", "thoughts"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("target", TARGETS)
def test_googles_sdk_runs_its_tools(google, vendors, target, stream, thoughts):
    chat_through(google, target, stream, thoughts)
    in_the_loop = vendors[target].conversations[2]
    if target in ("anthropic", "deepseek"):  # they want their words back, whether or not the client saw them
        assert in_the_loop.thoughts == ["Two files first.", "One more."]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_googles_sdk_goes_on_with_another_vendor_in_mid_loop(google, vendors, first, second):
    vendors[first].fails(None, ServerError())
    chat_through(google, f"{first}-{second}", thoughts=True)
    assert len(vendors[second].conversations[0].calls) == 2


@pytest.mark.parametrize("target", ["openai", "anthropic", "gemini"])
def test_a_search_comes_back_as_grounding(proxy, vendors, target):
    vendors[target].answers(Answer(Search("tides", "https://example.com/tides", "Tides"), "Høyvann at noon."))
    seen = gemini(proxy, target, tools=[{"google_search": {}}])
    grounding = next(found for chunk in seen.final if (found := chunk.candidates[0].grounding_metadata))
    assert vendors[target].conversations[0].can_search
    assert (grounding.web_search_queries, grounding.grounding_chunks[0].web.title) == (["tides"], "Tides")
    segment = grounding.grounding_supports[0].segment
    assert seen.text.encode()[segment.start_index : segment.end_index].decode() == segment.text


def test_a_search_is_not_answered_from_memory(proxy, vendors):
    assert gemini(proxy, "deepseek", tools=[{"google_search": {}}]).code == "BAD_REQUEST"


def test_googles_sdk_lists_and_gets_models(google):
    assert "models/anthropic" in [model.name for model in google.models.list()]
    assert "generateContent" in google.models.get(model="anthropic").supported_actions


@pytest.mark.parametrize("target", TARGETS)
def test_azures_client_runs_a_tool_loop(proxy, vendors, target):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    messages = [{"role": "user", "content": "Read the files."}]
    options = {"api_key": TOKEN, "api_version": "2024-10-21"}
    with openai.AzureOpenAI(azure_endpoint=proxy.url, max_retries=0, **options) as azure:
        for _ in range(3):
            message = azure.chat.completions.create(model=target, messages=messages, tools=tools).choices[0].message
            messages.append(message.to_dict())
            for call in message.tool_calls or ():
                result = read(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        assert message.content == "All read."
        assert (
            azure.responses.create(
                model=target, input="Read the files.", tools=[{"type": "function"} | tools[0]["function"]]
            )
            .output[-1]
            .name
            == "read"
        )
        assert azure.models.retrieve(target).id == target
