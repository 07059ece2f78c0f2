"""Identifies the conversation that a request belongs to, by a number that all its turns share."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from msgspec import Raw, json

from rawproxy.llm.jsonio import loads, split_object
from rawproxy.routing.rendezvous import digest

SESSION_HEADERS = (
    "x-claude-code-session-id",
    "session-id",  # Codex
    "session_id",  # Codex, in older versions
    "x-session-affinity",  # opencode, Crush and pi
    "x-session-id",
    "x-conversation-id",
)
SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
HISTORY_FIELDS = ("messages", "input", "contents")
OPENING_ROLES = ("system", "developer", "user")
# Claude Code starts its system prompt with this line. The line changes in each turn, so it is left out of the hash.
BILLING_LINE = "x-anthropic-billing-header"
MAX_MESSAGES = 16
MAX_PARTS = 16
SAMPLE_CHARS = 2048  # Only a text's length, and this many characters from each of its ends, are hashed.

_split_array = json.Decoder(list[Raw]).decode


def conversation_of(headers: Mapping[str, str], body: bytes) -> int | None:
    """Returns the conversation's number, or None if nothing links the request to others. `body` is a JSON object."""
    for name in SESSION_HEADERS:
        if session := headers.get(name):
            return digest(session.encode())
    fields = split_object(body)
    if cache_key := bytes(fields.get("prompt_cache_key", b"")).removeprefix(b"null").strip(b'"'):
        return digest(cache_key)
    try:
        opening = [text for name in HISTORY_FIELDS if name in fields for text in _opening(fields[name])]
        system = [text for name in SYSTEM_FIELDS if name in fields for text in _texts(loads(bytes(fields[name])))]
    except (ValueError, RecursionError):
        return None  # The request is malformed, which the code that parses it later will report.
    return digest(*system, *opening) if opening else None


def _opening(history: Raw) -> Iterator[bytes]:
    """Yields all the text that came before the model first spoke.

    The first message alone would not do, since agents open all their conversations with the same one.
    """
    for message in islice(_messages(history), MAX_MESSAGES):
        if not isinstance(message, dict) or message.get("role", "parts" in message and "user") not in OPENING_ROLES:
            return
        yield from _texts(message)


def _messages(history: Raw) -> Iterable[Any]:
    """Returns the messages, parsed lazily, since only the first few are wanted."""
    try:
        return (loads(bytes(item)) for item in _split_array(history))
    except ValueError:  # The history is not an array, or it holds a lone surrogate.
        value = loads(bytes(history))
        return value if isinstance(value, list) else [{"role": "user", "content": value}]


def _texts(value: Any) -> Iterator[bytes]:
    """Yields samples of a message's text. Its structure is ignored, since cache marks change that between turns."""
    if isinstance(value, dict):
        value = value.get("content") or value.get("parts")
    for part in value[:MAX_PARTS] if isinstance(value, list) else [value]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str) and not text.startswith(BILLING_LINE):
            yield f"{len(text)} {text[:SAMPLE_CHARS]}{text[-SAMPLE_CHARS:]}".encode(errors="replace")
