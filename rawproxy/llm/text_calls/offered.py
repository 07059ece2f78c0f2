"""Finds the tools that a request lets the model call."""

import re
from collections.abc import Mapping
from typing import Any

from rawproxy.llm.adapt.draft import objects
from rawproxy.llm.formats.common.layout import Layout
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import Json

# The tools that a request offers, by name. Each has its parameters, and whether each of those takes a string.
Offered = Mapping[str, Mapping[str, bool]]


def offered_in(body: Json, layout: Layout) -> Offered:
    """Returns the tools that the model may call, and for each parameter whether it takes a string.

    The result is kept for the whole stream, so the schemas themselves are left out.
    """
    if body.get("tool_choice") == "none":
        return {}
    # A chat request may narrow its tools down to one, or to a list.
    named = objects(body, "tool_choice.function tool_choice.allowed_tools.tools.*.function")
    allowed = [each.get("name") for each in named]
    offered = {}
    for tool in objects(body, layout.tools):
        name = tool.get("name")
        if isinstance(name, str) and (not allowed or name in allowed):
            properties = dig(objects(tool, layout.schema), (0, "properties"))
            specs = properties if isinstance(properties, dict) else {}
            offered[name] = {parameter: _takes_string(spec) for parameter, spec in specs.items()}
    return offered


def offered_name(name: str, offered: Offered) -> str:
    """Returns the name of the offered tool that `name` must have meant, or `name` itself if no single tool fits.

    Open models get the letter case wrong, and their servers leave bits of markup on a name, as in `functions.read:0`.
    """
    if name in offered:
        return name
    bare = re.sub(r"^functions[./]|:\d+$", "", name.partition("<")[0].strip())
    if bare in offered:
        return bare
    alike = [each for each in offered if each.lower() == bare.lower()]
    return alike[0] if len(alike) == 1 else name


def _takes_string(spec: Any) -> bool:
    if not isinstance(spec, dict):
        return False
    kinds = spec.get("type")
    if kinds == "string" or (isinstance(kinds, list) and "string" in kinds):
        return True
    members = [each for name in ("enum", "anyOf", "oneOf") if isinstance(spec.get(name), list) for each in spec[name]]
    return any(isinstance(each, str) or _takes_string(each) for each in members)
