"""Adaptations of the reasoning and signatures in earlier turns, which some vendors want back and others refuse."""

from rawproxy.llm.adapt.draft import Draft, slots
from rawproxy.llm.adapt.reasoning import turn_off
from rawproxy.llm.formats.chat.write_request import LOST_REASONING, NO_SIGNATURE, signature_slot
from rawproxy.llm.formats.messages.write_request import may_think
from rawproxy.llm.request import NEUTRAL_TEXT, Json

_GOOGLE_SIGNATURES = (
    "contents.*.parts.*.thoughtSignature messages.*.tool_calls.*.extra_content.google.thought_signature"
)


def return_reasoning(draft: Draft) -> None:
    """Some vendors of the chat form need it on each turn that called tools, and others refuse it on any."""
    rule = draft.traits.reasoning_content
    for turn in draft.each("messages.*") if draft.form == "openai" and rule in ("omit", "require") else ():
        if rule == "require" and turn.get("tool_calls") and not turn.get("reasoning_content"):
            turn["reasoning_content"] = turn.pop("reasoning", None) or LOST_REASONING
            draft.note("reasoning_content")
        elif rule == "omit" and "reasoning_content" in turn:
            del turn["reasoning_content"]
            draft.note("reasoning_content")


def sign_calls(draft: Draft) -> None:
    """Google checks the first call of each turn, and has a stand-in for a signature that is lost."""
    if draft.traits.signed_calls is False and draft.form == "openai":
        for call, name in slots(draft.body, "messages.*.tool_calls.*.extra_content"):
            del call[name]
            draft.note("signature")
    if not draft.traits.signed_calls:
        return
    for turn in draft.each(f"{draft.layout.turns}.*"):
        if draft.form == "gemini" and turn.get("role") != "user":
            parts = [holder for holder, _ in slots(turn, "parts.*.functionCall")]
            if parts and not (parts[0].get("thoughtSignature") or parts[0].get("thought_signature")):
                parts[0]["thoughtSignature"] = NO_SIGNATURE
                draft.note("signature")
        elif draft.form == "openai" and turn.get("tool_calls") and not turn["tool_calls"][0].get("extra_content"):
            turn["tool_calls"][0] |= signature_slot(NO_SIGNATURE)
            draft.note("signature")


def drop_signatures(draft: Draft) -> None:
    """Only their maker can check them, and a history may come from another vendor or account."""
    if draft.traits.signatures:
        return
    for holder, key in slots(draft.body, _GOOGLE_SIGNATURES):
        holder[key] = NO_SIGNATURE
    if draft.form == "responses":
        _drop_reasoning_items(draft)
    elif draft.form in ("anthropic", "bedrock"):
        _drop_thinking_blocks(draft)
    draft.note("signatures_left_out")


def _drop_reasoning_items(draft: Draft) -> None:
    items = draft.each("input.*")
    kept = [item for item in items if item.get("type") != "reasoning"]
    if len(kept) == len(items):
        return
    draft.body["input"] = kept
    for item in kept:
        if item.get("role") == "assistant" or item.get("type") in ("function_call", "custom_tool_call"):
            item.pop("id", None)  # with it, OpenAI asks for the reasoning that led to the item


def _drop_thinking_blocks(draft: Draft) -> None:
    for turn in draft.each("messages.*"):
        if isinstance(turn["content"], list) and any(map(_is_thinking, turn["content"])):
            kept = [block for block in turn["content"] if not _is_thinking(block)]
            turn["content"] = kept or [draft.layout.text(NEUTRAL_TEXT)]
    if draft.get("budget") and not may_think(draft.body["messages"]):
        turn_off(draft)


def _is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking") or "reasoningContent" in block
