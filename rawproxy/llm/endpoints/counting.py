"""Counts a request's tokens at a vendor that has an endpoint for it, in whichever API the client asked.

The request is written as it would be for an answer, and then the members that only an answer needs are removed.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rawproxy.llm.call import Call, Operation
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.formats.common.description import Api
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.gemini.proto import spelling
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.jsonio import dig, dumps, loads, split_object
from rawproxy.llm.node import Members, bad_field, peek
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import present

# A refusal with this code means that the target cannot count the request. If none can, the client gets an estimate.
NO_COUNT = Code.NOT_FOUND


class CountingEndpoint(NamedTuple):
    """One API's endpoint for counting."""

    path: str
    members: tuple[str, ...]  # The only members of a translated request that the endpoint accepts.
    total: str  # This member of the answer has the count.
    kind: str | None = None  # The value of the answer's `object`, if it has one.


COUNTERS = {
    "anthropic": CountingEndpoint(
        "/v1/messages/count_tokens", ("model", "system", "messages", "tools", "tool_choice", "thinking"), "input_tokens"
    ),
    "responses": CountingEndpoint(
        "/responses/input_tokens",
        ("model", "instructions", "input", "tools", "tool_choice", "reasoning", "text"),
        "input_tokens",
        "response.input_tokens",
    ),
    "gemini": CountingEndpoint(":countTokens", ("systemInstruction", "contents", "tools"), "totalTokens"),
    "bedrock": CountingEndpoint(
        "/count-tokens", ("system", "messages", "toolConfig", "additionalModelRequestFields"), "inputTokens"
    ),
}
_COUNTING_DIALECTS = (*COUNTERS, "vertex-anthropic")
# Gemini's API takes members other than `contents` only inside this wrapper. Vertex takes them at the top level.
_WRAPPER = "generateContentRequest"
# Matches the prefix of an inference profile, such as `us.`. The prefix is removed, since Bedrock counts tokens only for
# a foundation model.
_GEOGRAPHY = re.compile(r"^[a-z-]+\.(?=anthropic\.)")


class CountingCall(Call):
    __slots__ = ()

    def __init__(self, operation: Operation, fields: Members, headers: Mapping[str, str], marked: bool) -> None:
        super().__init__(operation, _unwrapped(fields) if operation.api.form == "gemini" else fields, headers, marked)

    def prepare(self, profiles: Mapping[str, Profile], model: str, *settings: Any, **named: Any) -> Outbound:
        counting = {name: replace(profile, body={}) for name, profile in profiles.items() if name in _COUNTING_DIALECTS}
        if "bedrock" in counting and counting["bedrock"].models.traits(model).maker != "anthropic":
            del counting["bedrock"]  # Bedrock counts tokens only for Claude.
        if self.form == "anthropic" and "anthropic" not in counting and not peek(self._fields, "messages").value:
            raise bad_field("messages", "is required, as no target that speaks anthropic gets this request as it is")
        if not counting:
            raise Refused(NO_COUNT, "this target has no endpoint that counts tokens")
        try:
            outbound = super().prepare(counting, model, *settings, **named)
        except Refused as refusal:
            raise Refused(NO_COUNT, refusal.failure.message) from None
        if not outbound.same_dialect:
            outbound = _only_to_count(outbound, model)
        if outbound.dialect == "gemini" and profiles["gemini"].vendor != "vertex":
            outbound.body = _wrapped(outbound.body, model)
        return outbound


def unchecked(api: Api) -> Api:
    """Returns the API without its checks, which ask for members such as `max_tokens` that a count does not need."""
    return replace(api, check=lambda fields: None)


def _only_to_count(outbound: Outbound, model: str) -> Outbound:
    dialect = DIALECTS[outbound.dialect]
    counter = COUNTERS[dialect.form]
    members = split_object(outbound.body) | {"model": model}
    body: Members = {name: members[name] for name in counter.members if name in members}
    if dialect.form == "bedrock":
        body = {"input": {"converse": body}}
        model = _GEOGRAPHY.sub("", model)
    written = dialect.address(Written(counter.path, body, tuple(outbound.headers)), model, False)
    return Outbound(dialect.name, written.path, list(written.headers), dumps(written.body), False, None)


def _unwrapped(fields: Members) -> Members:
    name = spelling(fields, _WRAPPER)
    try:
        return split_object(bytes(fields[name])) if name in fields else fields
    except ValueError:
        raise bad_field(name, "must be an object") from None


def _wrapped(body: bytes, model: str) -> bytes:
    members = split_object(body)
    if members.keys() == {"contents"}:
        return body
    return dumps({_WRAPPER: {"model": f"models/{model.removeprefix('models/')}", **members}})


def count_body(tokens: int, form: str) -> bytes:
    return dumps(present(object=COUNTERS[form].kind) | {COUNTERS[form].total: tokens})


def reworded(document: bytes, form: str) -> bytes:
    """Rewrites any vendor's count in the client's form. Returns no bytes if the document holds no count."""
    answer = loads(document)
    totals = (dig(answer, (counter.total,)) for counter in COUNTERS.values())
    return next((count_body(total, form) for total in totals if type(total) is int), b"")
