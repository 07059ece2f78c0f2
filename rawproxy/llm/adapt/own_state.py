"""Takes the ids and signatures that we made out of a request that is relayed.

A client got them in an earlier turn that was translated, and a vendor of the client's own dialect would refuse them.
"""

from rawproxy.llm.adapt.reasoning import may_think
from rawproxy.llm.formats.chat.signatures import NO_SIGNATURE, PLACES, signature_slot, untagged
from rawproxy.llm.formats.gemini.proto import ProtoNode, member, spelling
from rawproxy.llm.formats.gemini.signatures import LABEL
from rawproxy.llm.formats.messages.read_request import is_made_here
from rawproxy.llm.formats.responses.read_request import (
    NOT_STORED,
    RECORDS,
    item_type,
    our_summary,
    reference_refused,
)
from rawproxy.llm.jsonio import dig
from rawproxy.llm.node import Members, peek
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json
from rawproxy.llm.tags import is_ours


def _from_chat(fields: Members, profile: Profile) -> None:
    messages = peek(fields, "messages")
    for message in messages.each():
        if any(is_ours(detail["data"].value) for detail in message["reasoning_details"].each()):
            del message.value["reasoning_details"]
        for call in message["tool_calls"].each():
            signature = dig(call.value, PLACES["google"])
            if is_ours(signature):
                del call.value["extra_content"]
                if profile.traits.signed_calls:
                    call.value |= signature_slot(*untagged(signature, profile.vendor) or (NO_SIGNATURE, "google"))
    fields["messages"] = messages.value


def _from_messages(fields: Members, profile: Profile) -> None:
    messages = []
    for message in peek(fields, "messages").each():
        if isinstance(message["content"].value, list):
            blocks = message["content"].each()
            kept = [each for each in blocks if not is_made_here(each)]
            if blocks and not kept:
                continue
            for block in kept:
                if is_ours(dig(block.value, ("citations", 0, "encrypted_index"))):
                    del block.value["citations"]
            message.value["content"] = [block.value for block in kept]
        messages.append(message.need(dict))
    if messages == (peek(fields, "messages").value or []):
        return
    fields["messages"] = messages
    if peek(fields, "thinking")["type"].value == "enabled" and not may_think(messages):
        fields["thinking"] = {"type": "disabled"}
        # `context_management` may ask to clear old thinking, which is refused when thinking is off.
        fields.pop("context_management", None)


def _from_responses(fields: Members, profile: Profile) -> None:
    if is_ours((previous := peek(fields, "previous_response_id")).value):
        raise previous.bad(NOT_STORED)
    items = peek(fields, "input")
    if not isinstance(items.value, list):
        return
    kept = []
    for item in items.each():
        if not (is_ours(item["id"].value) or is_ours(item["encrypted_content"].value)):
            kept.append(item.value)
        elif (kind := item_type(item)) == "item_reference":
            raise reference_refused(item)
        elif summary := our_summary(item):
            kept.append({"role": "user", "content": summary})
        elif kind != "reasoning" and kind not in RECORDS:
            item.value.pop("id", None)  # The vendor would look for an item of its own with this id.
            kept.append(item.value)
    fields["input"] = kept


def _from_gemini(fields: Members, profile: Profile) -> None:
    """Replaces our signatures on calls with the placeholder that Google accepts, and removes our other signatures.

    Google refuses a signature that it did not make, but also a call that has none.
    """
    contents = []
    for content in member(fields, "contents").each():
        parts = [kept for part in content["parts"].each() if (kept := _without_ours(part))]
        if parts:
            contents.append(content.need(dict) | {"parts": parts})
    fields["contents"] = contents


def _without_ours(part: ProtoNode) -> Json | None:
    members = part.need(dict)
    name = spelling(members, "thoughtSignature")
    if not (part[name].get(str) or "").startswith(LABEL):
        return members
    if part["functionCall"].value:
        return members | {name: NO_SIGNATURE}
    del members[name]
    return None if members == {"text": ""} else members


_BY_FORM = {"openai": _from_chat, "anthropic": _from_messages, "responses": _from_responses, "gemini": _from_gemini}


def remove_own_state(fields: Members, form: str, profile: Profile) -> None:
    """Removes our ids and signatures from `fields`, in place. Raises Refused if the request depends on one of them."""
    _BY_FORM[form](fields, profile)
