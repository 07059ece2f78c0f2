"""Writes a request for the custom dialect."""

from rawproxy.llm.formats.chat.write_request import chat_body, chat_effort
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import ModelRequest, present


def write(request: ModelRequest, model: str, profile: Profile) -> Written:
    if request.tools:
        raise request.cannot("tools", "custom", "tool calls back")
    body = chat_body(request, model, profile) | present(
        reasoning_effort=chat_effort(request, profile.traits), stream=True
    )
    return Written("", body)
