"""The few changes to a request that is in its target's own dialect. Its other members are sent on unparsed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rawproxy.llm.adapt.own_state import remove_own_state
from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.adapt.server_tools import without_tools
from rawproxy.llm.errors.failure import Repair
from rawproxy.llm.formats.chat.read_request import refuse_extra_output
from rawproxy.llm.jsonio import dig
from rawproxy.llm.node import JsonNode, Members, peek
from rawproxy.llm.profile import Profile
from rawproxy.llm.traits import Traits

MANY_REPAIRS = 3


def for_target(fields: Members, form: str, profile: Profile, model: str, drop: frozenset[str], marked: bool) -> Members:
    """A copy with the target's model, without the tools that the route drops, and without any state that we made."""
    fields = without_tools(fields, drop) | {"model": model}
    if form == "gemini":
        del fields["model"]  # That dialect puts it in the URL.
    if marked:
        remove_own_state(fields, form, replace(profile, traits=profile.models.traits(model)))
    return fields


def has_other_tools(fields: Members) -> bool:
    """Whether a request has tools that are not plain functions. Only a translation keeps track of their calls."""
    tools = peek(fields, "tools").value
    return isinstance(tools, list) and any(dig(tool, ("type",)) not in (None, "function") for tool in tools)


def refuse_what_text_cannot_answer(fields: Members) -> None:
    """Refuses a request for more than text, such as tool calls, since the custom dialect brings back only text."""
    refuse_extra_output(JsonNode({name: peek(fields, name).value for name in fields if name != "messages"}))
    tools = peek(fields, "tools")
    if tools.value:
        raise tools.bad("the custom dialect cannot carry tool calls back")


def traits_to_fit(
    fields: Members, profile: Profile, model: str, repairs: Sequence[Repair], is_relayed: bool
) -> Traits | None:
    """Returns the traits that a relayed request is fitted to. It is nearly always None, which means no fitting.

    `is_relayed` is False where the client sees our own events, though its request is in the vendor's form.
    """
    if is_relayed and not repairs and "max_completion_tokens" not in fields:
        return None
    known = profile.models.traits(model)
    applied: dict[str, Any] = {}
    # The vendor would ignore the client's limit in silence, so no repair would follow.
    if known.ignores_max_completion_tokens:
        applied["max_completion_tokens"] = False
    if not is_relayed and known.think_tags:
        applied["think_tags"] = True
    if not is_relayed and known.reasoning_content == "require" and peek(fields, "tools").value:
        applied["reasoning_content"] = "require"
    if len(repairs) >= MANY_REPAIRS:
        # Vendors name one refused field at a time, and a request may have more of those than it has tries. So after a
        # few repairs, all the others that the model is known to refuse go at once.
        names = "max_completion_tokens", "refuses", "refuses_while_reasoning", "reasons_by_default"
        applied = {name: getattr(known, name) for name in names} | applied
    return repaired(Traits(**applied), repairs) if applied or repairs else None
