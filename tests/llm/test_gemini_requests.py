"""Gemini's requests, as each dialect gets them."""

import base64
import json

import pytest

from rawproxy.llm.endpoints.paths import match_path
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.gemini.proto import ProtoNode, json_schema
from tests.llm.drive import outbound

TARGETS = {
    "openai": ("openai", "gpt-4.1"),
    "responses": ("openai", "gpt-5.6-sol"),
    "anthropic": ("anthropic", "claude-sonnet-4-5"),
    "gemini": ("gemini", "gemini-3-flash-preview"),
}
READ = {"name": "read", "parameters": {"type": "OBJECT", "properties": {"path": {"type": "STRING"}}}}


def gemini_call(body, method="generateContent"):
    body = json.dumps({"contents": [user("Hello")], **body}).encode()
    return match_path(f"/v1beta/models/asked:{method}").endpoint.parse(body, {})


def sent(body, dialect="openai", **options):
    vendor, model = TARGETS[dialect]
    return json.loads(outbound(gemini_call(body), dialect, model, vendor=vendor, **options).body)


def user(*parts):
    return {"role": "user", "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def model(*parts):
    return user(*parts) | {"role": "model"}


def call(path, **more):
    return {"functionCall": {"name": "read", "args": {"path": path}, **more}}


def result(response, **more):
    return {"functionResponse": {"name": "read", "response": response, **more}}


def test_a_gemini_target_gets_the_request_unchanged_with_the_model_in_its_url():
    body = {"contents": [user("Hi")], "generation_config": {"futureKnob": 1}, "safetySettings": [{"category": "X"}]}
    out = outbound(gemini_call(body, "streamGenerateContent"), "gemini", "gemini-3-pro")
    assert (out.path, json.loads(out.body)) == ("/models/gemini-3-pro:streamGenerateContent?alt=sse", body)


def test_every_spelling_of_protobuf_is_read():
    plain = {
        "systemInstruction": {"parts": [{"text": "Be brief"}]},
        "contents": [user("Hi")],
        "tools": [{"functionDeclarations": [READ]}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
        "generationConfig": {"maxOutputTokens": 50},
    }
    odd = {
        "system_instruction": {"parts": {"text": "Be brief"}},
        "contents": {"parts": {"text": "Hi"}},
        "tools": {"function_declarations": READ},
        "tool_config": {"function_calling_config": {"mode": "any"}},
        "generation_config": {"max_output_tokens": "50"},
    }
    assert sent(odd) == sent(plain)
    assert sent(odd)["tool_choice"] == "required"


def test_results_find_their_calls_by_id_or_else_by_order():
    turns = [user("Go"), model(call("a"), call("b"), call("c", id="third"))]
    turns.append(user(result({"output": "C"}, id="third"), result({"result": "A"}), result({"size": 2}, id="unheard")))
    _, asked, *answers = sent({"contents": turns})["messages"]
    paths = {each["id"]: json.loads(each["function"]["arguments"])["path"] for each in asked["tool_calls"]}
    assert {paths[each["tool_call_id"]]: each["content"] for each in answers} == {"a": "A", "b": '{"size":2}', "c": "C"}


def test_a_failed_tool_is_marked():
    turns = [user("Go"), model(call("a")), user(result({"error": "no such file"}))]
    assert sent({"contents": turns}, "anthropic")["messages"][-1]["content"][0]["is_error"] is True


def test_a_history_of_streamed_chunks_is_one_text():
    turns = [user("Hi"), model("Hel"), model("lo"), model(""), user("Again")]
    assert sent({"contents": turns})["messages"][1] == {"role": "assistant", "content": "Hello"}


def test_media_in_the_url_safe_alphabet_reaches_other_vendors_in_the_standard_one():
    image = b"\xfb\xff\xfe\x01"
    part = {"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(image).decode().rstrip("=")}}
    source = sent({"contents": [user(part)]}, "anthropic")["messages"][0]["content"][0]["source"]
    assert base64.b64decode(source["data"], validate=True) == image


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"type": "STRING", "nullable": True}, {"type": ["string", "null"]}),
        ({"type": "INTEGER", "format": "enum", "enum": ["1", "2"]}, {"type": "integer", "enum": [1, 2]}),
        (
            {"type": "ARRAY", "max_items": "3", "items": {"type": "NUMBER"}},
            {"type": "array", "maxItems": 3, "items": {"type": "number"}},
        ),
        (
            {"any_of": [{"ref": "#/defs/a_b"}], "defs": {"a_b": {"type": "NULL"}}},
            {"anyOf": [{"$ref": "#/$defs/a_b"}], "$defs": {"a_b": {"type": "null"}}},
        ),
        (
            {"properties": {"type": {}, "max_items": {}}, "propertyOrdering": ["max_items"]},
            {"properties": {"max_items": {}, "type": {}}},
        ),
    ],
)
def test_googles_schemas_become_json_schema(theirs, ours):
    assert json.dumps(json_schema(ProtoNode(theirs))) == json.dumps(ours)


def test_googles_type_names_in_a_json_schema_are_respelled():
    def schema(spell):
        choice = {"type": [spell("string"), spell("null")], "default": {"type": "KEPT"}}
        listed = {"type": spell("array"), "items": {"anyOf": [choice, {"$ref": "#/$defs/A"}]}}
        return {"type": spell("object"), "properties": {"type": listed}, "$defs": {"A": {"type": spell("integer")}}}

    body = {
        "contents": [user("Hi")],
        "tools": [{"functionDeclarations": [{"name": "read", "parametersJsonSchema": schema(str.upper)}]}],
        "generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": schema(str.upper)},
    }
    written = sent(body, "responses")
    assert written["text"]["format"]["schema"] == written["tools"][0]["parameters"] == schema(str.lower)


@pytest.mark.parametrize(
    ("thinking", "effort"),
    [({"thinkingLevel": "low"}, "low"), ({"thinkingBudget": 8192}, "medium"), ({"thinking_budget": 0}, "none")],
)
def test_thinking_becomes_an_effort(thinking, effort):
    body = {"contents": [user("Hi")], "generationConfig": {"thinkingConfig": thinking}}
    assert sent(body, "responses")["reasoning"]["effort"] == effort


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"contents": []}, "contents"),
        ({"contents": "Hi"}, "contents"),
        ({"contents": [{"role": "assistant", "parts": []}]}, "contents[0].role"),
        ({"contents": [user({"text": 1})]}, "contents[0].parts[0].text"),
        ({"contents": [user(result({}, id=7))]}, "contents[0].parts[0].functionResponse.id"),
        (
            {"contents": [model(call("a") | {"thoughtSignature": "rawproxy0sigAAAA"})]},
            "contents[0].parts[0].thoughtSignature",
        ),
        ({"cached_content": "cachedContents/1"}, "cached_content"),
        ({"generationConfig": {"candidateCount": 2}}, "generationConfig.candidateCount"),
        ({"generationConfig": {"responseModalities": ["IMAGE"]}}, "generationConfig.responseModalities"),
    ],
)
def test_a_refusal_names_the_field(body, field):
    with pytest.raises(Refused) as raised:
        sent(body)
    assert raised.value.failure.field == field
