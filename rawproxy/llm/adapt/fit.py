"""Fits a vendor's JSON to a model's traits. Both translated requests and repaired ones go through these passes."""

from collections.abc import Callable

from rawproxy.llm.adapt import betas, limits, members, plain_form, reasoning, schemas, signatures, tools, turns
from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.request import ModelRequest
from rawproxy.llm.traits import Traits


def _drop_emptied(draft: Draft) -> None:
    """Removes the settings objects that earlier passes have left empty in a translated request."""
    for name in "output_config", "outputConfig", "additionalModelRequestFields":
        if draft.is_translation and draft.body.get(name) == {}:
            del draft.body[name]


# The passes run in this order. A pass does nothing unless a trait or the form calls for it. It checks the types of what
# it is about to change, and leaves a malformed part alone, since the vendor will explain that best.
PASSES: tuple[Callable[[Draft], None], ...] = (
    plain_form.make_history_plain,
    turns.order_turns_for_form,
    signatures.return_reasoning,
    limits.clamp_limit,
    limits.rename_limit,
    reasoning.drop_reasoning,
    reasoning.restyle_thinking,
    reasoning.clamp_effort,
    reasoning.switch_reasoning,
    reasoning.clamp_budget,
    signatures.drop_signatures,
    members.drop_item_ids,
    members.drop_extra_members,
    members.spell_out_defaults,
    signatures.sign_calls,
    schemas.wrap_roots,
    schemas.make_portable,
    tools.respell_names,
    tools.respell_ids,
    tools.keep_forced_tool,
    tools.keep_tools_in_chat,
    reasoning.drop_unusable_budget,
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
    betas.drop_betas,
    plain_form.make_rest_plain,
    _drop_emptied,
)


def fit(written: Written, form: str, traits: Traits, request: ModelRequest | None = None) -> Undo:
    """Changes `written` in place, and names each change in its `adapted`. Returns what is left to do to the answer.

    For a translation, `request` is what the body was written from.
    """
    draft = Draft(written, form, traits, request)
    draft.undo.think_tags = traits.think_tags
    for apply in PASSES:
        apply(draft)
    return draft.undo
