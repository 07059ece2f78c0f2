"""The tools that a vendor runs itself: which a target has, which are left out, and which a route drops."""

from collections.abc import Iterable, Mapping

from rawproxy.llm.adapt.target import TargetFacts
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

# Claude Code searches with a separate request that opens with these words. It shows any answer as search results, so
# such a request must force a real search.
_SEARCH_REQUEST = "Perform a web search for the query:"
_LIMITS = {"allowed_domains": "Use only search results from {}.", "blocked_domains": "Use no search results from {}."}


def served_by(targets: Iterable[tuple[Mapping[str, Profile], str]], form: str) -> frozenset[str]:
    """Returns the server tools that any of the targets can run beside a client's own tools.

    A target of the client's own form counts as having them all, since it gets the request as it is.
    """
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


def force_lone_server_tool(request: ModelRequest, target: TargetFacts) -> None:
    """Turns `tool_choice: required` into a demand for the first server tool, if the client has no tools of its own."""
    if request.tool_choice != "required" or request.tools:
        return
    if not request.server_tools:
        raise bad_field("tool_choice", "asks for a tool, but there are none")
    request.tool_choice = None
    request.forced_server_tool = request.server_tools[0].kind


def keep_server_tools(request: ModelRequest, target: TargetFacts) -> None:
    """Keeps the server tools that the target has, and tells the model in words what the dialect has no field for."""
    if any(tool.deferred for tool in request.tools):
        # Deferred tools are offered to the model like any other, so no tool search is needed.
        request.note("deferred_tools_offered")
    if not request.server_tools:
        return
    kept = _runnable(request, target)
    request.server_tools = list(kept.values())
    if request.forced_server_tool not in kept:
        request.forced_server_tool = None
    if kept.keys() == {"web_search"} and not request.tools and _is_search_request(request):
        request.forced_server_tool = "web_search"
    if request.forced_server_tool and not target.dialect.forces_server_tools:
        words = f"You must use your {request.forced_server_tool.replace('_', ' ')} tool before you answer."
        request.instruct(words, "tool_choice_by_instruction")
    for name, words in _LIMITS.items():
        domains = getattr(kept.get("web_search"), name, None)
        if domains and name not in target.dialect.search_limits:
            request.instruct(words.format(", ".join(domains)), "search_domains_by_instruction")


def _runnable(request: ModelRequest, target: TargetFacts) -> dict[str, ServerTool]:
    """Returns the requested server tools that the target can run, by kind.

    A tool that the target lacks is left out if it is merely offered beside the client's own tools, and no target of the
    route has it. A missing `tool_search` is always left out. Any other missing tool raises Refused.
    """
    own_names = {tool.name for tool in request.tools}
    kinds = [kind for kind in _kinds(target.dialect, target.traits, bool(own_names)) if kind not in own_names]
    kept: dict[str, ServerTool] = {}
    for tool in request.server_tools:
        if tool.kind in kinds:
            kept[tool.kind] = tool
        elif tool.kind == "tool_search":
            continue
        elif not own_names or tool.kind == request.forced_server_tool or target.served & {tool.kind, ALL}:
            raise bad_field(tool.field, f"this target cannot run the server tool {tool.kind[:64]}{DROP_ADVICE}")
        else:
            request.note(f"{tool.kind if tool.kind in GOOGLE_TOOLS.values() else 'server_tool'}_left_out")
    return kept


def _is_search_request(request: ModelRequest) -> bool:
    turns = request.turns()
    return len(turns) == 1 and request.tool_choice != "none" and text_of(turns[0].parts).startswith(_SEARCH_REQUEST)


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
    """Returns a tool without its dropped parts, or None if nothing is left.

    Dropping `web_search` also drops `web_search_20250305`, and Google's `googleSearch`.
    """
    kind = tool["type"].get(str)
    if kind is None:
        members = tool.need(dict)
        rest = {name: members[name] for name in members if not _is_dropped_member(name, drop)}
        return rest if rest or not members else None
    if kind in ("function", "custom", "namespace"):
        return tool.value
    is_dropped = any(name in (kind, tool["name"].value) or kind.startswith(f"{name}_") for name in drop)
    return None if is_dropped else tool.value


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
    is_claude_codes_search = f'"{_SEARCH_REQUEST}'.encode() in bytes(fields.get("messages", b""))[:256]
    # Any Gemini request (one with `contents`) that has no tools left counts as a search. Gemini CLI's search request
    # has no fixed wording, but it is the only one that offers a search and no other tool.
    return is_forced or is_claude_codes_search or "contents" in fields
