"""What a request's top level says about how much it may spend, and about who is behind it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct

from rawproxy.llm.jsonio import dig
from rawproxy.llm.node import peek

MAX_COUNT = 10**9
MAX_USER_BYTES = 256 * 1024  # A larger member is not searched for a user, since parsing it would hold up other streams.

# By the form of a client's API: the members that state its output limit, and those that ask for several answers.
# Another API's member is ignored, since the vendor would ignore it too.
_LIMITS = {
    "openai": ("max_completion_tokens", "max_tokens"),
    "anthropic": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "gemini": ("maxOutputTokens", "max_output_tokens"),
}
_CHOICES = {"openai": ("n", "best_of"), "gemini": ("candidateCount", "candidate_count")}
_IN_BACKGROUND = {"responses": "background", "openai": "deferred"}  # `deferred` is xAI's.
GEMINI_CONFIGS = ("generationConfig", "generation_config")
_USER_PATHS = (("user", ()), ("safety_identifier", ()), ("metadata", ("user_id",)))


class Demand(Struct, frozen=True, gc=False):
    output_limit: int | None  # The most output tokens for each choice, or None if the request states no limit.
    choices: int
    in_background: bool  # True if the vendor is asked to keep generating after its HTTP response has ended.


def read_demand(fields: Mapping[str, Any], form: str, has_prompts: bool = False) -> Demand:
    """Returns the output limit that a request states, its number of choices, and whether it runs in the background.

    `fields` is the request's top level, and `form` is that of the client's API. `has_prompts` says that the request is
    for text completions, where each prompt in a list gets its own choices.
    """
    if form == "gemini":
        configs = [peek(fields, name).value for name in GEMINI_CONFIGS if name in fields]
        fields = {name: value for config in configs if isinstance(config, dict) for name, value in config.items()}
    choices = _largest(fields, _CHOICES.get(form, ())) or 1
    if has_prompts:
        choices *= _count_prompts(peek(fields, "prompt").value)
    switch = _IN_BACKGROUND.get(form)
    in_background = switch is not None and switch in fields and peek(fields, switch).value is True
    return Demand(_largest(fields, _LIMITS[form]) or None, choices, in_background)


def _largest(fields: Mapping[str, Any], names: tuple[str, ...]) -> int:
    """Returns the largest count among these members, or 0. Some vendors take a number that is written as a string."""
    largest = 0
    for name in names:
        if name in fields:
            try:
                count = int(peek(fields, name).value)
            except (TypeError, ValueError, OverflowError):
                continue
            if count > largest:
                largest = count
    return largest if largest < MAX_COUNT else MAX_COUNT


def _count_prompts(prompt: Any) -> int:
    """Returns how many prompts a completion request has. A list of numbers is the tokens of just one."""
    return len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1


def user_in(fields: Mapping[str, Any]) -> str:
    """Returns the name of the user that a request's top level gives, as it is written. It is empty if there is none."""
    for name, path in _USER_PATHS:
        if name in fields and not (isinstance(fields[name], Raw) and len(fields[name]) > MAX_USER_BYTES):
            user = dig(peek(fields, name).value, path)
            if type(user) in (str, int) and user != "":
                return str(user)
    return ""
