"""Fits the reasoning and signatures in earlier turns, which some vendors want back and others refuse."""

from rawproxy.llm.adapt.draft import Draft, objects, slots
from rawproxy.llm.adapt.reasoning import stop_unsigned_thinking
from rawproxy.llm.formats.chat.signatures import NO_SIGNATURE, PLACES, signature_on, signature_slot
from rawproxy.llm.formats.responses.read_request import plain_text_in
from rawproxy.llm.request import NEUTRAL_TEXT, Json

# Stands in for reasoning that the client dropped. It is a space, since some vendors treat an empty string as missing.
LOST_REASONING = " "

# The member that holds a turn's reasoning, in the forms that have one.
_REASONING_MEMBERS = {"openai": "reasoning_content", "dashscope": "reasoning_content", "ollama": "thinking"}
_GOOGLE_SIGNATURES = " ".join(
    ["contents.*.parts.*.thoughtSignature", *(".".join(("messages.*.tool_calls.*", *path)) for path in PLACES.values())]
)


def return_reasoning(draft: Draft) -> None:
    """Adds or removes reasoning in earlier turns.

    Some chat vendors require it on each turn that called tools, and others refuse it on any turn.
    """
    rule = draft.traits.reasoning_content
    if rule == "require" and draft.form == "anthropic" and (draft.traits.basic_form or not draft.is_translation):
        _add_thinking_blocks(draft)
    member = _REASONING_MEMBERS.get(draft.form)
    if member is None or not (draft.is_translation or rule in ("omit", "require")):
        return
    # In a request with tools, DeepSeek also wants reasoning on the assistant's turns that have no calls. Other vendors
    # need it only on turns with calls.
    is_needed_on_all = rule == "require" and draft.is_translation and bool(draft.tools())
    for turn in draft.turns() if rule == "require" else [turn for turn in draft.turns() if member in turn]:
        is_wanted = rule != "omit" and turn.get("role") == "assistant" and (turn.get("tool_calls") or is_needed_on_all)
        if is_wanted and rule == "require" and not turn.get(member):
            turn[member] = turn.pop("reasoning", None) or LOST_REASONING
            _note_repair(draft, "reasoning_content")
        elif not is_wanted and member in turn and (draft.is_translation or rule == "omit"):
            del turn[member]
            _note_repair(draft, "reasoning_content")


def _add_thinking_blocks(draft: Draft) -> None:
    """Gives each turn with calls a thinking block. Vendors that require one do not check its signature."""
    for turn in draft.turns():
        if objects(turn, "content.*tool_use") and not any(map(_is_thinking, turn["content"])):
            turn["content"].insert(0, {"type": "thinking", "thinking": LOST_REASONING, "signature": ""})
            draft.note("reasoning_content")


def sign_calls(draft: Draft) -> None:
    """Gives calls the signature that Google wants on them, or takes it off for a vendor that refuses it."""
    if draft.traits.signed_calls is False and draft.form == "openai":
        for call, name in slots(draft.body, "messages.*.tool_calls.*.extra_content"):
            del call[name]
            draft.note("signature")
    if draft.traits.signed_calls or (draft.is_translation and draft.form == "gemini"):
        add_stand_in_signatures(draft)


def add_stand_in_signatures(draft: Draft) -> None:
    """Gives each turn's first call a placeholder signature, if it has none. Google checks only a turn's first call."""
    for turn in draft.turns():
        if draft.form == "gemini" and turn.get("role") == "model":
            calls = (part for part in turn.get("parts") or () if "functionCall" in part or "function_call" in part)
            first = next(calls, None)
            if isinstance(first, dict) and not (first.get("thoughtSignature") or first.get("thought_signature")):
                first["thoughtSignature"] = NO_SIGNATURE
                _note_repair(draft, "signature")
        elif draft.form == "openai" and turn.get("tool_calls") and not turn.get("reasoning_details"):
            for call in objects(turn, "tool_calls.*")[:1]:
                if not call.get("extra_content") and not signature_on(call):
                    call |= signature_slot(NO_SIGNATURE)
                    _note_repair(draft, "signature")


def _note_repair(draft: Draft, adaptation: str) -> None:
    """Lists the change in `adapted`, unless this is a translation, whose client never had the real value."""
    if not draft.is_translation:
        draft.note(adaptation)


def drop_signatures(draft: Draft) -> None:
    """Removes signed reasoning once a vendor has refused it. Only the account that signed it can check it."""
    if draft.traits.signatures:
        return
    for holder, key in slots(draft.body, _GOOGLE_SIGNATURES):
        holder[key] = NO_SIGNATURE
    if draft.form == "responses":
        _drop_reasoning_items(draft)
        _reveal_plain_text(draft)
    elif draft.form in ("anthropic", "bedrock"):
        _drop_thinking_blocks(draft)
    draft.note("signatures_left_out")


def _drop_reasoning_items(draft: Draft) -> None:
    items = draft.turns()
    kept = [item for item in items if item.get("type") != "reasoning"]
    if len(kept) == len(items):
        return
    items[:] = kept
    for item in kept:
        if item.get("role") == "assistant" or item.get("type") in ("function_call", "custom_tool_call"):
            # The id goes too, since with it OpenAI would demand the reasoning that was just removed.
            item.pop("id", None)


def _reveal_plain_text(draft: Draft) -> None:
    """Turns `encrypted_content` that is really plain text into a text block.

    Codex sends other vendors' text that way, and OpenAI then fails to decrypt it.
    """
    for holder, key in slots(draft.body, "input.*.content.*encrypted_content"):
        if (text := plain_text_in(holder[key])) is not None:
            holder[key] = draft.layout.text(text)


def _drop_thinking_blocks(draft: Draft) -> None:
    for turn in draft.turns():
        if isinstance(turn.get("content"), list) and any(map(_is_thinking, turn["content"])):
            kept = [block for block in turn["content"] if not _is_thinking(block)]
            turn["content"] = kept or [draft.layout.text(NEUTRAL_TEXT)]
    stop_unsigned_thinking(draft)


def _is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking") or "reasoningContent" in block
