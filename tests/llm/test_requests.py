"""Translated requests, held against the vendors' own types and against requests that vendors have answered."""

import json

import pytest

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.tags import FEW_UNDERSCORES, MARK, holds_mark
from tests.llm.drive import CHAT, HELLO, MESSAGES, RESPONSES, UNIFIED, call_to, outbound, sent, without_marks
from tests.llm.full_requests import CHAT_TOOL, FULL, OWN, PIXEL
from tests.llm.vendor_types import CHECKS
from tests.support import captures


@pytest.mark.parametrize("dialect", CHECKS)
def test_one_conversation_comes_out_the_same_from_every_api(dialect):
    first, *others = [sent(path, fields, dialect) for path, fields in FULL.items() if OWN[path] != dialect]
    CHECKS[dialect](first)
    assert others == [first] * len(others)
    written = json.dumps(first)
    places = [
        written.index(words)
        for words in ("Where?", PIXEL, "Checking.", "Lima", "Rain in Oslo", "Rain in Lima", "And so?")
    ]
    assert places == sorted(places)
    assert all(words in written for words in ("Be brief.", "Looks outside", "777", "0.25"))
    assert written.count('"required": ["city"]') == 2  # the tool's schema, and the answer's


@pytest.mark.parametrize("dialect", CHECKS)
def test_the_checks_notice_a_stray_member(dialect):
    body = sent(MESSAGES if dialect == "openai" else CHAT, {}, dialect)
    holder = body["input"] if dialect == "dashscope" else body
    next(holder[name] for name in ("messages", "contents", "input") if name in holder)[0]["stray"] = 1
    with pytest.raises((AssertionError, ValueError)):
        CHECKS[dialect](body)


@pytest.mark.parametrize("name", [name for own in OWN.values() for name in captures.names(own) if "-http-" not in name])
def test_recorded_requests_translate_into_valid_ones_or_are_refused_by_name(name):
    capture = captures.load(name)
    path = next(path for path, own in OWN.items() if own == capture.dialect)
    fields = capture.request or {}
    assert sent(path, fields, capture.dialect, ask_usage=False).items() >= (fields | {"model": "m"}).items()
    for dialect in CHECKS.keys() - {capture.dialect}:
        try:
            CHECKS[dialect](sent(path, fields, dialect))
        except Refused as refusal:
            assert refusal.failure.field.replace("[", ".").split(".")[0] in fields
            assert "cannot" in refusal.failure.message or "url" in refusal.failure.field


def recorded(name):
    return captures.load(name).request


def test_a_request_for_responses_is_the_recorded_one():
    theirs = recorded("responses/openai-parallel-tools")
    ours = sent(MESSAGES, recorded("anthropic/anthropic-parallel-tools"), "responses")
    for name in "tools", "tool_choice", "max_output_tokens", "store", "stream":
        assert ours[name] == theirs[name]


def test_requests_for_anthropic_and_gemini_are_the_recorded_ones():
    chat = recorded("openai/openai-parallel-tools")
    theirs, ours = recorded("anthropic/anthropic-parallel-tools"), sent(CHAT, chat, "anthropic")
    assert without_marks(ours["tools"]) == without_marks(theirs["tools"])
    assert (without_marks(ours["system"]), ours["max_tokens"]) == (
        without_marks(theirs["system"]),
        theirs["max_tokens"],
    )
    theirs, ours = recorded("gemini/google-parallel-tools"), sent(CHAT, chat, "gemini")
    for name in "contents", "generationConfig", "toolConfig":
        assert ours[name] == theirs[name]
    assert ours["systemInstruction"]["parts"] == theirs["systemInstruction"]["parts"]


