"""One client's call, and how it becomes a request for a particular target.

This module only calls the steps in turn. `adapt/__init__.py` lists them, with every place where a request changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import Raw

from rawproxy.llm.adapt import basic_form, choice, relay, streaming
from rawproxy.llm.adapt.adapt import adapt
from rawproxy.llm.adapt.answer import RestoringDecoder
from rawproxy.llm.adapt.fit import fit
from rawproxy.llm.adapt.provider_body import patched
from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.adapt.server_tools import served_by, without_tools
from rawproxy.llm.adapt.target import TargetFacts
from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.demand import read_demand
from rawproxy.llm.errors.failure import Code, Refused, Repair
from rawproxy.llm.formats.chat.decode import CompletionsDecoder
from rawproxy.llm.formats.chat.description import CHAT_DIALECT
from rawproxy.llm.formats.chat.write_request import CHAT_PATH
from rawproxy.llm.formats.common.decode import Reading, count
from rawproxy.llm.formats.common.description import Api, Dialect
from rawproxy.llm.formats.common.encode import Asked
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.custom.description import CUSTOM_DIALECT
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.formats.responses.custom_calls import CustomCallRelay, custom_tool_names
from rawproxy.llm.formats.responses.settings import echoed_settings
from rawproxy.llm.formats.responses.stored import with_compaction_trigger
from rawproxy.llm.formats.unified.description import UNIFIED_API
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.node import JsonNode, Members, bad_field, peek
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream.codec import Decoder, Encoder
from rawproxy.llm.text_calls.decoders import TextCallRelay
from rawproxy.llm.text_calls.offered import Offered, offered_in

MAX_MODEL_CHARS = 256


@dataclass(frozen=True, slots=True)
class Operation:
    """What a client's URL asks for."""

    api: Api
    path: str  # The operation's path at a vendor that speaks the same API.
    relay_to: tuple[str, ...] = ()  # If the operation is never translated, these are the dialects that have it.
    # True if the request holds a conversation, which may have ids and signatures that we made.
    has_history: bool = True
    # `model` and `stream` are set if the URL decides them. They then override the body.
    model: str | None = None
    stream: bool | None = None
    compacts: bool = False  # True for compaction. A target without that operation is asked to write a summary instead.


