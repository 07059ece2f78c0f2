"""Adapts a request to the rules that only Bedrock's Converse API has."""

from rawproxy.llm.adapt.effort import DEFAULT_MAX_TOKENS
from rawproxy.llm.adapt.target import TargetFacts
from rawproxy.llm.request import ModelRequest, Tool

NO_TOOLS = "Answer without calling a tool."


def declare_tools(request: ModelRequest, target: TargetFacts) -> None:
    """Declares tools as Converse needs: it cannot forbid calls, and refuses past calls unless a tool is declared."""
    if target.form != "bedrock":
        return
    called = dict.fromkeys(call.name for call in request.calls)
    may_call = request.tool_choice != "none" and bool(request.tools or request.server_tools)
    if not may_call:
        request.server_tools = []
        request.tools = request.tools if called else []
    if called and not request.tools:
        request.tools = [Tool(name, "No longer available.", {"type": "object", "properties": {}}) for name in called]
        request.note("tools_from_history")
    if called and not may_call:
        request.add("user", [NO_TOOLS])
        request.note("tool_choice_by_instruction")
    if any(tool.strict for tool in request.tools):
        # Converse's writer leaves `strict` out, since most models there refuse a request that has it.
        request.note("strict")
    if (request.tools or request.server_tools) and not target.traits.streams_tools:
        request.may_stream = False
        request.note("whole_answer")


def drop_settings_at_high_effort(request: ModelRequest, target: TargetFacts) -> None:
    """Drops the output limit and the sampling settings, which Nova refuses at its highest effort."""
    if target.traits.maker != "amazon" or request.effort != "high":
        return
    if request.max_tokens == min(target.traits.max_output or DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS):
        request.max_tokens = None  # The limit equals the default that we add, so its removal is not reported.
    for name in "max_tokens", "temperature", "top_p":
        if getattr(request, name) is not None:
            setattr(request, name, None)
            request.note(name)
