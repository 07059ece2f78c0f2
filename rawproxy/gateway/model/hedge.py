"""Which requests may be hedged, that is, sent a second time while the first attempt is still silent."""

from typing import Any

from rawproxy.llm.adapt.server_tools import without_tools
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import split_object
from rawproxy.llm.node import peek

_ASK_THE_VENDOR_TO_ACT = ("web_search_options", "enable_search", "mcp_servers")


def may_hedge(call: Call) -> bool:
    return call.stream and not call.pinned


def has_server_tools(body: bytes, drop: frozenset[str]) -> bool:
    """Returns whether the request asks the vendor to act, as by searching the web. That must not happen twice."""
    try:
        fields = without_tools(split_object(body), drop)
        tools = [tool.need(dict) for tool in peek(fields, "tools").each()]
        if any(peek(fields, name).value not in (None, False, []) for name in _ASK_THE_VENDOR_TO_ACT):
            return True
    except Refused:
        return True  # A request that we cannot read is assumed to have such tools.
    return not all(map(_is_run_by_client, tools))


def _is_run_by_client(tool: dict[str, Any]) -> bool:
    if "type" in tool:
        return tool["type"] in ("function", "custom", "namespace")
    return "name" in tool or tool.keys() <= {"function", "functionDeclarations", "function_declarations"}
