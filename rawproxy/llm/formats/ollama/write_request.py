"""Writes a request for Ollama's native API."""

from rawproxy.llm.formats.chat.write_request import asked_logprobs, chat_messages, chat_tool, sampling
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json, ModelRequest, ToolUse, present
from rawproxy.llm.traits import Traits


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    for media in request.media:
        if media.url or not (media.kind == "image" or media.is_text()):
            raise media.refused("ollama")
    is_forced = request.tool_choice == "required"
    if is_forced and profile.traits.forced_tool != "never":
        raise request.cannot("tool_choice", "ollama", "a demand for a tool")
    calls = {call.id: call for call in request.calls}
    options = present(num_predict=request.max_tokens, stop=request.stop or None, top_k=request.top_k)
    body = present(
        model=model,
        messages=[_from_chat(message, calls) for message in chat_messages(request, profile)],
        tools=[chat_tool(tool) for tool in request.tools] if request.tools and request.tool_choice != "none" else None,
        # Ollama has no such field. `fit` takes it out, and puts the demand in the system prompt.
        tool_choice=present(type="tool", name=request.forced_tool) if is_forced else None,
        format=request.output and (request.output.schema or "json"),
        think=_think(request, profile.traits),
        options=options | sampling(request) or None,
        truncate=False if profile.traits.cuts_prompt else None,
        stream=True,
        **asked_logprobs(request),
    )
    return Written("/api/chat", body)


def _from_chat(message: Json, calls: dict[str, ToolUse]) -> Json:
    """Converts a chat message to Ollama's form, which has one text, a list of images, and objects for arguments."""
    content = message["content"] or ""
    images = []
    if isinstance(content, list):
        images = [part["image_url"]["url"].rpartition(",")[2] for part in content if "image_url" in part]
        content = "\n\n".join(part["text"] for part in content if "text" in part)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = calls[call["id"]].arguments_json()
    thinking = message.pop("reasoning_content", None)
    tool_name = calls[message["tool_call_id"]].name if message["role"] == "tool" else None
    return message | present(images=images or None, content=content, thinking=thinking, tool_name=tool_name)


def _think(request: ModelRequest, traits: Traits) -> bool | str | None:
    """Returns the value of `think`: a level for the few models that take one, or else a boolean.

    A model that cannot think refuses `true`, so that is sent only if the client stated an effort.
    """
    if request.effort in (None, "none"):
        return False if request.think is False else None
    return request.effort if traits.reasoning == "effort" else True
