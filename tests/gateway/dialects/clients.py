"""Each endpoint as an application sees it: through the official SDK and its stream accumulator, into one `Seen`."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
from google.genai.errors import APIError
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.support.harness import HELLO, events

TIMEOUT_S = 150  # a real model on a busy machine
FINISHES = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


@dataclass
class Seen:
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    finish: str | None = None
    usage: tuple | None = None
    code: str | None = None
    message: str = ""
    final: object = None  # the SDK's own object


def parsed(arguments):
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return None


def unified(proxy, model, stream=True, **fields):
    seen, all_events = Seen(), list(events(proxy.stream(model, **fields)))
    *deltas, last = all_events
    for delta in deltas:
        assert delta["type"] == "delta"
        assert sum(bool(delta.get(name)) for name in ("content", "reasoning", "tool_call")) == 1
        seen.text += delta["content"]
        seen.reasoning += delta.get("reasoning", "")
        if call := delta.get("tool_call"):
            assert call["id"]
            seen.calls.append((call["name"], parsed(call["arguments"])))
    if last["type"] == "error":
        seen.code, seen.message = last["code"], last["content"]
    else:
        seen.finish, seen.usage = last["finish"], last["usage"] and (last["usage"]["input"], last["usage"]["output"])
    seen.final = all_events
    return seen


def chat(proxy, model, stream=True, **fields):
    fields = {"model": model, "messages": HELLO, **fields}
    with proxy.openai(timeout=TIMEOUT_S) as client:
        try:
            if stream:
                with client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as answer:
                    final = answer.until_done().current_completion_snapshot
            else:
                final = client.chat.completions.create(**fields)
                ChatCompletion.model_validate(final.to_dict())
        except openai.APIError as error:
            assert error.body, error
            return failed(error.body)
    choice = final.choices[0]
    message, extra = choice.message, choice.message.model_extra
    assert message.role == "assistant"
    assert all(call.id and call.type for call in message.tool_calls or ())
    return Seen(
        message.content or "",
        extra.get("reasoning_content") or extra.get("reasoning") or "",
        message.refusal or "",
        [(call.function.name, parsed(call.function.arguments)) for call in message.tool_calls or ()],
        choice.finish_reason,
        final.usage and (final.usage.prompt_tokens, final.usage.completion_tokens),
        final=final,
    )


def messages(proxy, model, stream=True, **fields):
    fields = {"model": model, "max_tokens": 4000, "messages": HELLO, **fields}
    with proxy.anthropic(timeout=TIMEOUT_S) as client:
        try:
            if stream:
                with client.messages.stream(**fields) as answer:
                    final = answer.get_final_message()
            else:
                final = client.messages.create(**fields)
                anthropic.types.Message.model_validate(final.to_dict())
        except anthropic.APIStatusError as error:
            return failed(error.body["error"])
    usage = final.usage
    tokens_in = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    text = "".join(block.text for block in final.content if block.type == "text")
    refused = final.stop_reason == "refusal"
    return Seen(
        "" if refused else text,
        "".join(block.thinking for block in final.content if block.type == "thinking"),
        text if refused else "",
        [(block.name, block.input) for block in final.content if block.type == "tool_use"],
        "stop" if refused else FINISHES[final.stop_reason],
        (tokens_in, usage.output_tokens) if tokens_in or usage.output_tokens else None,
        final=final,
    )


def responses(proxy, model, stream=True, **fields):
    fields = {"model": model, "input": "Hello", **fields}
    with proxy.openai(timeout=TIMEOUT_S) as client:
        try:
            if stream:
                with client.responses.stream(**fields) as answer:
                    all_events = list(answer)
                final = all_events[-1].response
                deltas = [event.delta for event in all_events if event.type == "response.output_text.delta"]
                assert "".join(deltas) == final.output_text
            else:
                final = client.responses.create(**fields)
        except openai.APIError as error:
            assert error.body, error
            return failed(error.body)
    if "rawproxy" in final.id and not stream:
        Response.model_validate(final.to_dict())
    thoughts = [part for item in final.output if item.type == "reasoning" for part in item.content or item.summary]
    parts = [part for item in final.output if item.type == "message" for part in item.content]
    calls = [(item.name, parsed(item.arguments)) for item in final.output if item.type == "function_call"]
    return Seen(
        final.output_text,
        "".join(part.text for part in thoughts),
        "".join(part.refusal for part in parts if part.type == "refusal"),
        calls,
        "length" if final.status == "incomplete" else "tool_calls" if calls else "stop",
        final.usage and (final.usage.input_tokens, final.usage.output_tokens),
        final=final,
    )


def gemini(proxy, model, stream=True, contents="Hello", **config):
    fields = {"model": model, "contents": contents, "config": {"thinking_config": {"include_thoughts": True}, **config}}
    with proxy.gemini() as client:
        try:
            models = client.models
            chunks = list(models.generate_content_stream(**fields)) if stream else [models.generate_content(**fields)]
        except APIError as error:
            assert error.status
            return Seen(code=error.details["error"]["gateway_code"], message=error.message)
    parts = [part for chunk in chunks for part in chunk.parts or ()]
    calls = [(part.function_call.name, part.function_call.args) for part in parts if part.function_call]
    reason, usage = chunks[-1].candidates[0].finish_reason.name, chunks[-1].usage_metadata
    text = "".join(part.text or "" for part in parts if not part.thought)
    return Seen(
        "" if reason == "SAFETY" else text,
        "".join(part.text or "" for part in parts if part.thought),
        text if reason == "SAFETY" else "",
        calls,
        {"STOP": "tool_calls" if calls else "stop", "SAFETY": "stop", "MAX_TOKENS": "length"}.get(reason, reason),
        usage
        and (
            usage.prompt_token_count + (usage.tool_use_prompt_token_count or 0),
            (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
        ),
        final=chunks,
    )


def failed(error):
    assert error["type"]
    return Seen(code=error["gateway_code"], message=error["message"])


CLIENTS = {"unified": unified, "chat": chat, "messages": messages, "responses": responses}
OWN_DIALECT = {"unified": None, "chat": "openai", "messages": "anthropic", "responses": "responses"}
