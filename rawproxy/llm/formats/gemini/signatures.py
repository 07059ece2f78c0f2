"""Other vendors' reasoning, carried to the next turn in a `thoughtSignature`.

Gemini's clients return a signature, but most leave the thoughts out of their history. Claude and DeepSeek want those
back word for word, so a signature of ours holds the text too.
"""

import base64

from rawproxy.llm.formats.chat.signatures import NO_SIGNATURE
from rawproxy.llm.formats.gemini.proto import ProtoNode
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.llm.request import Reasoning
from rawproxy.llm.tags import tag_signature

# Our signatures start with this. SDKs decode a signature and encode it again, in either alphabet of base64, and these
# 12 characters survive that.
LABEL = "rawproxy0sig"


def pack(thoughts: list[Reasoning], call_signature: str | None = None) -> str:
    state = {
        "thoughts": [{"text": each.text, "signature": each.signature} for each in thoughts],
        "call": call_signature,
    }
    return LABEL + base64.b64encode(dumps(state)).decode()


def unpack(signature: ProtoNode) -> tuple[list[Reasoning] | None, str | None]:
    """Returns the thoughts packed in a part's signature (None unless it is ours), and the vendor's own signature."""
    if signature.get(str) in (None, "", NO_SIGNATURE):
        return None, None
    if not signature.value.startswith(LABEL):
        return None, tag_signature("google", signature.value)
    try:
        state = ProtoNode(loads(base64.b64decode(signature.base64()[len(LABEL) :])), signature.path)
    except ValueError:
        raise signature.bad("is not as it was given") from None
    thoughts = [Reasoning(each["text"].need(str), each["signature"].get(str)) for each in state["thoughts"].each()]
    return thoughts, state["call"].get(str)


def holds_ours(body: bytes) -> bool:
    return LABEL.encode() in body
