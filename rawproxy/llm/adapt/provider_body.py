"""Applies a provider's `body` setting, with which an operator sets or removes fields of every request."""

from collections.abc import Mapping
from typing import Any

from rawproxy.llm.node import Members, peek


def patched(body: Members, patch: Mapping[str, Any]) -> Members:
    """Returns a copy of the body with the patch applied. A None in the patch removes that member.

    Objects are merged, except that an object with a `type` replaces the old one.
    """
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
