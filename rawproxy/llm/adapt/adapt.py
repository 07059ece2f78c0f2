"""Adapts the common request to one target, before that target's dialect writes it."""

from collections.abc import Callable

from rawproxy.llm.adapt import caching, converse, effort, server_tools
from rawproxy.llm.adapt.sound_history import make_sound
from rawproxy.llm.adapt.target import TargetFacts
from rawproxy.llm.media import Media
from rawproxy.llm.node import bad_field
from rawproxy.llm.request import NEUTRAL_TEXT, CacheMark, ModelRequest, ToolResult, only

_HINTS = ("top_k", "seed", "presence_penalty", "frequency_penalty")


def adapt(request: ModelRequest, target: TargetFacts) -> ModelRequest:
    """Runs every pass on the request, in place, and returns it. Raises Refused if this target cannot serve it.

    The passes list their changes in `request.adapted`.
    """
    for apply in PASSES:
        apply(request, target)
    return request


def _mend_history(request: ModelRequest, target: TargetFacts) -> None:
    if make_sound(request.messages):
        request.note("history")
    # A prompt of only empty texts has no turns left by now. OpenAI accepts such a prompt, but other vendors need a
    # turn, so one is added.
    if not request.messages:
        request.add("user", [NEUTRAL_TEXT])
        request.note("neutral_turn")


def _drop_void_settings(request: ModelRequest, target: TargetFacts) -> None:
    """Drops a limit of 0 or -1, and empty stop sequences. Clients mean "none" by them, but vendors refuse them."""
    if request.max_tokens is not None and request.max_tokens <= 0:
        request.max_tokens = None
    if "" in request.stop:
        request.stop = [stop for stop in request.stop if stop]


def _check_media(request: ModelRequest, target: TargetFacts) -> None:
    for media in request.media:
        if not target.traits.takes(media.kind) and not media.is_text():
            raise bad_field(media.field, f"this model cannot take {media.kind} input")
        if media.url.startswith("gs://") and target.form != "gemini":
            raise media.refused(target.dialect.name)


def _name_lost_hints(request: ModelRequest, target: TargetFacts) -> None:
    """Lists in `adapted` the sampling settings that will be lost, since the dialect has no field for them."""
    for name in _HINTS:
        if name not in target.dialect.hints and getattr(request, name):
            request.note(name)


def _keep_cache_key(request: ModelRequest, target: TargetFacts) -> None:
    """Keeps `prompt_cache_key` only for OpenAI's models, since other servers may refuse the field."""
    if target.traits.maker != "openai":
        request.cache_key = None


def _allow_logprobs(request: ModelRequest, target: TargetFacts) -> None:
    """Refuses a request for logprobs that the target cannot give.

    Some models give none while they reason. Those are told not to reason, unless the client asked for both.
    """
    if request.logprobs is None:
        return
    traits = target.traits
    may_clash = traits.logprobs_without_reasoning and request.think is not False
    must_reason = request.think or traits.effort("none") != "none"
    if not (target.dialect.logprobs and traits.logprobs) or (may_clash and must_reason):
        raise bad_field(request.names.get("logprobs", "logprobs"), "this target cannot give logprobs")
    if may_clash and traits.reasons_by_default:
        request.think = False
        request.effort = "none"
        request.note("reasoning_off_for_logprobs")


def _drop_repeated_tools(request: ModelRequest, target: TargetFacts) -> None:
    """Drops exact repeats of a tool. OpenAI accepts those, but Anthropic, Bedrock and Gemini do not."""
    last = {tool.name: tool for tool in request.tools}
    if len(last) == len(request.tools) or target.form not in ("anthropic", "bedrock", "gemini"):
        return
    tools = [tool for tool in request.tools if tool is last[tool.name] or tool != last[tool.name]]
    if len(tools) < len(request.tools):
        request.tools = tools
        request.note("repeated_tools")


def _hide_forbidden_tools(request: ModelRequest, target: TargetFacts) -> None:
    """Removes the tools that `allowed_tools` leaves out, if the target has no field for such a list."""
    is_openais = target.traits.maker == "openai" and target.dialect.name in ("openai", "responses")
    has_field = is_openais or (target.form == "gemini" and request.tool_choice == "required")
    if not request.allowed_tools or has_field:
        return
    allowed = set(request.allowed_tools)
    tools = [tool for tool in request.tools if tool.name in allowed]
    if len(tools) < len(request.tools):
        request.note("forbidden_tools_hidden")
    request.tools = tools
    request.allowed_tools = None


def _move_media_out_of_results(request: ModelRequest, target: TargetFacts) -> None:
    """Moves images and files out of tool results and into the user's turn, if a result can hold only text."""
    if not request.media or (target.dialect.media_in_results and target.traits.media_in_results):
        return
    for message in request.messages:
        results = only(ToolResult, message.parts)
        moved = [media for result in results for media in only(Media, result.parts)]
        if not moved:
            continue
        for result in results:
            result.parts = [part for part in result.parts if not isinstance(part, Media)]
        others = (at for at, part in enumerate(message.parts) if not isinstance(part, ToolResult | CacheMark))
        at = next(others, len(message.parts))
        message.parts[at:at] = moved


# The passes run in this order.
PASSES: tuple[Callable[[ModelRequest, TargetFacts], None], ...] = (
    _mend_history,
    server_tools.force_lone_server_tool,
    _drop_void_settings,
    _check_media,
    _name_lost_hints,
    _keep_cache_key,
    _allow_logprobs,
    _drop_repeated_tools,
    _hide_forbidden_tools,
    server_tools.keep_server_tools,
    caching.set_cache_marks,
    _move_media_out_of_results,
    effort.add_output_limit,
    effort.choose_reasoning,
    converse.declare_tools,
    converse.drop_settings_at_high_effort,
)
