"""Finds where text may be cut without breaking what a reader sees as one character.

It follows those rules of Unicode's UAX #29 that the standard library has tables for. When in doubt, it does not cut.
"""

import re
import unicodedata

# A grapheme is cut after this many more code points, so that a run of marks cannot be endless. The longest emoji has
# 10.
MAX_CLUSTER = 32
VIRAMA = 9  # This is the combining class of the signs that join two consonants.

_FLAG_LETTERS = "".join(map(chr, range(0x1F1E6, 0x1F200)))
# Like combining marks, these belong to the character before them: the joiners, skin tones, the tags of regional flags,
# Thai and Lao AM, Hangul vowels and finals, and the half-width kana's voicing signs.
_FOLLOWS = re.compile(
    "[\u200c\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f\u0e33\u0eb3\u1160-\u11ff\ud7b0-\ud7ff\uff9e\uff9f]"
)
# These belong to the character after them: the joiner, Thai and Lao vowels that stand before their consonant, Hangul
# initials, and Arabic number signs.
_LEADS = re.compile("[\u200d\u0e40-\u0e44\u0ec0-\u0ec4\u1100-\u115f\u0600-\u0605]")


def next_boundary(text: str, at: int, half_flag: bool = False) -> int:
    """Returns the first grapheme boundary at or after `at`, which must be at least 1.

    `half_flag` says that the text before this one ended between the two letters of a flag emoji.
    """
    limit = min(at + MAX_CLUSTER, len(text))
    while at < limit and _joined(text, at, half_flag):
        at += 1
    return min(at, limit)


def ends_in_half_flag(text: str, half_flag: bool = False) -> bool:
    """Returns whether the text ends between the two letters of a flag emoji.

    Flag letters pair up from the start of their run, so the run is counted. `half_flag` is the result for the text
    before this one.
    """
    before_run = len(text.rstrip(_FLAG_LETTERS))
    return (len(text) - before_run + (half_flag and not before_run)) % 2 == 1


def _joined(text: str, at: int, half_flag: bool) -> bool:
    before = text[at - 1]
    after = text[at]
    if after in _FLAG_LETTERS:
        return ends_in_half_flag(text[:at], half_flag)
    category = unicodedata.category(after)
    if category[0] == "M" or _FOLLOWS.match(after) or _LEADS.match(before):
        return True
    return (category[0] == "L" and unicodedata.combining(before) == VIRAMA) or before + after == "\r\n"
