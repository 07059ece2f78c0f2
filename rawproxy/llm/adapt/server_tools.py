"""The tools that a vendor runs itself: which a target has, which are left out, and which a route drops."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from rawproxy.llm.formats.common.description import Dialect
from rawproxy.llm.formats.gemini.proto import camel_case
from rawproxy.llm.formats.gemini.read_request import SERVER_TOOLS as GOOGLE_TOOLS
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.node import JsonNode, Members, bad_field, peek
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import ModelRequest, ServerTool, text_of
from rawproxy.llm.traits import Traits

ALL = "*"
DROP_ADVICE = "; a route can leave a server tool out with `drop`"

# Claude Code searches in a request of its own, which opens so, and shows whatever comes back as the results.
_SEARCH_REQUEST = "Perform a web search for the query:"
_LIMITS = {"allowed_domains": "Use only search results from {}.", "blocked_domains": "Use no search results from {}."}


def served_by(targets: Iterable[tuple[Mapping[str, Profile], str]], form: str) -> frozenset[str]:
    """The kinds that some target has beside a client's own tools. One in the client's form is sent whatever it asks."""
    kinds: set[str] = set()
    for profiles, model in targets:
        for name, profile in profiles.items():
            dialect = DIALECTS[name]
            is_relayed = dialect.form == form and name != "custom"
            kinds.update([ALL] if is_relayed else _kinds(dialect, profile.models.traits(model), beside_own=True))
    return frozenset(kinds)


def _kinds(dialect: Dialect, traits: Traits, beside_own: bool) -> list[str]:
    if beside_own and traits.server_tools_alone:
        return []
    return [kind for kind in dialect.server_tools if traits.server_tools is None or kind in traits.server_tools]


def with_server_tools(request: ModelRequest, dialect: Dialect, traits: Traits, served: frozenset[str]) -> ModelRequest:
    """Keeps those that the target has. One that it lacks is left out if it is merely offered and no target has it."""
    adapted = list(request.adapted)
    if any(tool.deferred for tool in request.tools):
        adapted.append("deferred_tools_offered")  # all at once, which needs no search and never changes the prefix
    if not request.server_tools:
        return replace(request, adapted=adapted)
    own_names = {tool.name for tool in request.tools}
    kinds = [kind for kind in _kinds(dialect, traits, bool(own_names)) if kind not in own_names]
    kept: dict[str, ServerTool] = {}
    for tool in request.server_tools:
        if tool.kind in kinds:
            kept[tool.kind] = tool
        elif tool.kind == "tool_search":
            continue
        elif not own_names or tool.kind == request.forced_server_tool or served & {tool.kind, ALL}:
            raise bad_field(tool.field, f"this target cannot run the server tool {tool.kind[:64]}{DROP_ADVICE}")
        else:
            adapted.append(f"{tool.kind if tool.kind in GOOGLE_TOOLS.values() else 'server_tool'}_left_out")
    forced = request.forced_server_tool if request.forced_server_tool in kept else None
    if kept.keys() == {"web_search"} and not own_names and _is_search_request(request):
        forced = "web_search"
    request = replace(request, server_tools=list(kept.values()), forced_server_tool=forced, adapted=adapted)
    if forced and not dialect.forces_server_tools:
        words = f"You must use your {forced.replace('_', ' ')} tool before you answer."
        request = request.instructed(words, "tool_choice_by_instruction")
    return _limited(request, kept["web_search"], dialect) if "web_search" in kept else request


def _is_search_request(request: ModelRequest) -> bool:
    turns = request.messages[bool(request.system()) :]
    return len(turns) == 1 and request.tool_choice != "none" and text_of(turns[0].parts).startswith(_SEARCH_REQUEST)


def _limited(request: ModelRequest, search: ServerTool, dialect: Dialect) -> ModelRequest:
    """Tells the model of the limits on a search that the dialect has no field for."""
    for name, words in _LIMITS.items():
        if (domains := getattr(search, name)) and name not in dialect.search_limits:
            request = request.instructed(words.format(", ".join(domains)), "search_domains_by_instruction")
    return request


def without_tools(fields: Members, drop: frozenset[str]) -> Members:
    """Leaves out the server tools that a route drops. Raises Refused if the request is for nothing but one of them."""
    if not drop:
        return fields
    fields = {name: value for name, value in fields.items() if name != "web_search_options" or "web_search" not in drop}
    tools = peek(fields, "tools").each()
    kept = [rest for tool in tools if (rest := _undropped(tool, drop)) is not None]
    if kept == [tool.value for tool in tools]:
        return fields
    if _needs_dropped(fields, kept, drop):
        raise bad_field("tools", "this request is for a server tool that the route drops, so it cannot be answered")
    fields["tools"] = kept
    if not kept:
        for name in "tools", "tool_choice", "parallel_tool_calls", "toolConfig", "tool_config":
            fields.pop(name, None)
    return fields


def _undropped(tool: JsonNode, drop: frozenset[str]) -> object:
    """What is left of a tool. `web_search` stands for `web_search_20250305` too, and for Google's `googleSearch`."""
    kind = tool["type"].get(str)
    if kind is None:
        members = tool.need(dict)
        rest = {name: members[name] for name in members if not _is_dropped_member(name, drop)}
        return rest if rest or not members else None
    if kind in ("function", "custom", "namespace"):
        return tool.value
    return (
        None if any(name in (kind, tool["name"].value) or kind.startswith(f"{name}_") for name in drop) else tool.value
    )


def _is_dropped_member(name: str, drop: frozenset[str]) -> bool:
    kind = GOOGLE_TOOLS.get(camel_case(name))
    return kind is not None and (kind in drop or name in drop)


def _needs_dropped(fields: Members, kept: list[object], drop: frozenset[str]) -> bool:
    choice = peek(fields, "tool_choice")
    if isinstance(choice.value, dict):
        if choice["type"].value == "tool":
            return all(JsonNode(tool)["name"].value != choice["name"].value for tool in kept)
        if _undropped(choice, drop) is None:
            return True
    if kept:
        return False
    is_forced = (choice["type"] if isinstance(choice.value, dict) else choice).value in ("required", "any")
    # Gemini CLI's search request has no words of its own, but it alone offers a search and nothing else.
    return (
        is_forced or "contents" in fields or f'"{_SEARCH_REQUEST}'.encode() in bytes(fields.get("messages", b""))[:256]
    )
