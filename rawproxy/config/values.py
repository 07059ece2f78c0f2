"""Readers of plain values: numbers with units, switches, JSON, and the text that goes into a request's head."""

import math
import re
from typing import Any

from rawproxy.config import pitfalls
from rawproxy.config.node import Node
from rawproxy.config.schema import KIB, MIB
from rawproxy.llm.events import JsonPath

GIB = 1024 * MIB
DAY = 24 * 3600
MAX_SECRET = 16 * KIB

_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), DAY),
}
_BYTES = {"": 1, "k": KIB, "m": MIB, "g": GIB}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,15})?|\.[0-9]{1,15}"
_ON = ("true", "yes", "on")
_OFF = ("false", "no", "off")

# A config may not set these headers. They frame the message or belong to one hop, so a configured value could only
# break the exchange.
_RESERVED_HEADERS = (
    "connection",
    "content-length",
    "expect",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
)
_SECRET_NAME = re.compile("auth|key|token|secret|pass|cookie|sig|credential", re.IGNORECASE)


def duration(node: Node, least: float = 0.001, most: float = 7 * DAY) -> float:
    text = "".join(node.text().lower().split())
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = re.findall(f"({_NUMBER})([a-z]+)", text[:100])
    if "".join(map("".join, parts)) != text or any(unit not in _SECONDS for _, unit in parts):
        raise node.must_be("a positive time, such as 50ms, 1.5s or 10m")
    seconds = round(sum(float(number) * _SECONDS[unit] for number, unit in parts), 9)
    if not least <= seconds <= most:
        raise node.must_be(f"from {show_duration(least)} to {show_duration(most)} (a bare number is seconds)")
    return seconds


def show_duration(seconds: float) -> str:
    for unit in ("d", "h", "m"):
        if seconds > 60 and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:g}{unit}"
    return f"{seconds * 1000:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"


def size(node: Node, least: int, most: int) -> int:
    """Returns a number of bytes. As in nginx, k, m and g are powers of 1024 however they are spelled."""
    match = re.fullmatch(rf"({_NUMBER}) *(?:([kmg])i?)?(?:b|bytes)?", node.text().lower())
    if not match:
        raise node.must_be("a positive size, such as 64KiB or 32MiB")
    count = int(float(match[1]) * _BYTES[match[2] or ""])
    if not least <= count <= most:
        raise node.must_be(f"from {show_size(least)} to {show_size(most)} (a bare number is bytes)")
    return count


def show_size(count: int) -> str:
    unit = next(unit for unit in "gmk" if count % _BYTES[unit] == 0 or unit == "k")
    return f"{count // _BYTES[unit]}{unit.upper()}iB" if count % KIB == 0 else f"{count}B"


def integer(node: Node, least: int = 1, most: int = 10**15) -> int:
    text = node.text()
    if re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}(?:[_, ][0-9]{3}){1,5}", text):
        number = int(re.sub(r"\D", "", text))
        if least <= number <= most:
            return number
    raise node.must_be(f"a whole number from {least} to {most:_}")


def boolean(node: Node) -> bool:
    word = node.text().lower()
    if word not in _ON + _OFF:
        raise node.must_be("true or false")
    return word in _ON


def name_in_list(node: Node) -> str:
    """Reads a name, and refuses one with a comma. YAML reads `a, b` as one name, which would match nothing."""
    if "," in node.text():
        raise node.must_be("one name, or several in brackets, as in [a, b]")
    return node.text()


def is_off(node: Node) -> bool:
    return isinstance(node.value, str) and node.text().lower() in (*_OFF, "none")


def json_path(node: Node) -> JsonPath:
    """Reads a path such as `choices.0.text`. JSONPath's `$.choices[0].text` means the same."""
    steps = re.sub(r"\[([0-9]+)\]", r".\1", node.text()).removeprefix("$").removeprefix(".").split(".")
    if not all(steps) or re.search(r"[\[\]*]", "".join(steps)):
        raise node.must_be("a dotted path, such as output.choices.0.text")
    return tuple(int(step) if re.fullmatch("[0-9]{1,9}", step) else step for step in steps)


