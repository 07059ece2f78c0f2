"""Reads and writes JSON with msgspec.

JavaScript clients send lone surrogates, which msgspec refuses. Those fall back to Python's slower `json` module.
"""

import json
from contextvars import ContextVar
from typing import Any

import msgspec

_decode = msgspec.json.Decoder().decode
_decode_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_encode = msgspec.json.Encoder().encode
_NO_VALUE_FOLLOWS = bytes(set(range(256)) - set(b",[{"))

# JSON up to this size is parsed on the event loop unchecked, since it takes a few milliseconds at most.
LIGHT_BYTES = 16 * 1024
MAX_LIGHT_CONTAINERS = 1500  # Translating this many objects and arrays takes about 15 ms.
MAX_LIGHT_VALUES = 20_000
MAX_OUTLINED_BYTES = 1024 * 1024

# True while a job runs on the event loop. JSON with many values then raises TooHeavy, so that parsing it does not hold
# up the streams.
light_only = ContextVar("light_only", default=False)


class TooHeavy(Exception):
    """The JSON is valid, but has too many values to be worked on in the loop. It must go to the child process."""


def _check_light(data: bytes) -> None:
    """Raises TooHeavy if `light_only` is set and the JSON has too many values.

    It counts commas and opening brackets, even those inside strings, so it can only overestimate.
    """
    if len(data) > LIGHT_BYTES and light_only.get():
        marks = data.translate(None, _NO_VALUE_FOLLOWS)
        if len(marks) > MAX_LIGHT_VALUES or len(marks) - marks.count(b",") > MAX_LIGHT_CONTAINERS:
            raise TooHeavy


def loads_clean(data: bytes) -> Any:
    """Parses JSON. Raises ValueError if it is not valid, or if a string has a lone surrogate or invalid UTF-8."""
    try:
        return _decode(data)
    except RecursionError:
        raise ValueError("JSON is nested too deep") from None


def loads(data: bytes) -> Any:
    """Parses JSON, allowing lone surrogates. Raises ValueError if `data` is not JSON."""
    if len(data) > LIGHT_BYTES:
        _check_light(data)
    try:
        try:
            return _decode(data)
        except ValueError:
            return json.loads(data.decode(errors="replace"))
    except RecursionError:
        raise ValueError("JSON is nested too deep") from None


def split_object(data: bytes) -> dict[str, msgspec.Raw]:
    """Returns an object's members with their values unparsed. Raises ValueError if `data` is not a JSON object."""
    try:
        try:
            return _decode_top_level(data)
        except ValueError:
            _check_light(data)
            document = json.loads(data.decode(), parse_constant=_refuse_constant)
        if not isinstance(document, dict):
            raise ValueError("JSON is not an object")
        return {name: msgspec.Raw(dumps(value)) for name, value in document.items()}
    except RecursionError:
        raise ValueError("JSON is nested too deep") from None


def split_array(data: bytes) -> list[msgspec.Raw]:
    """Returns the items of a well-formed JSON array, unparsed."""
    _check_light(data)
    try:
        return _decode_items(data)
    except ValueError:
        return [msgspec.Raw(dumps(item)) for item in loads(data)]


def raw_object(text: str) -> msgspec.Raw:
    """Returns `text` as raw JSON, after checking without parsing that it is an object. Raises ValueError if not."""
    data = text.strip().encode(errors="backslashreplace")
    if not data.startswith(b"{"):
        raise ValueError("JSON is not an object")
    _skip(_without_surrogates(data))
    return msgspec.Raw(data)


def is_object(text: str) -> bool:
    try:
        return text.lstrip().startswith("{") and bool(_skip(text))
    except (ValueError, RecursionError):
        pass  # The only fault may be a lone surrogate, which the slower check below allows.
    try:
        return bool(raw_object(text))
    except (ValueError, RecursionError):
        return False


def outline(data: bytes, most_values: int) -> Any:
    """Parses a document. If it has over `most_values` values, its large members are left out. Raises ValueError."""
    if not has_more_values(data, most_values):
        return loads(data)
    try:
        data = _without_surrogates(data)
        if not data.lstrip().startswith(b"{"):
            return _skip(data) and []
        members = _decode_top_level(data)
    except RecursionError:
        raise ValueError("JSON is nested too deep") from None
    return {name: loads(bytes(value)) for name, value in members.items() if len(value) < MAX_OUTLINED_BYTES}


def _without_surrogates(data: bytes) -> bytes:
    """Replaces surrogate escapes, so that msgspec can check the JSON. That makes no difference to its validity."""
    return data.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0")


def has_more_values(data: bytes, most: int) -> bool:
    """Whether the JSON has over `most` values. It does not parse, which could take a hundred times the memory."""
    if len(data) <= most or len(data.translate(None, _NO_VALUE_FOLLOWS)) <= most:
        return False
    _check_light(data)
    # The commas and brackets may lie inside strings, as in a prompt with a table. So they are counted again without the
    # strings.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * most)
    return len(pieces) > 4 * most or len(b"".join(pieces[::2]).translate(None, _NO_VALUE_FOLLOWS)) > most


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_escape_strings(value))


def dig(value: Any, path: tuple[str | int, ...]) -> Any:
    """Returns the value at a path in parsed JSON, or None if there is none."""
    for step in path:
        if value is None:
            return None
        if isinstance(value, dict):
            value = value.get(step if type(step) is str else str(step))
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _escape_strings(value: Any) -> Any:
    if isinstance(value, str):
        return msgspec.Raw(json.dumps(value).encode())
    if isinstance(value, dict):
        return {name.encode(errors="replace").decode(): _escape_strings(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_strings(item) for item in value]
    return value