class Call:
    """One client's request. It is parsed below its top level only when a target needs that."""

    __slots__ = ("_fields", "_headers", "_marked", "_operation", "asked", "demand", "model", "pinned", "stream")

    def __init__(self, operation: Operation, fields: Members, headers: Mapping[str, str], marked: bool) -> None:
        """Checks the request's top level, and raises Refused if it is not valid.

        `marked` says that the body may hold ids or signatures that we made.
        """
        api = operation.api
        self.model = peek(fields, "model").need(str) if operation.model is None else operation.model
        if not 0 < len(self.model) <= MAX_MODEL_CHARS or not self.model.isprintable():
            raise bad_field("model", f"must be 1 to {MAX_MODEL_CHARS} printable characters")
        self.stream = ("stream" in fields and bool(peek(fields, "stream").get(bool))) or api is UNIFIED_API
        if operation.stream is not None:
            self.stream = operation.stream
        if operation.relay_to:
            self.stream &= operation.path.endswith("/completions")
        else:
            api.check(fields)
        self.pinned = api.is_pinned(fields)
        self.demand = read_demand(fields, api.form, has_prompts=operation.path == "/completions")
        self._operation = operation
        self._fields = fields
        self._marked = marked
        self._headers = DIALECTS[api.form].passed_headers(headers)
        options = peek(fields, "stream_options").value if "stream_options" in fields else None
        wants_usage = isinstance(options, dict) and options.get("include_usage") is True
        stored = "store" not in fields or peek(fields, "store").value is not False
        self.asked = Asked(self.model, self.stream, None, wants_usage, stored, api.wants_thoughts(fields))
        self.asked.compacts = operation.compacts

    @property
    def form(self) -> str:
        return self._operation.api.form

    @property
    def fields(self) -> Mapping[str, object]:
        """The members of the request's top level, unparsed. `node.peek` parses one."""
        return self._fields

    def encoder(self, request_id: str, now: int) -> Encoder:
        return self._operation.api.encoder(self.asked, request_id, now)

    def expect(self, outbound: Outbound) -> Outbound:
        """Tells this call's encoders how the request was translated, and returns `outbound`.

        `prepare` calls this method itself. But if `prepare` ran in the child process, it changed only a copy of the
        call, and the caller must call this method again.
        """
        self.asked.expected = outbound.expected or self.asked.expected
        self.asked.settings = outbound.settings or self.asked.settings
        return outbound

    def text_call_tools(self, profile: Profile, model: str) -> Offered | None:
        """Returns the tools of a chat request, if this model may write its calls to them as text."""
        if "tools" not in self._fields or self._operation.path != CHAT_PATH:
            return None
        if not profile.models.traits(model).text_tool_calls:
            return None
        body = {name: peek(self._fields, name).value for name in ("tools", "tool_choice")}
        return offered_in(body, CHAT_DIALECT.layout)

    def custom_tools(self, profile: Profile, model: str) -> frozenset[str]:
        """Returns the names of a Responses request's custom tools, if this model may call them as functions."""
        if self.form != "responses" or "tools" not in self._fields or profile.models.traits(model).maker == "openai":
            return frozenset()
        tools = self._fields["tools"]
        # A search of the raw bytes saves parsing the tools of most requests.
        if isinstance(tools, Raw) and b'"custom"' not in bytes(tools):
            return frozenset()
        return custom_tool_names(peek(self._fields, "tools").value)

    def prepare(
        self,
        profiles: Mapping[str, Profile],
        model: str,
        drop: frozenset[str],
        smooth: bool,
        served: frozenset[str] = frozenset(),
        cache: bool = True,
        repairs: Sequence[Repair] = (),
        adapts: bool = True,
    ) -> Outbound:
        """Returns the request for one target, in the client's own dialect if possible. Raises Refused if none will do.

        `served` has the server tools that the route's targets have among them. `cache` allows cache marks of our own.
        `repairs` are what the target's refusals have revealed. Without `adapts`, a relayed answer's text stays text.
        """
        form = self.form
        names = choice.serving(profiles, model, form)
        usual = names[0]
        if len(names) > 1 and not self._operation.relay_to:
            needed = choice.needed(profiles[usual], model, self._fields, DIALECTS[usual].form == form, repairs)
            names.sort(key=lambda name: name != needed)
        refusals = []
        for name in names:
            dialect = DIALECTS[name]
            profile = profiles[name]
            outbound = None
            try:
                if self._operation.relay_to and (dialect.form == form or not self._operation.compacts):
                    return self._relay_unchanged(dialect, profile, model, drop, repairs)
                if dialect.form == form and repairs:
                    outbound = self._in_basic_form(dialect, profile, model, drop, cache, repairs)
                if dialect.form == form and outbound is None:
                    outbound = self._relay(dialect, profile, model, drop, smooth, repairs, adapts)
                if outbound is None:
                    traits = repaired(profile.models.traits(model), repairs)
                    target = TargetFacts(dialect, traits, served | served_by([(profiles, model)], form), cache)
                    outbound = self._translate(target, replace(profile, traits=traits), model, drop)
            except Refused as refusal:
                refusals.append(refusal.failure)
                continue
            except RecursionError:
                raise Refused(Code.BAD_REQUEST, "the body is nested too deep") from None
            if name != usual and not refusals:
                outbound.adapted.insert(0, "dialect")
            return outbound if outbound.expected is None else self.expect(outbound)
        raise Refused.of(refusals[0])

    def _translate(self, target: TargetFacts, profile: Profile, model: str, drop: frozenset[str]) -> Outbound:
        dialect = target.dialect
        body = _parsed(without_tools(self._fields, drop))
        if self._operation.compacts:
            body = with_compaction_trigger(body)
        request = self._operation.api.read(JsonNode(body))
        adapt(request, target)
        written = dialect.write(request, model, profile)
        written.adapted = request.adapted
        undo = fit(written, dialect.form, target.traits, request)

        if dialect.whole_path and not self.stream:
            written.path = dialect.whole_path
        elif target.traits.streaming == "never":
            streaming.ask_for_whole_answer(written, dialect)
        if target.traits.text_tool_calls and request.tools and request.tool_choice != "none":
            undo.text_calls = offered_in(written.body, dialect.layout)
        is_only_asked = "tool_choice_by_instruction" in written.adapted
        undo.needs_search = is_only_asked and request.forced_server_tool == "web_search"
        reading = Reading(profile, searches=any(tool.kind.startswith("web_") for tool in request.server_tools))
        outbound = _outbound(dialect, written, profile, model, False, dialect.decoder(reading), undo)
        outbound.expected = request.expected()
        if self.form == "responses":
            outbound.settings = echoed_settings(self._fields | ({} if self.asked.storable else {"store": False}))
        return outbound

    def _in_basic_form(
        self,
        dialect: Dialect,
        profile: Profile,
        model: str,
        drop: frozenset[str],
        cache: bool,
        repairs: Sequence[Repair],
    ) -> Outbound | None:
        """Returns the request translated into the client's own dialect, or None if that is needless or impossible.

        Such a translation uses only the API's basic features, for a server that knows no others.
        """
        traits = repaired(profile.models.traits(model), repairs)
        if not basic_form.is_needed(self._fields, dialect.form, traits):
            return None
        target = TargetFacts(dialect, traits, may_add_cache_marks=cache)
        try:
            outbound = self._translate(target, replace(profile, traits=traits), model, drop)
        except Refused:
            return None
        outbound.adapted.insert(0, "basic_form")
        if not traits.basic_form:  # No rule asked for the basic form, so it was the last-resort repair.
            outbound.made_plain |= {"history"}
            outbound.adapted[:] = dict.fromkeys(["plain_form", *outbound.adapted])
        return outbound

    def _relay(
        self,
        dialect: Dialect,
        profile: Profile,
        model: str,
        drop: frozenset[str],
        smooth: bool,
        repairs: Sequence[Repair],
        adapts: bool,
    ) -> Outbound | None:
        """Returns the request in the client's own form, or None if a repair needs a full translation."""
        fields = relay.for_target(self._fields, dialect.form, profile, model, drop, self._marked)
        written = Written(self._operation.path, fields, self._headers)
        if dialect is CUSTOM_DIALECT:
            relay.refuse_what_text_cannot_answer(fields)
        # With the custom dialect or the unified API, the request is already in the vendor's form, but we write the
        # client's events ourselves.
        is_relayed = dialect is not CUSTOM_DIALECT and self._operation.api is not UNIFIED_API
        if not is_relayed:
            fields["stream"] = True
        asks_usage = dialect is CHAT_DIALECT and profile.ask_usage and not self.asked.usage
        if asks_usage and self.stream:
            streaming.ask_for_usage(fields)
        choices = (count(peek(fields, "n").value) or 1) if "n" in fields else 1

        undo = None
        if traits := relay.traits_to_fit(fields, profile, model, repairs, is_relayed):
            if not traits.media_in_results:
                return None  # Only a translation moves a result's media into a turn of the user's.
            written.body = _parsed(fields)
            undo = fit(written, dialect.form, traits)
            if traits.streaming == "always" and not self.stream:
                written.adapted.append(streaming.STREAMED)
            if not written.adapted:
                written.body = fields  # Fitting changed nothing, so the client's own unparsed members are sent.
            if is_relayed and (undo or streaming.STREAMED in written.adapted):
                # We must now read the answer as a stream of events, and write it for the client ourselves.
                if choices > 1 or relay.has_other_tools(fields):
                    return None
                is_relayed = False
                streaming.ask_for_stream(written, dialect)
                if asks_usage and "stream_options" not in traits.refuses:
                    streaming.ask_for_usage(written.body)

        decoder: Decoder | None = None
        if self.stream or not is_relayed:
            if traits and traits.streaming == "never":
                streaming.ask_for_whole_answer(written, dialect)
            reading = Reading(profile, is_relayed, smooth, choices, asks_usage and self.stream)
            offered = self.text_call_tools(profile, model) if adapts or not is_relayed else None
            if offered and is_relayed:
                decoder = TextCallRelay(reading, offered, written.adapted)
            elif is_relayed and adapts and (custom := self.custom_tools(profile, model)):
                decoder = CustomCallRelay(reading, custom, written.adapted)
            else:
                decoder = dialect.decoder(reading)
            if offered and not is_relayed:
                undo = undo or Undo()
                undo.text_calls = offered
        return _outbound(dialect, written, profile, model, is_relayed, decoder, undo)

    def _relay_unchanged(
        self, dialect: Dialect, profile: Profile, model: str, drop: frozenset[str], repairs: Sequence[Repair]
    ) -> Outbound:
        """Writes an operation that is never translated or fitted.

        The provider's `body` is for chat, so it is not applied.
        """
        operation = self._operation
        if dialect.name not in operation.relay_to:
            raise bad_field("model", f"this endpoint needs a target that speaks {' or '.join(operation.relay_to)}")
        fields = relay.for_target(self._fields, self.form, profile, model, drop, self._marked)
        # Mistral's fill-in-the-middle completion is streamed as chat frames, and reports its usage unasked.
        is_legacy = operation.path == "/completions"
        asks_usage = is_made_plain = False
        if self.stream and is_legacy and profile.ask_usage and not self.asked.usage:
            traits = repaired(profile.models.traits(model), repairs)
            # The question is our only addition to this request, so the last-resort repair is to leave it out.
            is_made_plain = bool(traits.plain_form)
            asks_usage = not is_made_plain and "stream_options" not in traits.refuses
        if asks_usage:
            streaming.ask_for_usage(fields)

        decoder = None
        if self.stream:
            reading = Reading(profile, True, choices=_completion_choices(fields), withhold_usage=asks_usage)
            decoder = CompletionsDecoder(reading) if is_legacy else CHAT_DIALECT.decoder(reading)
        written = dialect.address(Written(operation.path, fields, self._headers), model, self.stream)
        outbound = Outbound(dialect.name, written.path, list(written.headers), dumps(written.body), True, decoder)
        if is_made_plain:
            outbound.made_plain = frozenset(["stream_options"])
        return outbound


