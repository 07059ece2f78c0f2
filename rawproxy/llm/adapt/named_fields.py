"""Guesses a repair for a refusal that no rule knows, from an optional field named near a word like "unknown".

Every server words this differently, and in its own language, but all must name the field. Since the repair is a guess,
it is not remembered.
"""

import re
from collections.abc import Mapping
from typing import Any

from rawproxy.llm.adapt.rules import HINTS, MAX_SEARCHED, merged
from rawproxy.llm.errors.failure import Repair

NEAR_CHARS = 80

_NOT_TAKEN = re.compile(
    r"un(?:support|known|recogni[sz]|expect|available)|cannot (?:be (?:set|used)|find)"
    r"|(?:not|n't|no longer) (?:\w+ ){0,2}(?:support|allow|permit|accept)"
    r"|not (?:\w+ )?(?:recogni[sz]|implement|available|a valid (?:field|param|arg))|forbidden|disallow|deprecat"
    r"|(?:extra|additional|extraneous|invalid|illegal) (?:field|input|param|arg|key|propert)"
    r"|不支持|未知|不允许|不识别|无法识别|未定义|多余|(?:非法|无效)的?(?:参数|字段)",
    re.IGNORECASE,
)
# For each field, the traits of a model that refuses it.
_TRAITS: dict[str, Mapping[str, Any]] = {
    **{name: {"refuses": (name,)} for name in (*HINTS, "thinking")},
    "stop_sequences": {"refuses": ("stop",)},
    "max_completion_tokens": {"max_completion_tokens": False},
    "reasoning_effort": {"reasoning": "none"},
    "reasoning": {"reasoning": "none"},
    "thinking_budget": {"reasoning": "none"},
    "reasoning_content": {"reasoning_content": "omit"},
    "reasoning_details": {"extra_members": ("reasoning_details",)},
    "provider_specific_fields": {"extra_members": ("provider_specific_fields",)},
    "extra_content": {"signed_calls": False},
    "developer": {"turns": ("no_developer",)},
}
_UNUSUAL_EFFORT = re.compile(r"\b(?:none|minimal|xhigh|max)\b")
# Matches a field's name. In a path such as `thinking.adaptive.display` it matches only the last name, which is the one
# at fault.
_NAME = re.compile(r"(?<![\w-])[A-Za-z_]++(?![\w-]|\.\w)", re.ASCII)
# An everyday word, such as "user" or "stop", counts only where something shows that it is a field's name.
_BEFORE_A_NAME = re.compile(
    r"""(?:['"`\[$.]|\b(?:field|param\w*|argument|key|property)\W{1,3}|(?:参数|字段)\W{0,3})$"""
)
_UNMISTAKABLE = ("temperature", "verbosity", "developer", "promptCacheKey")


def repair_for_named_fields(message: str, param: str | None) -> Repair | None:
    """Returns a repair that does without the fields that an error names. `param` is the error's own `param`."""
    text = message[:MAX_SEARCHED]
    faults = [fault.span() for fault in _NOT_TAKEN.finditer(text)]
    if not faults:
        return None
    names = [param.rpartition(".")[2]] if param else []
    for word in _NAME.finditer(text):
        is_near = any(start - NEAR_CHARS <= word.start() <= end + NEAR_CHARS for start, end in faults)
        if word[0] in _TRAITS and is_near and _is_field(word[0], text[: word.start()][-16:]):
            names.append(word[0])
    traits: dict[str, Any] = {}
    for name in names:
        traits = merged(traits, _TRAITS.get(name, {}))
    # The message names an unusual effort, so the vendor probably accepts the field and refuses only that value.
    if "reasoning" in traits and _UNUSUAL_EFFORT.search(text):
        del traits["reasoning"]
        traits["efforts"] = ("low", "medium", "high")
    return Repair(tuple(sorted(traits.items())), lasting=False) if traits else None


def _is_field(name: str, before: str) -> bool:
    return "_" in name or name in _UNMISTAKABLE or _BEFORE_A_NAME.search(before) is not None
