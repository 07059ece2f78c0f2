"""Each preset loads and maps its vendor's errors to the right codes, on recordings where there are any."""

import functools
import json
import os
import re
from pathlib import Path

import pytest

from rawproxy.config import loader
from rawproxy.llm.errors.failure import Code
from tests.config import vendor_page
from tests.config.vendor_page import PRESETS
from tests.support import captures
from tests.support.recorded import cloud

PRESET_OF = {"google": "gemini"}  # where a recording names its vendor in another way

RECORDED_ERRORS = {
    "anthropic/anthropic-http-400": Code.BAD_REQUEST,
    "anthropic/anthropic-http-401": Code.AUTH_FAILED,
    "anthropic/anthropic-http-404": Code.MODEL_NOT_FOUND,
    "dashscope/dashscope-http-401": Code.AUTH_FAILED,
    "gemini/google-http-400-as-event-stream": Code.BAD_REQUEST,
    "gemini/google-http-400-bad-key": Code.AUTH_FAILED,
    "gemini/google-http-404": Code.MODEL_NOT_FOUND,
    "gemini/google-http-429": Code.RATE_LIMIT,
    "ollama/ollama-http-404": Code.MODEL_NOT_FOUND,
    "ollama/ollama-http-500": Code.UPSTREAM_ERROR,
    "openai/azure-http-429": Code.RATE_LIMIT,
    "openai/dashscope-error-as-only-event": Code.BAD_REQUEST,
    "openai/dashscope-http-404": Code.MODEL_NOT_FOUND,
    "openai/deepseek-http-400-octet-stream": Code.MODEL_NOT_FOUND,
    "openai/groq-mid-stream-error": Code.UPSTREAM_ERROR,
    "openai/huggingface-http-401-string-error": Code.AUTH_FAILED,
    "openai/mistral-http-422": Code.BAD_REQUEST,
    "openai/mistral-http-500": Code.UPSTREAM_ERROR,
    "openai/openai-http-400": Code.MODEL_NOT_FOUND,
    "openai/openai-http-401": Code.AUTH_FAILED,
    "openai/openai-http-404": Code.MODEL_NOT_FOUND,
    "openai/openai-mid-stream-error-then-more": Code.BAD_REQUEST,
    "openai/openrouter-heartbeat-then-error": Code.BAD_REQUEST,
    "openai/openrouter-mid-stream-error": Code.BAD_REQUEST,
    "openai/openrouter-whole-padded-error-200": Code.BAD_REQUEST,
    "openai/xiaomi-http-401": Code.AUTH_FAILED,
    "responses/openai-http-400": Code.BAD_REQUEST,
    "responses/openai-http-401": Code.AUTH_FAILED,
    "responses/openai-mid-stream-error": Code.QUOTA_EXCEEDED,
}
# Only the vendor's own rules can tell these from any other 400.
BAD_REQUEST_WITHOUT_PRESET = {"openai/deepseek-http-400-octet-stream", "openai/groq-mid-stream-error"}


@functools.cache
def error_table(settings):
    settings += ", project: p, region: global, keys: k" * ("vertex" in settings)
    text = f"providers: {{p: {{base_url: 'http://127.0.0.1:1/v1', {settings}}}}}\nroutes: {{model: m, to: p}}"
    dialects = loader.load(Path(os.devnull), {}, first=text).providers["p"].dialects
    return next(iter(dialects.values())).profile.errors


def first_failure(table, capture):
    if capture.status != 200:
        return table.classify(capture.status, json.loads(capture.body), capture.body)
    try:
        documents = [json.loads(capture.body)]
    except ValueError:
        documents = map(json.loads, re.findall(rb"^(?:data: ?)?(\{.*\})\s*$", capture.body, re.MULTILINE))
    return next(filter(None, map(table.find, documents)), None)


@pytest.mark.parametrize("name", captures.names())
def test_recordings_are_errors_of_the_right_code_or_no_errors(name):
    capture = captures.load(name)
    vendor = PRESET_OF.get(capture.vendor, capture.vendor)
    bare = Code.BAD_REQUEST if name in BAD_REQUEST_WITHOUT_PRESET else RECORDED_ERRORS.get(name)
    cases = {"": bare} | ({f"vendor: {vendor}": RECORDED_ERRORS.get(name)} if vendor in PRESETS.vendors else {})
    for preset, code in cases.items():
        failure = first_failure(error_table(f"dialect: {capture.dialect}, {preset}"), capture)
        assert (failure and failure.code) == code
        assert bool(failure) == bool(capture.expect["error"])
        if failure and not capture.expect["error"]["message"].startswith("["):
            assert capture.expect["error"]["message"] in failure.message