def _completion_choices(fields: Members) -> int:
    """Returns how many choices a text completion will have: `n` for each prompt. A list of tokens is one prompt."""
    prompt = peek(fields, "prompt").value
    prompts = len(prompt) if isinstance(prompt, list) and not isinstance(dig(prompt, (0,)), int) else 1
    return prompts * (count(peek(fields, "n").value) or 1)


def _parsed(fields: Members) -> Members:
    return {name: peek(fields, name).value for name in fields}


def _outbound(
    dialect: Dialect,
    written: Written,
    profile: Profile,
    model: str,
    is_relayed: bool,
    decoder: Decoder | None,
    undo: Undo | None,
) -> Outbound:
    """Applies the provider's `body` setting and the dialect's address, and returns the request encoded as JSON."""
    if profile.body:
        written.body = patched(written.body, profile.body)
    adapted = written.adapted
    if undo and decoder:
        decoder = RestoringDecoder(decoder, undo, adapted)
    sent = dialect.address(written, model, decoder is not None and streaming.WHOLE_ANSWER not in adapted)
    outbound = Outbound(
        dialect.name, sent.path, list(sent.headers), dumps(sent.body), is_relayed, decoder, None, adapted
    )
    if written.made_plain:
        outbound.made_plain = frozenset(written.made_plain)
    return outbound
