"""What the readers of requests share: cache marks, what is said of tools in a history, and refusals of stored state."""

from typing import Any

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.node import MAX_NAME_CHARS, JsonNode
from rawproxy.llm.request import CacheMark, Json, Part, ServerTool, ToolResult, ToolUse, only, present

# Anthropic's and OpenAI's members for a cache mark, each with its longer `ttl`.
_MARKS = {"cache_control": "1h", "prompt_cache_breakpoint": "12h"}
_LOCATION_FIELDS = ("city", "region", "country", "timezone")
# The members of a server tool's record that would tell another model nothing.
_OPAQUE = ("type", "id", "tool_use_id", "container_id", "status", "caller", "encrypted_content", *_MARKS)


def read_mark(holder: JsonNode) -> CacheMark | None:
    if type(holder.value) is dict and holder.value.keys().isdisjoint(_MARKS):
        return None
    for name, long_ttl in _MARKS.items():
        if holder.has(name):
            return CacheMark(holder[name]["ttl"].value == long_ttl)
    return None


def marked(parts: list[Part], holder: JsonNode) -> list[Part]:
    """Returns the parts, followed by the cache mark of the object that they were read from, if it has one."""
    members = holder.need(dict)
    if "cache_control" not in members and "prompt_cache_breakpoint" not in members:
        return parts
    mark = read_mark(holder)
    return [*parts, mark] if mark else parts


def tool_call(call_id: str, holder: JsonNode, arguments: str) -> ToolUse:
    """Returns an earlier call, whose name is in `holder`. The name may be missing, which `adapt` will mend."""
    name = holder.string("name", "")
    return ToolUse(call_id, name if len(name) <= MAX_NAME_CHARS else holder["name"].name(), arguments)


def arguments_text(arguments: JsonNode) -> str:
    """Returns an earlier call's arguments as text, whether the client has them as JSON or as JSON in a string."""
    value = arguments.value
    if value is None:
        return ""
    return value if type(value) is str else dumps(value).decode()


def result(call_id: str, parts: list[Part], is_error: bool = False) -> list[Part]:
    """Returns a tool's result. A cache mark inside it is moved after it, where every vendor accepts one."""
    marks = only(CacheMark, parts) if len(parts) > 1 else None
    if not marks:
        return [ToolResult(call_id, parts, is_error)]
    return [ToolResult(call_id, [part for part in parts if not isinstance(part, CacheMark)], is_error), marks[-1]]


def message_content(message: JsonNode, role: str) -> JsonNode:
    """Returns a message's `content`. Raises Refused if a user or system message has no such member at all.

    A missing member is probably a typo, whereas agents often leave the content empty, which `adapt` mends.
    """
    content = message["content"]
    if content.value is None and role in ("user", "system") and "content" not in message.value:
        raise content.bad("is required")
    return content


def tools_found(names: list[str]) -> str:
    return f"These tools are now available: {', '.join(names)}." if names else "No tools were found."


def tool_withdrawn(name: str) -> str:
    return f"The tool {name} is no longer available."


def record_text(record: JsonNode) -> str:
    """Returns a vendor's record of a tool that it ran as text, since no other vendor accepts the record itself."""
    kind = record.string("type")
    return f"<{kind}>{dumps(_legible(record.value)).decode()}</{kind}>"


def _legible(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _legible(each) for name, each in value.items() if name not in _OPAQUE and each is not None}
    return [_legible(each) for each in value] if isinstance(value, list) else value


def web_tool(kind: str, spec: JsonNode, domains: JsonNode, location: JsonNode) -> ServerTool:
    whereabouts: Json = present(**{name: location[name].get(str) for name in _LOCATION_FIELDS})
    return ServerTool(
        kind,
        spec.path,
        allowed_domains=strings(domains["allowed_domains"]) or None,
        blocked_domains=strings(domains["blocked_domains"]) or None,
        location=whereabouts or None,
        max_uses=spec["max_uses"].get(int),
        context_size=spec["search_context_size"].get(str),
    )


def strings(node: JsonNode) -> list[str]:
    return [each.need(str) for each in node.each()]


def stored(node: JsonNode, what: str) -> Refused:
    return node.bad(f"cannot be translated, since only the vendor that made this {what} can resolve it")


def refuse_stored(holder: JsonNode, **members: str) -> None:
    """Refuses members that name something which a vendor keeps. Each keyword maps a member to that thing's name."""
    for name, what in members.items():
        if holder[name].value:
            raise stored(holder[name], what)


def unknown(node: JsonNode, kind: str) -> Refused:
    return node.untranslatable(f" (its type is {kind[:64]})")
