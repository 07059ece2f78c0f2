"""Checks a request to /v1/stream, which is then read as chat's is."""

from rawproxy.llm.formats.chat import read_request
from rawproxy.llm.node import Members, peek


def check(fields: Members) -> None:
    read_request.check(fields)
    if peek(fields, "n").value not in (None, 1):
        raise peek(fields, "n").bad("must be 1, since the unified events carry one choice")
    for name in "audio", "functions":
        if peek(fields, name).value:
            raise peek(fields, name).bad("has no place in the unified events")
    for tool in peek(fields, "tools").each():
        if tool["type"].value == "custom":
            raise tool.bad("a free-text tool has no place in the unified events")
