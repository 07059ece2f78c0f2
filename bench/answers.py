"""The client APIs, and a strict reader of a response's HTTP, SSE and JSON that shares no code with rawproxy."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import h11


class BadAnswer(Exception):
    pass


@dataclass(frozen=True)
class Api:
    path: str
    # The JSON key of the text in each channel. The load generator looks only for these keys and `end_marker`.
    text_keys: dict[str, str]
    end_marker: str
    text_of: Callable[[Any], str]  # Returns an event's text, whatever its channel.
    is_end: Callable[[Any], bool]


def _chat_text(event: Any) -> str:
    deltas = [] if event == "[DONE]" else [choice["delta"] for choice in event["choices"]]
    texts = [delta.get(name) for delta in deltas for name in ("reasoning_content", "content")]
    texts += [call["function"].get("arguments") for delta in deltas for call in delta.get("tool_calls") or ()]
    return "".join(filter(None, texts))


def _messages_text(event: Any) -> str:
    delta = event["delta"] if event["type"] == "content_block_delta" else {}
    return "".join(delta.get(name, "") for name in ("text", "thinking", "partial_json"))


APIS = {
    "chat": Api(
        "/v1/chat/completions",
        {"text": "content", "reasoning": "reasoning_content", "arguments": "arguments"},
        "[DONE]",
        _chat_text,
        lambda event: event == "[DONE]",
    ),
    "messages": Api(
        "/v1/messages",
        {"text": "text", "reasoning": "thinking", "arguments": "partial_json"},
        "message_stop",
        _messages_text,
        lambda event: event["type"] == "message_stop",
    ),
    "responses": Api(
        "/v1/responses",
        dict.fromkeys(("text", "reasoning", "arguments"), "delta"),
        "response.completed",
        lambda event: event["delta"] if event["type"].endswith(".delta") else "",
        lambda event: event["type"] == "response.completed",
    ),
    "gemini": Api(
        "/v1beta/models/rig:streamGenerateContent?alt=sse",
        dict.fromkeys(("text", "reasoning"), "text"),
        "finishReason",
        lambda event: "".join(part["text"] for part in event["candidates"][0]["content"]["parts"]),
        lambda event: "finishReason" in event["candidates"][0],
    ),
    "stream": Api(
        "/v1/stream",
        {"text": "content", "reasoning": "reasoning"},
        '"done"',
        lambda event: event["content"] + event.get("reasoning", "") if event["type"] == "delta" else "",
        lambda event: event["type"] == "done",
    ),
}


# For the APIs that are measured unstreamed: the stop reason of a whole answer, and how to find that and its text.
DOCUMENTS: dict[str, tuple[str, Callable[[Any], tuple[str, str]]]] = {
    "chat": (
        "stop",
        lambda answer: (answer["choices"][0]["finish_reason"], answer["choices"][0]["message"]["content"]),
    ),
    "messages": ("end_turn", lambda answer: (answer["stop_reason"], answer["content"][0]["text"])),
}


def http_body(response: bytes, content_type: str = "text/event-stream") -> bytes:
    """Returns the body of one complete response, which must be a 200 of this type."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="POST", target="/", headers=[("Host", "bench")]))
    parser.receive_data(response)
    parts = []
    try:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                parts.append(event.data)
            elif not isinstance(event, h11.Response):
                raise BadAnswer("the response is cut short")
            elif event.status_code != 200 or content_type.encode() not in dict(event.headers).get(b"content-type", b""):
                raise BadAnswer(f"status {event.status_code} and no {content_type}: {response[-300:]!r}")
    except h11.RemoteProtocolError as error:
        raise BadAnswer(f"bad HTTP: {error}") from None
    if parser.trailing_data[0]:
        raise BadAnswer("bytes follow the response")
    return b"".join(parts)


def _events(body: bytes) -> list[Any]:
    *blocks, rest = re.sub("\r\n?", "\n", body.decode()).split("\n\n")
    if rest.strip():
        raise BadAnswer("the last event is cut short")
    events = []
    for block in blocks:
        if lines := re.findall("^data: ?(.*)", block, re.MULTILINE):
            data = "\n".join(lines)
            events.append(data if data == "[DONE]" else json.loads(data))
    return events


def read_answer(body: bytes, api: Api) -> tuple[str, bool]:
    """Returns an event stream's text, and whether the stream ends properly."""
    try:
        events = _events(body)
        if any(api.is_end(event) for event in events[:-1]):
            raise BadAnswer("events follow the end")
        text = "".join(api.text_of(event) for event in events if not (isinstance(event, dict) and "error" in event))
        return text, bool(events) and api.is_end(events[-1])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadAnswer(f"a bad event: {error!r}") from None


def check_document(body: bytes, api_name: str, expected: str) -> None:
    proper_end, read = DOCUMENTS[api_name]
    try:
        found = read(json.loads(body))
    except (ValueError, LookupError, TypeError) as error:
        raise BadAnswer(f"a bad document: {error!r}") from None
    if found != (proper_end, expected):
        raise BadAnswer(f"the answer is not what was sent: {body[-300:]!r}")


def check_answer(body: bytes, api: Api, expected: str) -> None:
    text, ended = read_answer(body, api)
    if not ended:
        raise BadAnswer(f"no proper end: {body[-300:]!r}")
    if text != expected:
        raise BadAnswer(f"the text is not what was sent ({len(text)} characters for {len(expected)})")