def json_value(node: Node) -> Any:
    """Returns the node as a JSON value. Text becomes a number or a boolean only if JSON would read it so.

    So `off` and `007` stay text, unlike in YAML.
    """
    if isinstance(node.value, dict):
        return {name: json_value(each) for name, each in node.value.items()}
    if isinstance(node.value, list):
        return [json_value(each) for each in node.value]
    if node.value is None:
        return None
    text = node.raw_text()
    if node.quoted:
        return text
    if re.fullmatch(r"-?(?:0|[1-9][0-9]{0,18})", text):
        return int(text)
    if re.fullmatch(r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", text):
        if not math.isfinite(float(text)):
            raise node.must_be("a number that JSON can hold")
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def header_name(node: Node, name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
        raise node.error("a header's name may hold only letters, digits and marks such as `-`; write `Name: value`")
    if name.lower() in _RESERVED_HEADERS:
        raise node.error(f"rawproxy sets the {name} header itself; remove it")
    return name


def header_text(node: Node, text: str) -> str:
    if not re.fullmatch(r"[ -~]*", text):
        raise node.must_be("one line of plain ASCII, since it goes in a header")
    return text


def headers(*layers: Node) -> dict[str, str]:
    """Merges layers of headers. A later layer replaces an earlier one's header, in any letter case.

    A header that is null gets an empty value.
    """
    found: dict[str, tuple[str, str]] = {}
    for layer in layers:
        seen = set()
        for name, node in layer.entries().items():
            key = header_name(node, name).lower()
            if key in seen:
                raise node.error(f"the {name} header is set twice; keep one")
            seen.add(key)
            found[key] = name, _header_from_file(node) if node.is_mapping else _inline_header(node, name)
    return dict(found.values())


def _inline_header(node: Node, name: str) -> str:
    text = "" if node.value is None else header_text(node, node.raw_text().strip())
    note_if_secret(node, name, text)
    if text and _SECRET_NAME.search(name):
        pitfalls.warn_of_secret(node, text.rpartition(" ")[2])
    return text


def _header_from_file(node: Node) -> str:
    """Reads a header's value from a file. It is treated as a secret, whatever the header's name."""
    fields = node.fields(["file", "prefix"], required=["file"])
    text = _file_text(fields["file"])
    if not re.fullmatch(f"[ -~]{{1,{MAX_SECRET}}}", text):
        raise node.error(f"the file in {node.subject} must hold the header's value alone: one line of plain ASCII")
    pitfalls.warn_of_secret(node, text)
    value = (key_prefix(fields["prefix"]) if "prefix" in fields else "") + text
    _note_secret(node, value)
    return value


def key_prefix(node: Node) -> str:
    """Reads the text that goes before a key in a header.

    YAML drops the space after an unquoted word such as `Token`, so a space is added after a final letter or digit.
    """
    text = header_text(node, "" if node.value is None else node.raw_text()).lstrip()
    return f"{text} " if text[-1:].isalnum() else text


def _file_text(node: Node) -> str:
    return node.read().decode("utf-8-sig", errors="replace").strip()


def note_if_secret(node: Node, name: str, value: str) -> None:
    """Marks a header's or a query parameter's value for redaction, if its name suggests a credential."""
    if _SECRET_NAME.search(name):
        _note_secret(node, value)


def _note_secret(node: Node, value: str) -> None:
    """Marks a value and its last word for redaction. Short ones are left out, as hiding them would garble messages."""
    node.source.secrets.update(text for text in (value, value.rpartition(" ")[2]) if len(text) >= 8)


def secret(node: Node) -> str:
    """Reads a key or token, written in place or as {file: PATH}. It is empty if a variable in it is unset."""
    written = secret_origin(node)
    if written.value is None or written.unset_variables():
        return ""
    text = _file_text(written) if node.is_mapping else node.raw_text().strip()
    if re.fullmatch(r"(?:\$|os\.environ/)[A-Z_][A-Z0-9_]*", text):
        raise node.error(f'a variable in {node.subject} needs braces; write "${{NAME}}"')
    if "," in text:
        node.warn(f"a value in {node.subject} has a comma, and is used whole; write several as [a, b]")
    if len(text) > MAX_SECRET or not re.fullmatch(r"[!-~]*", text):
        holder = f"the file in {node.subject}" if node.is_mapping else f"each value in {node.subject}"
        raise node.error(f"{holder} must be one key alone, in plain ASCII: no `Bearer`, spaces or second line")
    if text:
        pitfalls.warn_of_secret(node, text)
        node.source.secrets.add(text)
    return text


def secret_origin(node: Node) -> Node:
    return node.fields(["file"], required=["file"])["file"] if node.is_mapping else node


def how_to_fill(node: Node) -> str:
    """Names the variable, file or line that the user must fill in, for a secret that came out empty."""
    written = secret_origin(node)
    if names := written.unset_variables():
        return " and ".join(names)
    return f"the key in {written.text()}" if node.is_mapping and written.value else f"the key at {node.place}"
