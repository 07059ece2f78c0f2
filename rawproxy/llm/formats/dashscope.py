"""Alibaba's native DashScope API: chat's messages and tools, in an envelope of its own."""

import dataclasses
import re

from rawproxy.llm.events import Channel, Delta, Event, Frame, Search
from rawproxy.llm.formats.chat.decode import FINISHES
from rawproxy.llm.formats.chat.tool_calls import Calls
from rawproxy.llm.formats.chat.write_request import chat_body
from rawproxy.llm.formats.common.decode import (
    Reading,
    Written,
    effort_changes,
    effort_for,
    ending,
    logprobs,
    sources,
    string,
)
from rawproxy.llm.formats.common.dialect import Dialect, Format
from rawproxy.llm.formats.common.layout import chat_layout, untyped_text
from rawproxy.llm.formats.common.usage import dashscope_usage
from rawproxy.llm.jsonio import dig
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import BUDGETS, Json, ModelRequest
from rawproxy.llm.stream.codec import Decoder


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    media = [each for each in request.media() if not each.is_text()]
    for each in media:
        if each.kind == "document":
            raise each.refused("dashscope")
    traits = dataclasses.replace(profile.traits, extra_parts=("audio_url", "video_url"))
    parameters = chat_body(request, model, dataclasses.replace(profile, traits=traits))
    messages = parameters.pop("messages")
    for name in "model", "frequency_penalty":
        parameters.pop(name, None)
    if parameters.get("tool_choice") == "required":
        if len(request.tools) > 1:
            raise request.cannot("tool_choice", "dashscope", "a demand for any one of several tools")
        parameters["tool_choice"] = {"type": "function", "function": {"name": request.tools[0].name}}
    effort = effort_for(request, traits)
    if effort == "none" or (effort is None and request.think is False):
        parameters["enable_thinking"] = False
    elif effort:
        parameters |= {"enable_thinking": True, "thinking_budget": traits.budget(request.budget or BUDGETS[effort])}
    if request.server_tools:
        options = {"enable_source": True, "forced_search": bool(request.forced_server_tool) or not request.tools}
        parameters |= {"enable_search": True, "search_options": options}
    multimodal = bool(media) or traits.multimodal_path
    if multimodal:
        for message in messages:
            content = message["content"]
            message["content"] = (
                [_part(each) for each in content] if isinstance(content, list) else [{"text": content or ""}]
            )
    parameters |= {"result_format": "message", "incremental_output": True}
    return Written(
        f"/services/aigc/{'multimodal' if multimodal else 'text'}-generation/generation",
        {"model": model, "input": {"messages": messages}, "parameters": parameters},
        (("X-DashScope-SSE", "enable"),),
        effort_changes(request, effort),
    )


def _part(part: Json) -> Json:
    inner = part[part["type"]]
    if part["type"] == "text":
        return {"text": inner}
    if part["type"] == "input_audio":
        return {"audio": f"data:audio/{inner['format']};base64,{inner['data']}"}
    return {part["type"].removesuffix("_url"): inner["url"]}


_MEMBERS = {Channel.TEXT: "content", Channel.REASONING: "reasoning_content", Channel.ARGUMENTS: "arguments"}


class DashScopeDecoder(Decoder):
    __slots__ = ("_calls", "_searches")

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._calls = Calls()
        self._searches = reading.searches  # until its results have come

    def decode(self, frame: Frame) -> list[Event]:
        output = frame.json.get("output") or {}
        choice = (output.get("choices") or [output])[0]
        message = choice.get("message") or {"content": output.get("text")}
        content = message.get("content")
        if isinstance(content, list):
            content = "".join(string(part.get("text")) for part in content)
        texts = (message.get("reasoning_content"), Channel.REASONING), (content, Channel.TEXT)
        events: list[Event] = [Delta(string(text), channel) for text, channel in texts if text]
        events += logprobs(dig(choice, ("logprobs", "content")))
        if self._searches and (pages := dig(output, ("search_info", "search_results"))):
            self._searches = False
            events.insert(0, Search("", sources(pages)))
        events += self._calls.events(message.get("tool_calls") or [])
        if len(events) == 1 and isinstance(events[0], Delta):
            events[0].path = ("output", "choices", 0, "message", _MEMBERS[events[0].channel])
        if usage := frame.json.get("usage"):
            events.append(dashscope_usage(usage))
        if (reason := string(choice.get("finish_reason"))) not in ("", "null"):
            self.finished = True
            events.append(ending(reason, FINISHES))
        return events


def _sample(prompt: str) -> Written:
    body = {"input": {"messages": [{"role": "user", "content": prompt}]}, "parameters": {"incremental_output": True}}
    return Written("-generation/generation", body, (("X-DashScope-SSE", "enable"),))


DIALECT = Dialect(
    name="dashscope",
    form="dashscope",
    layout=chat_layout("input.messages", "parameters.", untyped_text, budget="parameters.thinking_budget"),
    write=write,
    decoder=DashScopeDecoder,
    base_path=lambda path, sharing: re.sub("/compatible-mode/v1$", "/api/v1", path) or "/api/v1",
    endpoint="/services/aigc/.*",
    server_tools=("web_search",),
    hints=("seed", "presence_penalty"),
    logprobs=True,
    sample=_sample,
    format=Format(
        "dashscope",
        marks=("output.choices", "output.finish_reason=*"),
        text=(
            "output.text",
            *(f"output.choices.*.message.{path}" for path in ("content", "content.*.text", "reasoning_content")),
        ),
        ends=("output.finish_reason", "output.choices.*.finish_reason"),
        other=("output.choices.*.message.tool_calls",),
        may_repeat=True,
    ),
)
