"""Ollama's native chat API: chat's messages with changes, answered a JSON document a line."""

from dataclasses import replace

from rawproxy.llm.events import Channel, Delta, End, Event, Frame, Usage
from rawproxy.llm.formats.chat.write_request import HINTS, asked_logprobs, chat_messages, chat_tool, sampling
from rawproxy.llm.formats.common.decode import (
    Reading,
    Written,
    count,
    effort_changes,
    effort_for,
    ending,
    logprobs,
    string,
    whole_call,
)
from rawproxy.llm.formats.common.dialect import Dialect, Format
from rawproxy.llm.formats.common.layout import chat_layout
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json, ModelRequest, present
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.traits import Traits

_TEXTS = {"thinking": Channel.REASONING, "content": Channel.TEXT}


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


class OllamaDecoder(Decoder):
    __slots__ = ("_calls",)
    ndjson = True

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._calls = 0

    def decode(self, frame: Frame) -> list[Event]:
        line = frame.json
        message = line.get("message") or {}
        names = [name for name in _TEXTS if string(message.get(name))]
        if len(names) == 1 and not (message.get("tool_calls") or line.get("done") or line.get("logprobs")):
            return [Delta(message[names[0]], _TEXTS[names[0]], path=("message", names[0]))]
        events: list[Event] = [Delta(message[name], _TEXTS[name]) for name in names]
        events += logprobs(line.get("logprobs"))
        for call in message.get("tool_calls") or ():
            self._calls += 1
            events += whole_call(self._calls, call | call["function"], call["function"].get("arguments"))
        if line.get("done"):
            if "eval_count" in line or "prompt_eval_count" in line:
                events.append(Usage(count(line, "prompt_eval_count"), count(line, "eval_count")))
            events += [ending(string(line.get("done_reason")), {"length": "length"}), End()]
        return events


DIALECT = Dialect(
    name="ollama",
    form="ollama",
    layout=replace(
        chat_layout("messages", "", max_tokens="options.num_predict", reasoning="think"), options="options."
    ),
    write=write,
    decoder=OllamaDecoder,
    base_path=lambda path, sharing: path.removesuffix("/v1").removesuffix("/api"),
    endpoint="/api/(?:chat|generate)",
    telltales=("/api/chat",),
    hints=("top_k", *HINTS),
    logprobs=True,
    sample=lambda prompt: Written("/api/chat", {"messages": [{"role": "user", "content": prompt}], "stream": True}),
    format=Format(
        "ollama",
        marks=("created_at",),
        needs="done",
        text=("message.content", "message.thinking", "response", "thinking"),
        ends=("done",),
        other=("message.tool_calls",),
    ),
)
