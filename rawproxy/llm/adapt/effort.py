"""Chooses how much a translated request asks its model to reason, and the output limit that reasoning shares."""

from rawproxy.llm.adapt.target import TargetFacts
from rawproxy.llm.request import BUDGETS, ModelRequest
from rawproxy.llm.traits import Traits

MIN_CLAUDE_BUDGET = 1024
DEFAULT_MAX_TOKENS = 32000
UNKNOWN_MAX_TOKENS = 8192  # The output limit to send when the model's own maximum is unknown.


def choose_reasoning(request: ModelRequest, target: TargetFacts) -> None:
    """Sets `effort` and `budget` to exactly what the writer is to ask for. None lets the model decide."""
    effort = _effort(request, target)
    budget = None if effort in (None, "none") else _budget(request, target, effort)
    if budget is None and effort not in (None, "none") and _shares_limit(target):
        effort = None
    if effort is None and request.effort not in (None, "none"):
        request.note("reasoning_left_out")
    elif effort and (request.effort not in (None, effort) or (request.think is False and effort != "none")):
        request.note("effort_clamped")
    request.effort = effort
    request.budget = budget


def _effort(request: ModelRequest, target: TargetFacts) -> str | None:
    traits = target.traits
    # Converse has no common field for the effort, so there a model is asked to reason only if its `reasoning` trait
    # says how.
    is_askable = traits.reasoning != "none" and (traits.reasoning is not None or target.form != "bedrock")
    wanted = request.effort
    if wanted is None and traits.efforts and request.think not in (None, traits.reasons_by_default):
        wanted = "medium" if request.think else "none"
    if wanted and is_askable:
        return traits.effort(wanted)
    # A model with an on/off switch still gets the effort `none`, which `fit` later turns into that switch.
    return "none" if request.think is False and traits.reasoning_switch and target.form == "openai" else None


def _budget(request: ModelRequest, target: TargetFacts, effort: str) -> int | None:
    traits = target.traits
    if request.think is False and traits.min_budget:  # A model that cannot stop thinking gets its smallest budget.
        return traits.min_budget
    wanted = request.budget or BUDGETS[effort]
    if not _shares_limit(target):
        return traits.budget(wanted)
    limit = request.max_tokens or DEFAULT_MAX_TOKENS
    return budget_within(min(limit, traits.max_output or limit), wanted, traits)


def _shares_limit(target: TargetFacts) -> bool:
    """Whether the model is asked to think with a budget that comes out of its output limit, as Claude's does."""
    style = target.traits.reasoning
    return style == "budget" if target.form == "bedrock" else target.form == "anthropic" and style != "adaptive"


def budget_within(limit: int, wanted: int, traits: Traits) -> int | None:
    """Returns a thinking budget of at most half the output limit, but no less than Claude's minimum.

    Returns None if even that minimum would leave no room for an answer.
    """
    budget = max(MIN_CLAUDE_BUDGET, traits.budget(min(wanted, limit // 2)))
    return budget if budget < limit else None


def add_output_limit(request: ModelRequest, target: TargetFacts) -> None:
    """Adds an output limit if the client gave none.

    Anthropic's API requires one, and without one Converse stops some models after a few hundred tokens.
    """
    if request.max_tokens:
        return
    most = target.traits.max_output
    if target.form == "anthropic":
        request.max_tokens = min(most or UNKNOWN_MAX_TOKENS, DEFAULT_MAX_TOKENS)
    elif target.form == "bedrock":
        request.max_tokens = most and min(most, DEFAULT_MAX_TOKENS)
