"""Writes a request for DashScope's native API, which holds chat's messages and parameters in objects of their own."""

from dataclasses import replace

from rawproxy.llm.formats.chat.write_request import chat_body
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json, ModelRequest


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    media = [each for each in request.media if not each.is_text()]
    for each in media:
        if each.kind == "document":
            raise each.refused("dashscope")
    if media:
        profile = replace(profile, traits=replace(profile.traits, extra_parts=("audio_url", "video_url")))
    parameters = chat_body(request, model, profile)
    messages = parameters.pop("messages")
    for name in "model", "frequency_penalty":
        parameters.pop(name, None)
    if parameters.get("tool_choice") == "required":
        if len(request.tools) > 1:
            raise request.cannot("tool_choice", "dashscope", "a demand for any one of several tools")
        parameters["tool_choice"] = {"type": "function", "function": {"name": request.tools[0].name}}
    if request.turns_reasoning_off:
        parameters["enable_thinking"] = False
    elif request.effort:
        parameters |= {"enable_thinking": True, "thinking_budget": request.budget}
    if request.server_tools:
        options = {"enable_source": True, "forced_search": bool(request.forced_server_tool) or not request.tools}
        parameters |= {"enable_search": True, "search_options": options}
    is_multimodal = bool(media) or profile.traits.multimodal_path
    if is_multimodal:
        for message in messages:
            message["content"] = _multimodal_content(message["content"])
    parameters |= {"result_format": "message", "incremental_output": True}
    return Written(
        f"/services/aigc/{'multimodal' if is_multimodal else 'text'}-generation/generation",
        {"model": model, "input": {"messages": messages}, "parameters": parameters},
        (("X-DashScope-SSE", "enable"),),
    )


def _multimodal_content(content: str | list[Json] | None) -> list[Json]:
    return [_part(part) for part in content] if isinstance(content, list) else [{"text": content or ""}]


def _part(part: Json) -> Json:
    inner = part[part["type"]]
    if part["type"] == "text":
        return {"text": inner}
    if part["type"] == "input_audio":
        return {"audio": f"data:audio/{inner['format']};base64,{inner['data']}"}
    return {part["type"].removesuffix("_url"): inner["url"]}
