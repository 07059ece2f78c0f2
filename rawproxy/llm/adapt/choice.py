"""Which of a provider's dialects a request should go in."""

from collections.abc import Mapping, Sequence

from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.errors.failure import Repair
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.node import Members, peek
from rawproxy.llm.profile import Profile
from rawproxy.llm.traits import Traits


def serving(profiles: Mapping[str, Profile], model: str, form: str) -> list[str]:
    """Those that serve the model: first the ones that take the client's form as it is, then in the provider's order."""
    if len(profiles) == 1:
        return list(profiles)
    listed = next(iter(profiles.values())).models.traits(model).dialects or ()
    names = [name for name in profiles if name in listed] or profiles
    return sorted(names, key=lambda name: (name != form, DIALECTS[name].form != form or name == "custom"))


def needed(profile: Profile, model: str, fields: Members, own_form: bool, repairs: Sequence[Repair]) -> str | None:
    """The one that this request needs, if any. In the client's own form only a refusal counts."""
    if own_form and not repairs:
        return None
    traits = repaired(Traits() if own_form else profile.models.traits(model), repairs)
    if traits.prefers_for_tools and peek(fields, "tools").value and peek(fields, "reasoning_effort").value != "none":
        return traits.prefers_for_tools
    return traits.prefers
