"""Every recording, whole or streamed, for a client of each API that asked for either, as the SDKs read it."""

import re

import pytest

from tests.gateway.dialects.clients import CLIENTS, OWN_DIALECT, gemini
from tests.gateway.dialects.conftest import PRESETS
from tests.support import captures
from tests.support.vendor import cut_up, stream, whole

READERS = CLIENTS | {"gemini": gemini}
DIALECTS = OWN_DIALECT | {"gemini": "gemini"}
# We always ask DashScope for increments, and Ollama for a chat.
NEVER_ASKED_FOR = re.compile("cumulative|ollama-generate")
LENGTH = ("length", "max_tokens", "MAX_TOKENS", "incomplete")
CODES = {
    "anthropic/anthropic-http-400": "BAD_REQUEST",
    "anthropic/anthropic-http-401": "AUTH_FAILED",
    "anthropic/anthropic-http-404": "MODEL_NOT_FOUND",
    "dashscope/dashscope-http-401": "AUTH_FAILED",
    "gemini/google-http-400-as-event-stream": "BAD_REQUEST",
    "gemini/google-http-400-bad-key": "AUTH_FAILED",
    "gemini/google-http-404": "MODEL_NOT_FOUND",
    "gemini/google-http-429": "RATE_LIMIT",
    "ollama/ollama-http-404": "MODEL_NOT_FOUND",
    "ollama/ollama-http-500": "UPSTREAM_ERROR",
    "openai/azure-http-429": "RATE_LIMIT",
    "openai/dashscope-error-as-only-event": "BAD_REQUEST",
    "openai/dashscope-http-404": "MODEL_NOT_FOUND",
    "openai/deepseek-http-400-octet-stream": "MODEL_NOT_FOUND",
    "openai/groq-mid-stream-error": "UPSTREAM_ERROR",
    "openai/huggingface-http-401-string-error": "AUTH_FAILED",
    "openai/mistral-http-422": "BAD_REQUEST",
    "openai/mistral-http-500": "UPSTREAM_ERROR",
    "openai/openai-http-400": "MODEL_NOT_FOUND",
    "openai/openai-http-401": "AUTH_FAILED",
    "openai/openai-http-404": "MODEL_NOT_FOUND",
    "openai/openai-mid-stream-error-then-more": "BAD_REQUEST",
    "openai/openrouter-heartbeat-then-error": "BAD_REQUEST",
    "openai/openrouter-mid-stream-error": "BAD_REQUEST",
    "openai/openrouter-whole-padded-error-200": "BAD_REQUEST",
    "openai/xiaomi-http-401": "AUTH_FAILED",
    "responses/openai-http-400": "BAD_REQUEST",
    "responses/openai-http-401": "AUTH_FAILED",
    "responses/openai-mid-stream-error": "QUOTA_EXCEEDED",
}
# Tokens that a vendor counts apart from its headline figure, and that we add to it.
THOUGHTS = {
    "gemini": rb'"thoughtsTokenCount": ?(\d+)',
    "xai": rb'"completion_tokens_details":\{"reasoning_tokens":(\d+)',
}


def cases():
    for name in captures.names():
        for client, own in DIALECTS.items():
            relayed = name.startswith(f"{own}/")
            if NEVER_ASKED_FOR.search(name) or ("two-choices" in name and not relayed):
                continue
            if "integer-enums" in name and relayed:  # Google sends numbers only when asked to, and we never ask.
                continue
            yield name, client, "stream"
            if own and "-http-" not in name:
                yield name, client, "whole"
                yield from [(name, client, "smooth")] * relayed


def expected_usage(capture):
    usage = capture.expect["usage"]
    pattern = THOUGHTS.get(capture.dialect) or THOUGHTS.get(capture.vendor)
    apart = re.findall(pattern, capture.body) if pattern else None
    from_tools = re.findall(rb'"toolUsePromptTokenCount": ?(\d+)', capture.body) or [0]  # Google bills them as input
    return usage and (usage["input"] + int(from_tools[-1]), usage["output"] + int(apart[-1] if apart else 0))


@pytest.mark.parametrize(("name", "client", "mode"), list(cases()))
def test_recording(name, client, mode, vendor, proxy):
    capture = captures.load(name)
    expect, relayed = capture.expect, DIALECTS[client] == capture.dialect
    if capture.status == 200:
        vendor.plays(stream(*cut_up(capture.body, f"{name} {client} {mode}"), content_type=capture.content_type))
    else:
        vendor.plays(whole(capture.body, capture.status, capture.content_type))
    model = capture.vendor if capture.vendor in PRESETS and capture.dialect == "openai" else capture.dialect
    fields = {"n": 2} if "two-choices" in name else {}

    seen = READERS[client](proxy, f"smooth-{model}" if mode == "smooth" else model, stream=mode != "whole", **fields)

    calls = [(call["name"], call["arguments"]) for call in expect.get("tool_calls") or ()]
    if expect["error"]:
        assert seen.code == CODES[name]
        assert name == "openai/mistral-http-422" or expect["error"]["message"][:30] in seen.message
    elif client == "unified" and expect.get("refusal"):
        assert (seen.code, seen.text) == ("CONTENT_BLOCKED", "")
        assert expect["refusal"] in seen.message
    elif client == "messages" and any(arguments is None for _, arguments in calls):
        assert seen.code == "UPSTREAM_ERROR"
    elif client == "gemini" and any(arguments is None for _, arguments in calls):
        assert (seen.finish, seen.calls) == ("MALFORMED_FUNCTION_CALL", [call for call in calls if call[1]])
    else:
        assert seen.code is None, seen.message
        assert (seen.text, seen.reasoning) == (expect["text"], expect["reasoning"])
        assert (seen.refusal, seen.calls) == (expect.get("refusal") or "", calls)
        finish = "length" if expect["finish"] in LENGTH else "tool_calls" if calls else "stop"
        assert seen.finish in (finish, expect["finish"] if relayed else finish)
        if not (relayed and client == "chat"):
            assert seen.usage == expected_usage(capture)
        elif b'"x_groq":{"usage"' not in capture.body.replace(b'"id"', b'"usage"'):
            assert seen.usage == (expect["usage"] and (expect["usage"]["input"], expect["usage"]["output"]))
