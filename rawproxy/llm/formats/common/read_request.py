"""What the readers of requests share: cache marks, what is said of tools in a history, and refusals of stored state."""

from typing import Any

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.node import JsonNode
from rawproxy.llm.request import CacheMark, Json, Part, ServerTool, ToolResult, only, present

_MARKS = {"cache_control": "1h", "prompt_cache_breakpoint": "12h"}  # Anthropic's and OpenAI's, with their long `ttl`
_PLACE = ("city", "region", "country", "timezone")
_OPAQUE = ("type", "id", "tool_use_id", "container_id", "status", "caller", "encrypted_content", *_MARKS)


def read_mark(holder: JsonNode) -> CacheMark | None:
    for name, long_ttl in _MARKS.items():
        if holder.has(name):
            return CacheMark(holder[name]["ttl"].value == long_ttl)
    return None


def marked(parts: list[Part], holder: JsonNode) -> list[Part]:
    if _MARKS.keys().isdisjoint(holder.need(dict)):
        return parts
    mark = read_mark(holder)
    return [*parts, mark] if mark else parts


def result(call_id: JsonNode, parts: list[Part], is_error: bool = False, own_id: str = "") -> list[Part]:
    """A tool's result. A mark inside it goes behind it, which is where every vendor takes one."""
    marks = only(CacheMark, parts) if len(parts) > 1 else []
    if marks:
        parts = [part for part in parts if not isinstance(part, CacheMark)]
    return [ToolResult(own_id or call_id.need(str), parts, call_id.path, is_error), *marks[-1:]]


def tools_found(names: list[str]) -> str:
    return f"These tools are now available: {', '.join(names)}." if names else "No tools were found."


def tool_withdrawn(name: str) -> str:
    return f"The tool {name} is no longer available."


def record_text(record: JsonNode) -> str:
    """A vendor's record of a tool that it ran, as text, since no other vendor takes it as it is."""
    kind = record.string("type")
    return f"<{kind}>{dumps(_legible(record.value)).decode()}</{kind}>"


def _legible(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _legible(each) for name, each in value.items() if name not in _OPAQUE and each is not None}
    return [_legible(each) for each in value] if isinstance(value, list) else value


def web_tool(kind: str, spec: JsonNode, domains: JsonNode, location: JsonNode) -> ServerTool:
    place: Json = present(**{name: location[name].get(str) for name in _PLACE})
    return ServerTool(
        kind,
        spec.path,
        allowed_domains=strings(domains["allowed_domains"]) or None,
        blocked_domains=strings(domains["blocked_domains"]) or None,
        location=place or None,
        max_uses=spec["max_uses"].get(int),
        context_size=spec["search_context_size"].get(str),
    )


def strings(node: JsonNode) -> list[str]:
    return [each.need(str) for each in node.each()]


def stored(node: JsonNode, what: str, advice: str = "") -> Refused:
    return node.bad(f"cannot be translated, since only the vendor that made this {what} can resolve it{advice}")


def refuse_stored(holder: JsonNode, **members: str) -> None:
    """Each of `members` would name something that a vendor keeps, and its value says what."""
    for name, what in members.items():
        if holder[name].value:
            raise stored(holder[name], what)


def unknown(node: JsonNode, kind: str) -> Refused:
    return node.untranslatable(f" (its type is {kind[:64]})")
