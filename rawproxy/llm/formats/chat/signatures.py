"""Where a call in the chat form keeps Gemini's thought signature.

Google's own endpoint keeps it in one field, and each gateway in front of Gemini in another. Each looks only in its own
field. So a signature's tag records that field as its *kind*, and the signature goes back there.
"""

from collections.abc import Iterator

from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import Json, Part, Reasoning, ToolUse
from rawproxy.llm.tags import tag_signature, untag_signature

# Google accepts this value in place of a signature, for a call whose signature is lost or that another model made.
NO_SIGNATURE = "skip_thought_signature_validator"
PLACES = {
    "google": ("extra_content", "google", "thought_signature"),
    "vertex": ("extra_content", "vertex", "thought_signature"),
    "call": ("thoughtSignature",),
    "snake": ("thought_signature",),
    "litellm": ("provider_specific_fields", "thought_signature"),
}


def signature_on(call: Json, vendor: str = "") -> str | None:
    """Finds a call's signature in any of the known fields, and returns it tagged with its kind and vendor."""
    for kind, path in PLACES.items():
        if path[0] in call and isinstance(signature := dig(call, path), str) and signature:
            return tag_signature(kind, signature, vendor)
    return None


def signature_slot(signature: str | None, kind: str = "google") -> Json:
    """Returns the members that put a signature on a call."""
    if not signature:
        return {}
    *outer, last = PLACES[kind]
    slot: Json = {last: signature}
    for name in reversed(outer):
        slot = {name: slot}
    return slot


def untagged(signature: str | None, vendor: str) -> tuple[str, str] | None:
    """Removes a signature's tag, and returns it with its kind. Returns None unless this vendor issued it."""
    for kind in PLACES if signature else ():
        if state := untag_signature(kind, signature, vendor):
            return state, kind
    return None


def call_signatures(parts: list[Part], vendor: str) -> Iterator[tuple[str | None, str]]:
    """Yields the signature and kind of each call in a turn.

    Most APIs have no signature on a call, so there it travels on the reasoning part before the call.
    """
    carried = None
    for part in parts:
        if isinstance(part, Reasoning):
            carried = untagged(part.signature, vendor) or carried
        elif isinstance(part, ToolUse):
            yield untagged(part.signature, vendor) or carried or (None, "google")
            carried = None
