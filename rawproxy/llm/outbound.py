"""A request as one target is to get it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from rawproxy.llm.node import Members, peek
from rawproxy.llm.request import Expected
from rawproxy.llm.stream.codec import Decoder


class Outbound(Struct):
    dialect: str
    path: str  # after the base URL's own
    headers: list[tuple[str, str]]
    body: bytes
    same_dialect: bool
    decoder: Decoder | None  # None where the answer is one document that passes unchanged
    expected: Expected | None = None  # where it was translated
    adapted: list[str] = field(default_factory=list)  # the decoder may add to these as it reads the answer


def patched(body: Members, patch: Mapping[str, Any]) -> Members:
    """A provider's `body` over a request. Objects merge, but one with a `type` is a whole of its own."""
    body = dict(body)
    for name, value in patch.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, Mapping) and "type" not in value:
            old = peek(body, name).value
            body[name] = patched(old if isinstance(old, dict) else {}, value)
        else:
            body[name] = value
    return body