def test_requests_for_dashscope_and_ollama_are_the_recorded_ones():
    theirs = recorded("dashscope/dashscope-tool")
    chat = {"messages": theirs["input"]["messages"], "tools": theirs["parameters"]["tools"]}
    assert sent(CHAT, chat, "dashscope", theirs["model"]) == theirs
    theirs = recorded("ollama/ollama-text")
    chat = json.loads(json.dumps(theirs))
    function = chat["messages"][1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    del chat["messages"][2]["tool_name"]
    theirs["messages"][1]["content"], theirs["messages"][1]["tool_calls"][0]["type"] = "", "function"
    assert sent(CHAT, chat, "ollama", theirs["model"]) == theirs


FORCED = {"tools": [CHAT_TOOL], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
REQUIRED = {"tools": [CHAT_TOOL], "tool_choice": "required"}
LOW = {"reasoning_effort": "low"}


@pytest.mark.parametrize(
    ("fields", "dialect", "model", "place", "value"),
    [
        (FORCED, "anthropic", "m", "tool_choice", {"type": "tool", "name": "weather"}),
        (FORCED, "responses", "m", "tool_choice", {"type": "function", "name": "weather"}),
        (
            FORCED,
            "gemini",
            "m",
            "toolConfig.functionCallingConfig",
            {"mode": "ANY", "allowedFunctionNames": ["weather"]},
        ),
        (REQUIRED, "dashscope", "m", "parameters.tool_choice", FORCED["tool_choice"]),
        (
            REQUIRED | {"parallel_tool_calls": False},
            "anthropic",
            "m",
            "tool_choice",
            {"type": "any", "disable_parallel_tool_use": True},
        ),
        ({"tools": [CHAT_TOOL], "tool_choice": "none"}, "ollama", "m", "tools", None),
        ({"stop": "END"}, "anthropic", "m", "stop_sequences", ["END"]),
        ({"stop": "END"}, "gemini", "m", "generationConfig.stopSequences", ["END"]),
        ({"stop": ["END"]}, "ollama", "m", "options.stop", ["END"]),
        ({"stop": ["END"]}, "dashscope", "m", "parameters.stop", ["END"]),
        ({"response_format": {"type": "json_object"}}, "ollama", "m", "format", "json"),
        (FULL[CHAT], "anthropic", "m", "output_config.format.schema.additionalProperties", False),
        (LOW, "anthropic", "claude-sonnet-4-20250514", "thinking", {"type": "enabled", "budget_tokens": 2048}),
        (LOW | {"max_tokens": 1500}, "anthropic", "claude-opus-4-6", "thinking.budget_tokens", 1024),
        (LOW | FORCED, "anthropic", "claude-opus-4-6", "thinking", None),
        (LOW, "anthropic", "claude-opus-4-7", "thinking.type", "adaptive"),
        (LOW, "anthropic", "claude-sonnet-5", "output_config.effort", "low"),
        ({"temperature": 0.5}, "anthropic", "claude-sonnet-5", "temperature", None),
        ({"temperature": 1.5}, "anthropic", "claude-haiku-4-5", "temperature", 1),
        ({}, "anthropic", "claude-3-haiku-20240307", "max_tokens", 4096),
        (LOW, "gemini", "gemini-2.5-flash", "generationConfig.thinkingConfig.thinkingBudget", 2048),
        (LOW, "gemini", "gemini-3-pro", "generationConfig.thinkingConfig.thinkingLevel", "LOW"),
        (
            {"reasoning_effort": "none"},
            "gemini",
            "gemini-2.5-flash",
            "generationConfig.thinkingConfig.thinkingBudget",
            0,
        ),
        (LOW, "responses", "m", "reasoning", {"effort": "low", "summary": "auto"}),
        (LOW, "dashscope", "m", "parameters.enable_thinking", True),
        (LOW, "ollama", "qwen3", "think", True),
        (LOW, "ollama", "gpt-oss:20b", "think", "low"),
    ],
)
def test_options_take_each_dialects_form(fields, dialect, model, place, value):
    found = sent(CHAT, fields, dialect, model)
    CHECKS[dialect](found)
    for step in place.split("."):
        found = found.get(step)
    assert found == value


def user_sends(part):
    return {"messages": [{"role": "user", "content": [part]}]}


PDF = user_sends({"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}})
LINKED_IMAGE = user_sends({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}})


@pytest.mark.parametrize("dialect", ["anthropic", "responses", "gemini"])
def test_documents_and_linked_images_cross(dialect):
    for fields, words in (PDF, "JVBERi0x"), (LINKED_IMAGE, "https://example.com/a.png"):
        body = sent(CHAT, fields, dialect)
        CHECKS[dialect](body)
        assert words in json.dumps(body)


@pytest.mark.parametrize(
    ("path", "fields", "dialect", "field"),
    [
        (CHAT, {"n": 2}, "anthropic", "n"),
        (CHAT, {"n": 2}, "custom", "n"),
        (CHAT, {"logprobs": True}, "anthropic", "logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "gemini", "modalities"),
        (CHAT, {"web_search_options": {}}, "ollama", "web_search_options"),
        (CHAT, REQUIRED, "ollama", "tool_choice"),
        (CHAT, REQUIRED | {"tools": [CHAT_TOOL] * 2}, "dashscope", "tool_choice"),
        (CHAT, LINKED_IMAGE, "ollama", "messages[0].content[0].image_url.url"),
        (CHAT, PDF, "dashscope", "messages[0].content[0].file.file_data"),
        (
            CHAT,
            user_sends({"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}}),
            "anthropic",
            "messages[0].content[0].input_audio.data",
        ),
        (UNIFIED, {"tools": [CHAT_TOOL]}, "custom", "tools"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "openai", "tools[0]"),
        (MESSAGES, {"mcp_servers": [{}]}, "openai", "mcp_servers"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "openai", "previous_response_id"),
        (RESPONSES, {"background": True}, "openai", "background"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "openai", "input[0]"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "ollama", "tools[0]"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(path, fields, dialect, field):
    with pytest.raises(Refused) as refusal:
        sent(path, fields, dialect)
    failure = refusal.value.failure
    assert (failure.code, failure.field) == (Code.BAD_REQUEST, field)
    assert failure.message.startswith(f"{field}: ")


@pytest.mark.parametrize("dialect", sorted(CHECKS.keys() - {"anthropic"}))
def test_an_image_in_a_tool_result_reaches_the_model(dialect):
    fields = json.loads(json.dumps(FULL[MESSAGES]))
    fields["messages"][2]["content"][0]["content"] = [fields["messages"][0]["content"].pop()]
    body = sent(MESSAGES, fields, dialect)
    CHECKS[dialect](body)
    assert PIXEL in json.dumps(body)


def test_the_quirks_of_chat_vendors():
    assert sent(MESSAGES, {}, "openai", "gpt-5.2")["max_completion_tokens"] == 4000
    assert "max_tokens" not in sent(MESSAGES, {}, "openai", "my-deployment", settings="max_completion_tokens: true")
    assert "stream_options" not in sent(MESSAGES, {}, "openai", ask_usage=False)
    messages = sent(MESSAGES, FULL[MESSAGES], "openai", settings="short_tool_ids: true")["messages"]
    ids = [call["id"] for call in messages[2]["tool_calls"]]
    assert ids == [message["tool_call_id"] for message in messages[3:5]]
    assert len(set(ids)) == 2 and all(len(each) == 9 and each.isalnum() for each in ids)


def test_paths_and_headers():
    call = call_to(CHAT, {"messages": HELLO}, {"anthropic-beta": "x", "openai-project": "theirs"})
    assert outbound(call, "gemini", "../a b?").path == "/models/..%2Fa%20b%3F:streamGenerateContent?alt=sse"
    assert outbound(call, "anthropic").headers == [("anthropic-version", "2023-06-01")]
    assert outbound(call, "openai").headers == []
    assert outbound(call, "dashscope").path == "/services/aigc/text-generation/generation"
    assert "multimodal-generation" in outbound(call_to(CHAT, LINKED_IMAGE), "dashscope").path


@pytest.mark.parametrize("start", [b"", b"a" * 10_000], ids=["short", "long"])
def test_the_mark_is_found_among_any_number_of_underscores(start):
    for before in range(2 * FEW_UNDERSCORES):
        assert holds_mark(start + b"a_" * before + MARK.encode() + b"x_")
        assert holds_mark(start + b"_" * before + MARK.encode())
        assert not holds_mark(start + b"a_" * before + b"rawproxy proxy_")


def test_converse_gets_claudes_answer_schema_closed_and_its_bounds_in_words():
    schema = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 18}}}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    body = sent(CHAT, fields, "bedrock", "us.anthropic.claude-opus-5", vendor="bedrock")
    assert json.loads(body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]) == {
        "type": "object",
        "properties": {"age": {"type": "integer", "description": '{"minimum":18}'}},
        "additionalProperties": False,
    }
    body = sent(CHAT, fields, "bedrock", "amazon.nova-pro-v1:0", vendor="bedrock")
    assert "outputConfig" not in body and '"minimum":18' in body["system"][0]["text"]


@pytest.mark.parametrize("dialect", ["openai", "responses", "anthropic", "gemini", "ollama", "dashscope", "bedrock"])
@pytest.mark.parametrize(("path", "hint"), [(MESSAGES, "top_k"), (CHAT, "seed"), (CHAT, "frequency_penalty")])
def test_a_sampling_hint_is_sent_or_named(path, hint, dialect):
    out = outbound(call_to(path, {hint: 17}), dialect)
    assert (b":17" in out.body or b": 17" in out.body) != (hint in out.adapted)
