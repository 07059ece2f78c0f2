"""What is settled about a translated request before any dialect writes it: whether the target can serve it, and how."""

from msgspec.structs import replace

from rawproxy.llm.adapt.caching import with_marks
from rawproxy.llm.adapt.server_tools import with_server_tools
from rawproxy.llm.formats.common.description import Dialect
from rawproxy.llm.node import bad_field
from rawproxy.llm.request import ModelRequest
from rawproxy.llm.traits import Traits

_HINTS = ("top_k", "seed", "presence_penalty", "frequency_penalty")


def tailor(
    request: ModelRequest, dialect: Dialect, traits: Traits, served: frozenset[str], cache: bool
) -> ModelRequest:
    """`served` has the server tools that some target of the route has. Raises Refused if this one is to be skipped."""
    for media in request.media():
        if not traits.takes(media.kind) and not media.is_text():
            raise bad_field(media.field, f"this model cannot take {media.kind} input")
        if media.url.startswith("gs://") and dialect.form != "gemini":
            raise media.refused(dialect.name)
    if left_out := [name for name in _HINTS if name not in dialect.hints and getattr(request, name)]:
        request = replace(request, adapted=request.adapted + left_out)
    if request.logprobs is not None:
        request = _for_logprobs(request, dialect, traits)
    if dialect.form in ("anthropic", "bedrock", "gemini"):
        request = _without_repeats(request)
    if request.allowed_tools:
        request = _narrowed(request, request.allowed_tools, dialect, traits)
    return with_marks(with_server_tools(request, dialect, traits, served), traits, cache)


def _for_logprobs(request: ModelRequest, dialect: Dialect, traits: Traits) -> ModelRequest:
    """A model that gives none while it reasons is told not to, unless the client asked for both."""
    clash = traits.logprobs_without_reasoning and request.think is not False
    if not (dialect.logprobs and traits.logprobs) or (clash and (request.think or traits.effort("none") != "none")):
        raise bad_field(request.names.get("logprobs", "logprobs"), "this target cannot give logprobs")
    if clash and traits.reasons_by_default:
        return replace(request, think=False, effort="none", adapted=[*request.adapted, "reasoning_off_for_logprobs"])
    return request


def _without_repeats(request: ModelRequest) -> ModelRequest:
    """OpenAI takes a tool that is declared twice, word for word, and these vendors do not."""
    last = {tool.name: tool for tool in request.tools}
    tools = [tool for tool in request.tools if tool is last[tool.name] or tool != last[tool.name]]
    if len(tools) == len(request.tools):
        return request
    return replace(request, tools=tools, adapted=[*request.adapted, "repeated_tools"])


def _narrowed(request: ModelRequest, allowed: list[str], dialect: Dialect, traits: Traits) -> ModelRequest:
    """Where no field can forbid a tool, the only sure way is not to show it."""
    if traits.maker == "openai" and dialect.name in ("openai", "responses"):
        return request
    if dialect.form == "gemini" and request.tool_choice == "required":
        return request
    names = set(allowed)
    tools = [tool for tool in request.tools if tool.name in names]
    hidden = ["forbidden_tools_hidden"] if len(tools) < len(request.tools) else []
    return replace(request, tools=tools, allowed_tools=None, adapted=request.adapted + hidden)
