"""Readers of how a provider speaks: its auth, its error table and its stream's shape.

Each takes layers, lowest first (the dialect's, the preset's, the user's), and merges them key by key.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from rawproxy.config import repairs, values
from rawproxy.config.node import Node
from rawproxy.config.schema import Auth
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code
from rawproxy.llm.profile import StreamSpec

VENDOR_CODES = tuple(takewhile(lambda code: code is not Code.UNAUTHORIZED, Code))


def read_auth(layers: Sequence[Node]) -> Auth:
    auth = Auth()
    for layer in layers:
        fields = layer.fields(["header", "prefix", "query"])
        if "query" in fields:
            if len(fields) > 1:
                raise layer.error("a key goes in a `query` parameter or in a `header`; keep one")
            name = fields["query"].text()
            if not name.isascii() or not name.replace("-", "_").replace(".", "_").isidentifier():
                raise fields["query"].must_be("the name of a parameter, such as access_token")
            auth = Auth(query=name)
        if header := fields.get("header"):
            name = values.header_name(header, header.text())
            auth = Auth() if name.lower() == "authorization" else Auth(name, "")
        if prefix := fields.get("prefix"):
            auth = Auth(auth.header, values.key_prefix(prefix))
    return auth


def read_errors(layers: Sequence[Node], own_repairs: Node | None = None) -> ErrorTable:
    table = ErrorTable(rules=repairs.rules_with(own_repairs))
    for layer in layers:
        changes: dict[str, Any] = {}
        for name, node in layer.fields(["code", "message", "ok", "map", "phrases", "statuses"]).items():
            if name in ("code", "message"):
                changes[name] = None if node.value is None else values.json_path(node)
            elif name == "ok":
                changes[name] = frozenset(_code_text(item) for item in node.items())
            else:
                own = _code_map(node)
                changes[name] = own | _without(getattr(table, name), own)
        table = replace(table, **changes)
    return table


def _code_text(node: Node) -> str:
    """Reads one of a vendor's codes as text. An unquoted `True` becomes `true`, as JSON spells it."""
    text = node.text()
    return text.lower() if not node.quoted and text.lower() in ("true", "false") else text


def _code_map(node: Node) -> dict[Any, Code]:
    """Reads `map`, `phrases` or `statuses`. Each maps a vendor's code, wording or HTTP status to one of our codes."""
    codes = [code.lower() for code in VENDOR_CODES]
    found: dict[Any, Code] = {}
    for written, meaning in node.entries().items():
        key = replace(meaning, value=written, name=node.name)
        if meaning.text().lower() not in codes:
            raise meaning.must_be(f"one of {', '.join(VENDOR_CODES)}")
        found[values.integer(key, 300, 599) if node.name == "statuses" else key.text()] = Code(meaning.text().upper())
    return found


def _without(lower: dict[Any, Code], replaced: Collection[Any]) -> dict[Any, Code]:
    """Returns a lower layer's entries, less those that a higher one replaces in any letter case."""
    names = {str(key).lower() for key in replaced}
    return {key: code for key, code in lower.items() if str(key).lower() not in names}


def read_stream(layers: Sequence[Node]) -> StreamSpec:
    fields: dict[str, Node] = {}
    usage: dict[str, Node] = {}
    for layer in layers:
        fields |= layer.fields(["text", "done", "usage", "cumulative"])
        usage |= fields["usage"].fields(["input", "output"]) if "usage" in fields else {}
    if "text" not in fields:
        raise layers[-1].error("`stream` needs `text`, the path to each event's text; add it")
    done = fields["done"].fields(["event", "data", "field"]) if "done" in fields else {}
    return StreamSpec(
        text=values.json_path(fields["text"]),
        done_event=done["event"].text() if "event" in done else None,
        done_data=done["data"].text() if "data" in done else None,
        done_field=values.json_path(done["field"]) if "field" in done else None,
        usage_input=values.json_path(usage["input"]) if "input" in usage else None,
        usage_output=values.json_path(usage["output"]) if "output" in usage else None,
        cumulative="cumulative" in fields and values.boolean(fields["cumulative"]),
    )
