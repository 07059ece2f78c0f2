"""Writes a request for the custom dialect, which takes chat's form and answers with text alone."""

from rawproxy.llm.formats.chat.write_request import chat_body
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import ModelRequest, present


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    if request.tools:
        raise request.cannot("tools", "custom", "tool calls back")
    return Written("", chat_body(request, model, profile) | present(reasoning_effort=request.effort, stream=True))
