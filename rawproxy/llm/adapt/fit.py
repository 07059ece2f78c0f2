"""Every adaptation, in the order in which they apply. Each does nothing unless a trait calls for it."""

from collections.abc import Callable

from rawproxy.llm.adapt import history, limits, reasoning, schemas, tools, turns
from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.request import Json
from rawproxy.llm.traits import Traits

ADAPTATIONS: tuple[Callable[[Draft], None], ...] = (
    limits.clamp_limit,
    limits.rename_limit,
    reasoning.drop_reasoning,
    reasoning.restyle_thinking,
    reasoning.clamp_effort,
    reasoning.switch_reasoning,
    reasoning.clamp_budget,
    history.return_reasoning,
    history.drop_signatures,
    history.sign_calls,
    schemas.wrap_roots,
    tools.respell_names,
    tools.respell_ids,
    tools.keep_forced_tool,
    tools.keep_tools_in_chat,
    limits.take_over_stops,
    limits.drop_hints,
    limits.clamp_temperature,
    schemas.name_answer_schema,
    schemas.ask_for_json,
    schemas.complete_schemas,
    schemas.describe_keywords,
    schemas.close_objects,
    schemas.relax_strict,
    turns.order_turns,
)


def fit(body: Json, form: str, traits: Traits) -> Draft:
    """Changes `body` in place, at any depth."""
    draft = Draft(body, form, traits)
    draft.undo.think_tags = traits.think_tags
    for adaptation in ADAPTATIONS:
        try:
            adaptation(draft)
        except (TypeError, AttributeError, LookupError):
            continue  # that part of the request is malformed, which the vendor will say better than we could
    return draft