@pytest.mark.parametrize(
    ("vendor", "status", "document", "code"),
    [
        ("openai", 429, {"error": {"code": "insufficient_quota"}}, Code.QUOTA_EXCEEDED),
        ("dashscope", 429, {"error": {"code": "insufficient_quota"}}, Code.RATE_LIMIT),
        ("dashscope", 429, {"code": "Throttling.X", "message": "Free allocated quota exceeded"}, Code.QUOTA_EXCEEDED),
        ("dashscope", 429, {"code": "Throttling.ServiceOverloaded"}, Code.OVERLOADED),
        ("dashscope", 400, {"code": "InvalidParameter", "message": "Range of input length"}, Code.CONTEXT_TOO_LONG),
        ("gemini", 429, {"error": {"details": [{"violations": [{"quotaId": "APerDayB"}]}]}}, Code.QUOTA_EXCEEDED),
        ("kimi", 429, {"error": {"type": "engine_overloaded_error"}}, Code.OVERLOADED),
        ("zhipu", 429, {"error": {"code": "1113"}}, Code.QUOTA_EXCEEDED),
        ("minimax", 200, {"base_resp": {"status_code": 1027}}, Code.CONTENT_BLOCKED),
        ("minimax", 400, {"error": {"message": "context window exceeds limit (2013)"}}, Code.CONTEXT_TOO_LONG),
        ("ark", 400, {"error": {"code": "InputTextSensitiveContentDetected.Violence"}}, Code.CONTENT_BLOCKED),
        ("qianfan", 401, {"error": {"code": "invalid_model"}}, Code.MODEL_NOT_FOUND),
        ("ernie", 200, {"error_code": 111, "error_msg": "Access token expired"}, Code.AUTH_FAILED),
        ("spark", 200, {"code": 11202}, Code.RATE_LIMIT),
        ("siliconflow", 403, {"code": 30001}, Code.QUOTA_EXCEEDED),
        ("openrouter", 403, {"error": {"code": 403, "message": "Your input was flagged"}}, Code.CONTENT_BLOCKED),
        ("groq", 498, None, Code.OVERLOADED),
        ("xai", 400, {"error": "Incorrect API key provided"}, Code.AUTH_FAILED),
        ("together", 403, {"error": "Input tokens must be less than the context length"}, Code.CONTEXT_TOO_LONG),
        ("together", 403, None, Code.AUTH_FAILED),
        ("llamacpp", 400, {"error": {"code": 400, "type": "exceed_context_size_error"}}, Code.CONTEXT_TOO_LONG),
    ],
)
def test_rules_differ_by_vendor(vendor, status, document, code):
    table = error_table(f"vendor: {vendor}")
    assert (table.find(document) if status == 200 else table.classify(status, document)).code is code


def test_every_preset_loads_with_each_address_that_it_knows(load):
    entries = {}
    for vendor, preset in PRESETS.vendors.items():
        entries[vendor] = {"vendor": vendor, "keys": "k"}
        if vendor == "vertex":
            entries[vendor] |= {"project": "p", "region": "global"}
        elif "example_url" in preset:
            entries[vendor]["base_url"] = preset["example_url"].text()
        elif preset["base_url"].is_mapping:
            entries[vendor]["dialect"] = list(preset["base_url"].entries())
    config = load(
        json.dumps({"listen": "127.0.0.1:0", "providers": entries, "routes": {"model": "m", "to": list(entries)}})
    )
    assert (list(config.providers), config.warnings) == (list(entries), ())
    for each in config.providers.values():
        assert all(spoken.origin.tls or spoken.origin.address.is_local for spoken in each.dialects.values())


def test_the_page_is_in_step_with_the_presets():
    assert vendor_page.PAGE.read_text("utf-8") == vendor_page.render(), "run: python -m tests.config.vendor_page"


def test_the_page_says_truly_which_presets_have_recordings():
    recordings = list(map(captures.load, captures.names()))
    answers = {(PRESET_OF.get(each.vendor, each.vendor), bool(each.expect["error"])) for each in recordings}
    answers |= {(call.vendor, call.status != 200) for call in cloud() if call.body}
    recorded = {vendor for vendor, _ in answers} & set(PRESETS.vendors)
    errors = {vendor for vendor, failed in answers if failed} & recorded
    rows = re.findall(r"^\| (?:Recorded|Documentation).*", vendor_page.PAGE.read_text("utf-8"), re.MULTILINE)
    listed = [set(re.findall(r"`(\w+)`", row)) for row in rows]
    assert listed == [errors, recorded - errors, set(PRESETS.vendors) - recorded]


def test_a_preset_shapes_a_translated_tool_loop(start_proxy, vendor):
    proxy = start_proxy(f"""
        providers: {{p: {{vendor: mistral, base_url: "{vendor.url}/v1"}}}}
        routes: [{{model: chat, to: p}}]
    """)
    thought = {"type": "thinking", "thinking": "Hmm", "signature": ""}
    call = {"type": "tool_use", "id": "toolu_0123456789", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "1"}
    turns = [("user", "Hi"), ("assistant", [thought, call]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    proxy.anthropic().messages.create(model="chat", max_tokens=9, messages=messages)
    _, assistant, tool = vendor.requests[0].json["messages"]
    assert "reasoning_content" not in assistant
    assert len(tool["tool_call_id"]) == 9
    assert assistant["tool_calls"][0]["id"] == tool["tool_call_id"]
