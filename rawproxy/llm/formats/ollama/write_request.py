"""Writes a request for Ollama's native API."""

from rawproxy.llm.formats.chat.write_request import asked_logprobs, chat_messages, chat_tool, sampling
from rawproxy.llm.formats.common.write_request import Written, effort_changes, effort_for
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json, ModelRequest, present
from rawproxy.llm.traits import Traits


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    for media in request.media():
        if media.url or not (media.kind == "image" or media.is_text()):
            raise media.refused("ollama")
    if request.tool_choice == "required":
        raise request.cannot("tool_choice", "ollama", "a demand for a tool")
    uses = iter(request.uses())
    messages, names = chat_messages(request, profile), request.tool_names()
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = next(uses).arguments_object()
        _flatten(message, names)
    effort = effort_for(request, profile.traits)
    body = present(
        model=model,
        messages=messages,
        tools=[chat_tool(tool) for tool in request.tools] if request.tools and request.tool_choice != "none" else None,
        format=request.output and (request.output.schema or "json"),
        think=_think(request, effort, profile.traits),
        options=present(
            num_predict=request.max_tokens, stop=request.stop or None, top_k=request.top_k, **sampling(request)
        )
        or None,
        truncate=False if profile.traits.cuts_prompt else None,
        stream=True,
        **asked_logprobs(request),
    )
    return Written("/api/chat", body, (), effort_changes(request, effort))


def _flatten(message: Json, names: dict[str, str]) -> None:
    content = message["content"] or ""
    if isinstance(content, list):
        images = [part["image_url"]["url"].rpartition(",")[2] for part in content if "image_url" in part]
        message |= present(images=images or None)
        content = "\n\n".join(part["text"] for part in content if "text" in part)
    thinking, tool_name = message.pop("reasoning_content", None), names.get(message.get("tool_call_id", ""))
    message |= present(content=content, thinking=thinking, tool_name=tool_name)


def _think(request: ModelRequest, effort: str | None, traits: Traits) -> bool | str | None:
    """A model that cannot think refuses `true`, so that is sent only for a stated effort. Few models take levels."""
    if effort in (None, "none"):
        return False if request.think is False else None
    return effort if traits.reasoning == "effort" else True
