"""Decides when a request must be translated even though its target speaks the client's own API.

Many servers copy only the basics of an API: plain functions, texts, images, calls and results. Agents use much more,
such as free-text tools, namespaces and tool references. Translating the request into its own dialect expresses all of
those with the basics.
"""

from rawproxy.llm.adapt.draft import objects
from rawproxy.llm.node import Members, peek
from rawproxy.llm.request import Json
from rawproxy.llm.traits import Traits

# For each form, this gives the member that holds the turns, the paths to the blocks in those turns, and the types of
# block that every server knows.
_BASIC_BLOCKS = {
    "responses": ("input", "input.*", (None, "message", "function_call", "function_call_output", "reasoning")),
    "anthropic": (
        "messages",
        "messages.*.content.* messages.*.content.*tool_result.content.*",
        ("text", "image", "tool_use", "tool_result", "thinking"),
    ),
}
# Vendors have added many blocks of their own to chat. So there, only the blocks that some editors borrow from other
# APIs count as not basic.
_BORROWED_IN_CHAT = ("tool_use", "tool_result", "image", "input_text", "output_text", "input_image")


def is_needed(fields: Members, form: str, traits: Traits) -> bool:
    """Whether the request uses more than the basics, and a refusal has shown that the target knows only those.

    The last-resort repair (`plain_form`) also assumes that the target knows only the basics, unless the model has a
    known `maker`.
    """
    if not (traits.basic_form or ("history" in traits.plain_form and traits.maker is None)):
        return False
    tools = objects({"tools": peek(fields, "tools").value}, "tools.*")
    return not all(_is_basic_tool(tool, form, traits) for tool in tools) or _has_other_blocks(fields, form)


def _is_basic_tool(tool: Json, form: str, traits: Traits) -> bool:
    kind = tool.get("type")
    # A translation would keep a web tool, and so change nothing, unless the model is known to have no server tools.
    if str(kind).startswith("web_"):
        return traits.server_tools != ()
    if form == "openai":
        return "function" in tool
    return kind in (None, "function") or (form == "anthropic" and kind == "custom")


def _has_other_blocks(fields: Members, form: str) -> bool:
    if form == "openai":
        blocks = objects({"messages": peek(fields, "messages").value}, "messages.*.content.*")
        return any(block.get("type") in _BORROWED_IN_CHAT for block in blocks)
    if form not in _BASIC_BLOCKS:
        return False
    member, paths, basic = _BASIC_BLOCKS[form]
    blocks = objects({member: peek(fields, member).value}, paths)
    return any(block.get("type") not in basic or block.get("namespace") for block in blocks)
