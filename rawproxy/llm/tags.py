"""The ids and signatures that we hand to clients. Each must work in the next turn, whichever target that goes to."""

import hashlib
import re
import secrets
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec.structs import asdict

from rawproxy.llm.jsonio import dumps

# Every id and signature that we make contains this, so one search of a request shows whether it holds any.
MARK = "rawproxy_"
FEW_UNDERSCORES = 12
SHORT_BODY_BYTES = 4096
_ESCAPED = "toolu_x_"
_WORDS = ("type", "id", "name", "tool_use_id", "thoughtSignature")
_OBJECTS = ("input", "content", "caller", "toolCall", "toolResponse", "executableCode", "codeExecutionResult")
_RunPart = msgspec.defstruct(
    "_RunPart", [*((name, str, "") for name in _WORDS), *((name, msgspec.Raw, msgspec.Raw()) for name in _OBJECTS)]
)
_decode_pair = msgspec.json.Decoder(tuple[_RunPart, _RunPart]).decode  # type: ignore[valid-type]


def new_id(kind: str) -> str:
    return f"{kind}_{MARK}{secrets.token_hex(10)}"


def short_id(call_id: str, most: int) -> str:
    if len(call_id) <= most:
        return call_id
    return f"call_{hashlib.sha256(call_id.encode(errors='replace')).hexdigest()[:24]}"


def escape_id(call_id: str) -> str:
    """Escapes a call's id into the characters that Anthropic's API allows.

    `unescape_id` reverses the escaping, since Kimi needs its own ids back unchanged.
    """
    if re.fullmatch(r"[A-Za-z0-9_-]++", call_id):
        return call_id
    escaped = re.sub(rb"[^A-Za-z0-9_]", lambda found: b"-%02x" % found[0][0], call_id.encode(errors="replace"))
    return _ESCAPED + escaped.decode()


def unescape_id(call_id: str) -> str:
    if not call_id.startswith(_ESCAPED):
        return call_id
    return unquote(call_id.removeprefix(_ESCAPED).replace("-", "%"))


def tag_signature(kind: str, state: str, vendor: str = "") -> str:
    """Labels a vendor's opaque state, so that it only ever goes back to where it came from."""
    return f"{MARK}{kind}@{vendor}:{state}" if vendor else f"{MARK}{kind}:{state}"


def untag_signature(kind: str, signature: str | None, vendor: str = "") -> str | None:
    """Returns the state inside a signature, if it has this kind and its label names this vendor or none."""
    if signature:
        for label in tag_signature(kind, "", vendor), tag_signature(kind, ""):
            if signature.startswith(label):
                return signature[len(label) :]
    return None


def tag_tool_run(kind: str, call: Any, result: Any, vendor: str) -> str:
    """Packs a server tool's call and result into a signature.

    The vendor wants both back in the next turn, and the client's API has no other place for them.
    """
    return tag_signature(kind, dumps([call, result]).decode(), vendor)


def untag_tool_run(kind: str, signature: str | None, vendor: str) -> list[dict[str, Any]]:
    """Unpacks the call and the result. Only their top level is parsed, since a client may have put anything there."""
    state = untag_signature(kind, signature, vendor)
    try:
        parts = _decode_pair(state.encode()) if state else ()
    except (ValueError, RecursionError):
        return []
    pair = [{name: value for name, value in asdict(part).items() if value} for part in parts]
    return pair if all(pair) else []


def holds_tool_run(signature: str | None) -> bool:
    """Whether `tag_tool_run` made the signature. The kinds that are given to that function all end in `-tool`."""
    return signature is not None and signature.startswith(MARK) and re.match(r"\w++-tool[@:]", signature) is not None


def is_ours(value: Any) -> bool:
    """Returns whether this is an id or a signature that we made."""
    return isinstance(value, str) and MARK in value[:24]


def holds_mark(body: bytes) -> bool:
    """Returns whether the body contains MARK.

    Finding one byte is thirty times as quick as finding a word, so the first few underscores are checked one by one.
    """
    mark = MARK.encode()
    if len(body) < SHORT_BODY_BYTES:
        return mark in body
    end = 0
    for _ in range(FEW_UNDERSCORES):
        end = body.find(b"_", end) + 1
        if not end or body.endswith(mark, 0, end):
            return bool(end)
    return body.rfind(mark, end) >= 0  # For a word as short as MARK, `rfind` is twice as quick as `find`.
