"""One client's call, and how it becomes a request for a particular target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rawproxy.llm.adapt import choice
from rawproxy.llm.adapt.answer import RestoringDecoder
from rawproxy.llm.adapt.betas import fit_betas
from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.fit import fit
from rawproxy.llm.adapt.own_state import remove_own_state
from rawproxy.llm.adapt.rules import for_own_dialect, repaired
from rawproxy.llm.adapt.server_tools import served_by, without_tools
from rawproxy.llm.adapt.tailor import tailor
from rawproxy.llm.errors.failure import Code, Refused, Repair
from rawproxy.llm.formats.chat.decode import CompletionsDecoder
from rawproxy.llm.formats.chat.description import CHAT_DIALECT
from rawproxy.llm.formats.chat.read_request import refuse_extra_output
from rawproxy.llm.formats.common.decode import Reading, count
from rawproxy.llm.formats.common.description import Api, Dialect
from rawproxy.llm.formats.common.encode import Asked
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.custom.description import CUSTOM_DIALECT
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.formats.unified.description import UNIFIED_API
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.node import JsonNode, Members, bad_field, peek
from rawproxy.llm.outbound import Outbound, patched
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream.codec import Decoder, Encoder
from rawproxy.llm.traits import Traits

MAX_MODEL_CHARS = 256

_OUTPUT_LIMITS: dict[str, tuple[str, ...]] = {
    "max_completion_tokens": (),
    "max_tokens": (),
    "max_output_tokens": (),
    "generationConfig": ("maxOutputTokens",),
}


@dataclass(frozen=True, slots=True)
class Operation:
    """What a client's URL asks for."""

    api: Api
    path: str  # at a vendor of the same form
    relay_to: tuple[str, ...] = ()  # set where it is routed by model alone: the dialects whose vendors have it
    has_history: bool = True  # it takes a conversation, which may hold state of ours
    # Set where the URL says them, and the body need not.
    model: str | None = None
    stream: bool | None = None


