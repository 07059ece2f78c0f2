"""Writes a request for DashScope's native API."""

import dataclasses

from rawproxy.llm.formats.chat.write_request import chat_body
from rawproxy.llm.formats.common.write_request import Written, effort_changes, effort_for
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import BUDGETS, Json, ModelRequest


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
