"""What the log may repeat of a vendor's error message.

A vendor can quote the prompt anywhere in its message, and by then we may no longer have the prompt to compare with.
But a message opens with the vendor's own words. So unless `log_vendor_errors` is set, the log keeps the message only
up to the first word that is not in a list of words that are common in errors.
"""

import re
from collections.abc import Collection
from http.client import responses

MAX_WORDS = 24
CUT = "…"
HINT = "(set `log_vendor_errors: true` to log the vendor's whole message)"

_WORD = re.compile(r"""[^\s.,:;!?()'"`]+""")
_VOCABULARY = """
    a an the this that your our its is are was were be been has have had does do did not no cannot can could may must
    will should of in on at to for from with without by or and but than as while when before after again later please
    you we it s t only too more most many much some any all one least over off per which there
    access account allowed answer answered api argument array authentication authorization available bad balance billing
    blocked body broken busy call calls capacity check closed completion configuration connection content context
    credential credentials credit current currently deadline demand denied deployment deprecated details disabled empty
    encountered end engine error errors event exceed exceeded exceeds exception exhausted exist expected experiencing
    expired extra failed failure field filter filtered flagged forbidden format found frame function gateway high id
    html http page
    image incorrect input inputs insufficient internal invalid json key large length limit limited limits loading long
    low malformed max_completion_tokens max_tokens maximum memory message messages method minimum minute missing model
    occurred organization out output overloaded parameter parse payload payment permission permitted place plan policy
    processing project prompt provided provider quota range rate reached reasoning refused rejected request requested
    requests required reset resource response retry returned role safety schema sent server servers service size slow
    sorry stopped stream support supported system temperature temporarily thinking time timed timeout token tokens tool
    tool_choice tools top_p try type unauthorized unavailable unexpected unknown unrecognized unsupported upstream usage
    valid validation value window x-api-key 200 400 401 403 404 408 413 422 429 500 502 503 504 529
"""
_KNOWN = frozenset(_VOCABULARY.split())
_QUOTE = re.compile(r"""["`]|(?<!\w)'""")  # An apostrophe inside a word does not open a quotation.


def safe_summary(message: str, status: int | None) -> str:
    """Returns the part of a vendor's message that is safe to log, with a hint on how to get any that was cut."""
    # Our description of an error that has no message names its status, which tells nothing of the prompt.
    opening = opening_words(message, also_known=_WORD.findall(f"{status} {responses.get(status or 0, '')}".lower()))
    if opening in ("", CUT):
        return f"answered {status} with an error {HINT}"
    return f"{opening} {HINT}" if opening.endswith(CUT) else opening


def opening_words(message: str, also_known: Collection[str] = ()) -> str:
    """Returns the common words that a message starts with. Nothing in quotes is kept, whatever its words."""
    unquoted = _QUOTE.split(message, maxsplit=1)[0]
    end = 0
    for count, word in enumerate(_WORD.finditer(unquoted)):
        lowered = word[0].lower()
        if count == MAX_WORDS or not (lowered in _KNOWN or lowered in also_known):
            break
        end = word.end()
    kept = " ".join(unquoted[:end].split())
    return f"{kept} {CUT}".lstrip() if _WORD.search(message, end) else kept