class Call:
    """One client's request. It is parsed below its top level only when a target needs that."""

    __slots__ = ("_asked", "_fields", "_headers", "_marked", "_operation", "max_output", "model", "pinned", "stream")

    def __init__(self, operation: Operation, fields: Members, headers: Mapping[str, str], marked: bool) -> None:
        api = operation.api
        self.model = peek(fields, "model").need(str) if operation.model is None else operation.model
        if not 0 < len(self.model) <= MAX_MODEL_CHARS or not self.model.isprintable():
            raise bad_field("model", f"must be 1 to {MAX_MODEL_CHARS} printable characters")
        self.stream = bool(peek(fields, "stream").get(bool)) or api is UNIFIED_API
        if operation.stream is not None:
            self.stream = operation.stream
        if operation.relay_to:
            self.stream &= operation.path.endswith("/completions")
        else:
            api.check(fields)
        self.pinned = api.is_pinned(fields)
        limits = [count(peek(fields, name).value, *path) for name, path in _OUTPUT_LIMITS.items() if name in fields]
        self.max_output = max(limits, default=0) or None
        self._operation = operation
        self._fields = fields
        self._marked = marked
        self._headers = DIALECTS[api.form].passed_headers(headers)
        wants_usage = dig(peek(fields, "stream_options").value, ("include_usage",)) is True
        stored = peek(fields, "store").value is not False
        self._asked = Asked(self.model, self.stream, None, wants_usage, stored, api.wants_thoughts(fields))

    @property
    def form(self) -> str:
        return self._operation.api.form

    def encoder(self, request_id: str, now: int) -> Encoder:
        return self._operation.api.encoder(self._asked, request_id, now)

    def expect(self, outbound: Outbound) -> Outbound:
        """Tells this call's encoders how the request was translated. `prepare` does, unless it ran on a copy."""
        self._asked.expected = outbound.expected or self._asked.expected
        return outbound

    def prepare(
        self,
        profiles: Mapping[str, Profile],
        model: str,
        drop: frozenset[str],
        smooth: bool,
        served: frozenset[str] = frozenset(),
        cache: bool = True,
        repairs: Sequence[Repair] = (),
    ) -> Outbound:
        """The request for one target, in the client's own dialect if it has that. Raises Refused if none will do.

        `served` has the server tools that the route's targets have among them. `cache` allows marks of our own.
        `repairs` are what the target's refusals have revealed.
        """
        operation, own = self._operation, self.form
        if own not in profiles or repairs:
            served |= served_by([(profiles, model)], own)
        names = choice.serving(profiles, model, own)
        usual = names[0]
        if len(names) > 1 and not operation.relay_to:
            needed = choice.needed(profiles[usual], model, self._fields, DIALECTS[usual].form == own, repairs)
            names.sort(key=lambda name: name != needed)
        refusals = []
        for name in names:
            dialect, profile = DIALECTS[name], profiles[name]
            try:
                if operation.relay_to:
                    return self._relay_unchanged(dialect, profile, model, drop)
                outbound = dialect.form == own and self._as_it_is(dialect, profile, model, drop, smooth, repairs)
                if not outbound:
                    fitted = _for_model(profile, model, repairs)
                    outbound = self._translate(dialect, fitted, model, drop, served, cache)
            except Refused as refusal:
                refusals.append(refusal.failure)
                continue
            except RecursionError:
                raise Refused(Code.BAD_REQUEST, "the body is nested too deep") from None
            if name != usual and not refusals:
                outbound.adapted.insert(0, "dialect")
            return self.expect(outbound)
        raise Refused.of(refusals[0])

    def _translate(
        self, dialect: Dialect, profile: Profile, model: str, drop: frozenset[str], served: frozenset[str], cache: bool
    ) -> Outbound:
        request = self._operation.api.read(JsonNode(_parsed(without_tools(self._fields, drop))))
        request.settle()
        request = tailor(request, dialect, profile.traits, served, cache)
        written = dialect.write(request, model, profile)
        if dialect.whole_path and not self.stream:
            written.path = dialect.whole_path
        draft = fit(written.body, dialect.form, profile.traits)
        draft.adapted[:] = dict.fromkeys([*request.adapted, *written.adapted, *draft.adapted])
        is_only_asked = "tool_choice_by_instruction" in draft.adapted
        draft.undo.needs_search = is_only_asked and request.forced_server_tool == "web_search"
        written.body = patched(draft.body, profile.body)
        reading = Reading(profile, searches=any(tool.kind.startswith("web_") for tool in request.server_tools))
        outbound = _outbound(dialect, written, model, False, dialect.decoder(reading), draft)
        outbound.expected = request.expected()
        return outbound

    def _as_it_is(
        self,
        dialect: Dialect,
        profile: Profile,
        model: str,
        drop: frozenset[str],
        smooth: bool,
        repairs: Sequence[Repair],
    ) -> Outbound | None:
        """In the client's own form. None if a repair needs the answer read, and only a translation can do that."""
        fields, path = self._own_fields(profile, model, drop), self._operation.path
        relayed = dialect is not CUSTOM_DIALECT and self._operation.api is not UNIFIED_API
        traits = {} if relayed else _ready_for_events(fields, dialect, profile.models.traits(model))
        asks_usage = dialect is CHAT_DIALECT and profile.ask_usage and not self._asked.usage
        if asks_usage and self.stream:
            _ask_usage(fields)
        choices = count(peek(fields, "n").value) or 1
        draft, headers = None, self._headers
        if traits or repairs:
            base = replace(for_own_dialect(profile.models.traits(model), repairs), **traits)
            draft = fit(_parsed(fields), dialect.form, repaired(base, repairs))
            headers = fit_betas(headers, draft)
            fields = draft.body if draft.adapted else fields
        if draft and draft.undo and relayed:
            if choices > 1 or any(tool.get("type") not in (None, "function") for tool in draft.each("tools.*")):
                return None
            relayed, fields, path = False, fields | draft.layout.streaming, draft.layout.streaming_path or path
            if asks_usage and "stream_options" not in draft.traits.refuses:
                _ask_usage(fields)
        reading = Reading(profile, relayed, smooth, choices, asks_usage and self.stream)
        written = Written(path, patched(fields, profile.body), headers)
        decoder = dialect.decoder(reading) if self.stream or not relayed else None
        return _outbound(dialect, written, model, relayed, decoder, draft)

    def _relay_unchanged(self, dialect: Dialect, profile: Profile, model: str, drop: frozenset[str]) -> Outbound:
        operation = self._operation
        if dialect.name not in operation.relay_to:
            raise bad_field("model", f"this endpoint needs a target that speaks {' or '.join(operation.relay_to)}")
        decoder = None
        if self.stream:
            prompt = peek(self._fields, "prompt").value
            prompts = len(prompt) if isinstance(prompt, list) and not isinstance(dig(prompt, (0,)), int) else 1
            choices = prompts * (count(peek(self._fields, "n").value) or 1)
            reading = Reading(profile, True, choices=choices)
            # Mistral streams a fill-in-the-middle completion in the chunks of a chat.
            decoder = CompletionsDecoder(reading) if operation.path == "/completions" else CHAT_DIALECT.decoder(reading)
        written = Written(operation.path, self._own_fields(profile, model, drop), self._headers)
        return _outbound(dialect, written, model, True, decoder)

    def _own_fields(self, profile: Profile, model: str, drop: frozenset[str]) -> Members:
        fields = without_tools(self._fields, drop) | {"model": model}
        if self._operation.api.form == "gemini":
            del fields["model"]  # the dialect puts it in the URL
        if self._marked:
            remove_own_state(fields, self.form, _for_model(profile, model))
        return fields


def _for_model(profile: Profile, model: str, repairs: Sequence[Repair] = ()) -> Profile:
    return replace(profile, traits=repaired(profile.models.traits(model), repairs))


def _parsed(fields: Members) -> Members:
    return {name: peek(fields, name).value for name in fields}


def _ask_usage(fields: Members) -> None:
    fields["stream_options"] = (peek(fields, "stream_options").value or {}) | {"include_usage": True}


def _outbound(
    dialect: Dialect, written: Written, model: str, relayed: bool, decoder: Decoder | None, draft: Draft | None = None
) -> Outbound:
    written = dialect.address(written, model, decoder is not None)
    adapted = draft.adapted if draft else []
    if draft and draft.undo and decoder:
        decoder = RestoringDecoder(decoder, draft.undo, adapted)
    body = dumps(written.body)
    return Outbound(dialect.name, written.path, list(written.headers), body, relayed, decoder, adapted=adapted)


def _ready_for_events(fields: Members, dialect: Dialect, traits: Traits) -> dict[str, Any]:
    """Readies a chat body that goes as it stands, but whose answer is translated.

    Returns the traits that apply because the client sees our events, and not the vendor's own.
    """
    fields["stream"] = True
    tools = peek(fields, "tools")
    if dialect is CUSTOM_DIALECT:
        refuse_extra_output(JsonNode({name: peek(fields, name).value for name in fields if name != "messages"}))
        if tools.value:
            raise tools.bad("the custom dialect cannot carry tool calls back")
    needed: dict[str, Any] = {"think_tags": True} if traits.think_tags else {}
    if tools.value and traits.reasoning_content == "require":
        needed["reasoning_content"] = "require"
    return needed
