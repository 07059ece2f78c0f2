"""Recognises a vendor's refusal of a batch of embeddings as too large, so that it can be sent again in smaller parts.

Servers that copy OpenAI's endpoint each have a limit of their own, and self-hosted ones can be set to any.
"""

import re

from rawproxy.llm.errors.failure import Code, Failure, Repair

# If the vendor states no limit, the batch is divided by this factor. A request gets four repairs, which are then enough
# to go from OpenAI's 2,048 inputs down to 8.
SHRINK_FACTOR = 4

_TOO_MANY_TOKENS = re.compile(r"tokens (?:overall|per (?:request|batch))|input token count is \d+ but", re.IGNORECASE)
# llama.cpp's "physical batch size" is not matched, since it limits the length of one input, and a smaller batch would
# not help.
_TOO_MANY_INPUTS = re.compile(
    r"(?<!physical )batch[ _]?size|(?:too many|number of) (?:inputs|instances|texts)|in one batch|array length"
    r"|at most \d+ items|maximum item count|数组.{0,8}超过",
    re.IGNORECASE,
)
_STATED_LIMIT = re.compile(
    r"(?:larger than|greater than|at most|maximum|must be|less than or equal to|exceed|超过)"
    r"[a-z :]{0,30}([1-9]\d{0,5})",
    re.IGNORECASE,
)
_REFUSALS = (Code.BAD_REQUEST, Code.CONTEXT_TOO_LONG)


def smaller_batch(failure: Failure, status: int | None, count: int) -> Repair | None:
    """Returns a repair that lowers `max_inputs`, or None unless the vendor refused `count` inputs as too many.

    A limit that the vendor states is remembered. A guess is not, since it depends on how long these inputs are.
    """
    if count == 1 or failure.code not in _REFUSALS:
        return None
    if _TOO_MANY_INPUTS.search(failure.message):
        stated = _STATED_LIMIT.search(failure.message)
        if stated and int(stated[1]) < count:
            return Repair((("max_inputs", int(stated[1])),))
    elif status != 413 and not _TOO_MANY_TOKENS.search(failure.message):
        return None
    return Repair((("max_inputs", max(count // SHRINK_FACTOR, 1)),), lasting=False)
