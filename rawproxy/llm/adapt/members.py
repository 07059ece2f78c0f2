"""Fits the members of turns and tools that say nothing to the model, but that a strict server refuses or insists on.

Clients send an answer back as they got it, with whatever its vendor or their own SDK has added: `index`, `annotations`,
`provider_specific_fields` and so on. No fixed list could keep up with these, so the name of the member to remove is
taken from the vendor's refusal.
"""

from rawproxy.llm.adapt.draft import Draft, objects

# The paths of the objects that may have extra members, in any form of body. Server tools are left alone.
_TURNS = "messages.* input.* contents.*"
_PARTS = (
    "messages.*.content.* messages.*.content.*.content.* messages.*.tool_calls.* messages.*.tool_calls.*.function "
    "input.*.content.* contents.*.parts.* contents.*.parts.*.functionCall contents.*.parts.*.functionResponse "
    "system.* tools.*function"
)
# SDKs and gateways add these to an answer, and clients send them back. No request needs one.
_ANSWER_ONLY = ("annotations", "finish_reason", "index", "logprobs", "parsed", "parsed_arguments")
_BASIC_TYPES = (
    *(None, "message", "text", "input_text", "output_text", "reasoning"),
    *("function", "function_call", "function_call_output", "tool_use", "tool_result"),
)
_ITEMS_WITH_OPTIONAL_ID = ("message", "function_call", "custom_tool_call", "function_call_output")


def drop_extra_members(draft: Draft) -> None:
    """Removes the members that the vendor has refused. A `name` or an `id` is removed only where it is optional."""
    for name in draft.traits.extra_members:
        if name == "name":
            holders = [turn for turn in draft.each(_TURNS) if turn.get("role") not in (None, "function")]
        elif name == "id":
            holders = draft.each("messages.* contents.*.parts.*.functionCall contents.*.parts.*.functionResponse")
        else:
            holders = draft.each(f"{_TURNS} {_PARTS}") + draft.tools()
        for holder in holders:
            if name in holder:
                del holder[name]
                draft.note("extra_members")


def drop_void_members(draft: Draft) -> None:
    """Drops null members from turns and their parts.

    In chat, it also drops the members that only answers have, and sets blank content beside tool calls to null.
    """
    is_chat = draft.form == "openai"
    for holder in draft.each(f"{_TURNS} {_PARTS}"):
        if holder.get("type") not in _BASIC_TYPES:
            continue  # Other types, such as a server tool's record, may have members that are required even when null.
        void = [name for name, value in holder.items() if value is None or (is_chat and name in _ANSWER_ONLY)]
        for name in set(void) - {"content"}:
            del holder[name]
            draft.note("extra_members")
    for turn in draft.turns() if is_chat else ():
        content = turn.get("content")
        if turn.get("tool_calls") and (content == [] or (isinstance(content, str) and not content.strip())):
            turn["content"] = None
            draft.note("extra_members")


def drop_item_ids(draft: Draft) -> None:
    """Removes the optional ids of Responses items, if the trait `signatures` is off.

    OpenAI refuses an id that another vendor or gateway made.
    """
    if draft.form == "responses" and not draft.traits.signatures:
        for item in draft.turns():
            if item.get("type", "message" if "role" in item else None) in _ITEMS_WITH_OPTIONAL_ID:
                item.pop("id", None)


def spell_out_defaults(draft: Draft) -> None:
    """Writes out fields that have defaults, for a server that was built for one agent and insists on them."""
    if not draft.traits.needs_defaults:
        return
    if draft.form == "responses":
        _spell_out_items(draft)
    elif draft.form == "openai":
        for turn in draft.turns():
            if turn.get("content") is None:
                turn["content"] = ""
                draft.note("defaults")


def _spell_out_items(draft: Draft) -> None:
    body = draft.body
    if isinstance(body.get("input"), str):
        body["input"] = [{"role": "user", "content": body["input"]}]
    body["instructions"] = body.get("instructions") or ""
    for item in draft.turns():
        if "role" in item:
            item.setdefault("type", "message")
        is_models = item.get("role") == "assistant"
        if isinstance(item.get("content"), str):
            item["content"] = [{"type": "text", "text": item["content"]}]
        for part in objects(item, "content.*text content.*input_text content.*output_text"):
            part["type"] = "output_text" if is_models else "input_text"
        if is_models:
            item.setdefault("status", "completed")
    draft.note("defaults")
