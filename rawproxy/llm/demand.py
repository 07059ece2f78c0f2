"""What a request's top level says about how much it may spend, and about who is behind it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from rawproxy.llm.jsonio import dig
from rawproxy.llm.node import peek

MAX_COUNT = 10**9

# By the form of a client's API: the members that state its output limit, and those that ask for several answers. A
# member of another API is not believed, since a vendor that does not know it writes on regardless.
_LIMITS = {
    "openai": ("max_completion_tokens", "max_tokens"),
    "anthropic": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "gemini": ("maxOutputTokens", "max_output_tokens"),
}
_CHOICES = {"openai": ("n", "best_of"), "gemini": ("candidateCount", "candidate_count")}
_GEMINI_CONFIGS = ("generationConfig", "generation_config")
_USER_PATHS = (("user", ()), ("safety_identifier", ()), ("metadata", ("user_id",)))


class Demand(Struct, frozen=True):
    output_limit: int | None  # For each choice. It is None if the request states none.
    choices: int
    in_background: bool  # The vendor is asked to go on after it has answered, or after the client has left.


def read_demand(fields: Mapping[str, Any], form: str) -> Demand:
    """`fields` is a request's top level, and `form` is that of the client's API."""
    if form == "gemini":
        configs = [peek(fields, name).value for name in _GEMINI_CONFIGS if name in fields]
        fields = {name: value for config in configs if isinstance(config, dict) for name, value in config.items()}
    choices = _largest(fields, _CHOICES.get(form, ())) or 1
    if form == "openai" and "prompt" in fields:
        choices *= _prompts(fields)
    in_background = form == "responses" and "background" in fields and peek(fields, "background").value is True
    return Demand(_largest(fields, _LIMITS[form]) or None, choices, in_background)


def _largest(fields: Mapping[str, Any], names: tuple[str, ...]) -> int:
    """Returns the largest count among these members, or 0. Some vendors take a number that is written as a string."""
    largest = 0
    for name in names:
        if name in fields:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                largest = max(largest, min(int(peek(fields, name).value), MAX_COUNT))
    return largest


def _prompts(fields: Mapping[str, Any]) -> int:
    """A completion may have a list of prompts, and each is answered. A list of numbers is one prompt's tokens."""
    if bytes(memoryview(fields["prompt"])[:1]) != b"[":
        return 1
    prompts = peek(fields, "prompt").value
    return len(prompts) if prompts and not isinstance(prompts[0], int) else 1


def user_in(fields: Mapping[str, Any]) -> str:
    """Returns the name of the user that a request's top level gives, as it is written. It is empty if there is none."""
    for name, path in _USER_PATHS:
        if name in fields:
            user = dig(peek(fields, name).value, path)
            if type(user) in (str, int) and user != "":
                return str(user)
    return ""
