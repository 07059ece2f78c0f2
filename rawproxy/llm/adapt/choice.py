"""Chooses which of a provider's dialects a request goes in."""

from collections.abc import Mapping, Sequence

from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.errors.failure import Repair
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.node import Members, peek
from rawproxy.llm.profile import Profile
from rawproxy.llm.traits import Traits


def serving(profiles: Mapping[str, Profile], model: str, form: str) -> list[str]:
    """Returns the dialects that serve the model: those of the client's form first, then the provider's order."""
    if len(profiles) == 1:
        return list(profiles)
    traits = next(iter(profiles.values())).models.traits(model)
    names = [name for name in profiles if name in (traits.dialects or ())] or profiles
    # Ollama's own dialect goes first for a model that silently cuts a long prompt, since only that dialect can ask for
    # a refusal instead.
    safest = "ollama" if traits.cuts_prompt else None
    return sorted(names, key=lambda name: (name != safest, name != form, _is_translated(name, form)))


def _is_translated(name: str, form: str) -> bool:
    """Whether the dialect needs a translation. `custom` does: it takes chat's requests, but not its answers."""
    return DIALECTS[name].form != form or name == "custom"


def needed(profile: Profile, model: str, fields: Members, own_form: bool, repairs: Sequence[Repair]) -> str | None:
    """Returns the dialect that this request must use, if any.

    `own_form` says that the dialect which would otherwise be used is the client's own. Such a request is moved to
    another dialect only if one of the `repairs` asks for that.
    """
    if own_form and not repairs:
        return None
    traits = repaired(Traits() if own_form else profile.models.traits(model), repairs)
    if traits.prefers_for_tools and peek(fields, "tools").value and peek(fields, "reasoning_effort").value != "none":
        return traits.prefers_for_tools
    return traits.prefers
