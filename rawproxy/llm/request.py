"""The one request that every API is read into and every dialect is written from."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import dig, dumps, raw_object
from rawproxy.llm.media import Media
from rawproxy.llm.node import JsonNode, bad_field
from rawproxy.llm.tags import MARK

T = TypeVar("T")
Json = dict[str, Any]

JSON_ONLY = "Answer with one JSON object and nothing else: no words or code fence around it."
# Thinking tokens, for vendors that take a budget where others take an effort.
BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 24576}
MAX_REMEMBERED_IDS = 256
NEUTRAL_TEXT = "."
LATER_SYSTEM = "<system>\n{}\n</system>"


class CacheMark(Struct, frozen=True):
    """The end of a prefix that the vendor is to cache. It follows the part that it marks."""

    long: bool = False  # for an hour or more, not for minutes


class Reasoning(Struct):
    text: str
    signature: str | None = None


class ToolUse(Struct):
    id: str
    name: str
    arguments: str
    field: str
    signature: str | None = None

    def arguments_object(self) -> Raw:
        try:
            return raw_object(self.arguments.strip() or "{}")
        except ValueError:
            raise bad_field(self.field, "must hold a JSON object") from None


class ToolResult(Struct):
    id: str
    parts: list["Part"]  # text and media
    field: str
    is_error: bool = False

    def text(self) -> str:
        """For dialects with no error flag."""
        text = text_of(self.parts)
        return f"Error: {text}" if self.is_error and "error" not in text[:80].lower() else text


Part = str | Media | Reasoning | ToolUse | ToolResult | CacheMark


class Message(Struct):
    role: str  # system, user or assistant; tool results are the user's
    parts: list[Part]


class Tool(Struct):
    """One that the client runs."""

    name: str
    description: str | None
    schema: Json
    strict: bool = False
    deferred: bool = False  # the client meant the model to see it only once a search had found it
    cache: CacheMark | None = None


class ServerTool(Struct):
    """One that the vendor runs."""

    kind: str  # web_search, web_fetch, code_execution or tool_search; else the client's type, which no target has
    field: str
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    location: Json | None = None  # city, region, country and timezone
    max_uses: int | None = None
    context_size: str | None = None


class Alias(Struct, frozen=True):
    """What the client calls a tool that the vendor knows as a plain function."""

    name: str
    namespace: str | None
    free_text: bool
    built_in: bool = False  # the client's API defines it, and its calls are items of their own type
    secret: bool = False  # the client takes its arguments for encrypted, unless it is told that they are not


class Expected(Struct):
    """What the encoder of an answer must know of the request that was translated for it."""

    aliases: dict[str, Alias] = field(default_factory=dict)
    call_ids: set[str] = field(default_factory=set)  # the latest in the history, which a new call may not repeat
    summary: bool = False  # the answer will stand in for the history


class JsonOutput(Struct):
    schema: Json | None = None
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class ModelRequest(Struct):
    """Writers leave it as it is, since the next target is written from it too."""

    names: Mapping[str, str]  # the client's own names for `stop`, `output` and `logprobs`, to refuse them by
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    server_tools: list[ServerTool] = field(default_factory=list)
    aliases: dict[str, Alias] = field(default_factory=dict)
    tool_choice: str | None = None  # auto, none or required
    forced_tool: str | None = None  # with `required`
    allowed_tools: list[str] | None = None  # the only ones that may be called; the others stay for the cache
    forced_server_tool: str | None = None  # a kind; `tool_choice` is then None
    parallel_tools: bool | None = None
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    output: JsonOutput | None = None
    logprobs: int | None = None  # how many alternatives to give for each token; None asks for no logprobs
    think: bool | None = None  # None leaves it to the model
    effort: str | None = None
    budget: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    cache_key: str | None = None
    compacts: bool = False  # the answer is a summary that will stand in for the history
    adapted: list[str] = field(default_factory=list)  # what reading changed; a writer's are in `Written.adapted`

    def add(self, role: str, parts: Iterable[Part]) -> None:
        _join(self.messages, role, [part for part in parts if part != ""])

    def add_tool(self, spec: JsonNode, schema: JsonNode | None, namespace: str | None = None) -> Tool:
        """With no `schema` it is a free-text tool, which becomes a function of one string."""
        own_name = spec["name"].name()
        name = flat_name(own_name, namespace)
        if namespace or schema is None:
            alias = Alias(own_name, namespace, schema is None, secret=schema is not None and _has_secret(schema))
            known = self.aliases.setdefault(name, alias)
            if (known.name, known.namespace) != (own_name, namespace):
                raise spec["name"].bad("is the name of another tool")
        parameters = _free_text_schema(spec["format"]) if schema is None else schema.get(dict)
        parameters = parameters or {"type": "object", "properties": {}}
        strict, deferred = bool(spec["strict"].get(bool)), bool(spec["defer_loading"].get(bool))
        self.tools.append(Tool(name, spec["description"].get(str), parameters, strict, deferred))
        return self.tools[-1]

    def merge_tools(self) -> None:
        """A tool that the history declares again keeps its first place."""
        self.tools = list({tool.name: tool for tool in self.tools}.values())

    def allow_only(self, names: Iterable[str]) -> None:
        allowed = set(names)
        self.allowed_tools = [tool.name for tool in self.tools if tool.name in allowed]
        if not self.allowed_tools:
            self.tools = []

    def set_effort(self, effort: JsonNode) -> None:
        if effort.value is not None:
            self.effort = effort.one_of(("none", *BUDGETS))
            self.think = self.effort != "none"

    def system(self) -> list[Part]:
        """The opening system prompt, for dialects that keep it apart. With nothing after it, it is a turn instead."""
        return self.messages[0].parts if len(self.messages) > 1 and self.messages[0].role == "system" else []

    def instructed(self, text: str, adaptation: str) -> "ModelRequest":
        """A copy whose system prompt ends with `text`."""
        system = self.system()
        messages = [Message("system", [*system, text]), *self.messages[bool(system) :]]
        return replace(self, messages=messages, adapted=[*self.adapted, adaptation])

    def turns(self, system_turns: bool = False) -> list[Message]:
        """The rest, as the user's and the assistant's in turn. Results come first in theirs.

        A later system message keeps its place under a label, since moving it up would spoil the vendor's cache.
        With `system_turns` it stays one where Anthropic allows that: between the user's turn and the assistant's.
        """
        turns: list[Message] = []
        rest = self.messages[bool(self.system()) :]
        for at, message in enumerate(rest):
            if message.role == "system" and not (system_turns and _is_before_answer(rest, at)):
                _join(turns, "user", [LATER_SYSTEM.format(p) if isinstance(p, str) else p for p in message.parts])
            else:
                _join(turns, message.role, list(message.parts))
        for turn in turns:
            if turn.role == "user" and len(turn.parts) > 1:
                turn.parts = ahead(ToolResult, turn.parts)
        return turns

    def uses(self) -> list[ToolUse]:
        return [part for message in self.messages for part in message.parts if type(part) is ToolUse]

    def has_marks(self) -> bool:
        return any(isinstance(part, CacheMark) for message in self.messages for part in message.parts)

    def media(self) -> Iterator[Media]:
        for message in self.messages:
            for part in message.parts:
                for inner in part.parts if type(part) is ToolResult else (part,):
                    if type(inner) is Media:
                        yield inner

    def expected(self) -> Expected:
        ids = {use.id for use in self.uses()[-MAX_REMEMBERED_IDS:] if len(use.id) <= 64}
        return Expected(self.aliases, ids, self.compacts)

    def settle(self) -> None:
        """The last step of reading, whatever the API."""
        if not self.messages:  # OpenAI takes a prompt of empty texts, and others want a turn
            self.add("user", [NEUTRAL_TEXT])
            self.adapted.append("neutral_turn")
        if self.tool_choice == "required" and not self.tools:
            if not self.server_tools:
                raise bad_field("tool_choice", "asks for a tool, but there are none")
            self.tool_choice, self.forced_server_tool = None, self.server_tools[0].kind
        self._part_reused_ids()

    def _part_reused_ids(self) -> None:
        """Some vendors number each turn's calls afresh. Others refuse a repeated id, or find a result's call by it."""
        called = [use.id for use in self.uses()]
        if len(set(called)) == len(called):
            return
        unanswered: dict[str, deque[str]] = {}
        for at, message in enumerate(self.messages):
            uses = only(ToolUse, message.parts)
            reused = {use.id for use in uses if use.id in unanswered}
            unanswered |= {use.id: deque() for use in uses}
            for number, use in enumerate(uses):
                ids = unanswered[use.id]
                if ids or use.id in reused:
                    use.id = f"call_{MARK}{at}_{number}"  # the same in each request, for the vendor's prompt cache
                ids.append(use.id)
            for result in only(ToolResult, message.parts):
                if waiting := unanswered.get(result.id):
                    result.id = waiting.popleft()

    def tool_names(self) -> dict[str, str]:
        """By call id, for dialects whose results name the tool."""
        return {use.id: use.name for use in self.uses()}

    def cannot(self, what: str, dialect: str, detail: str = "it") -> Refused:
        return bad_field(self.names.get(what, what), f"the {dialect} dialect cannot carry {detail}")


def _is_before_answer(messages: list[Message], at: int) -> bool:
    return at > 0 and [each.role for each in messages[at - 1 : at + 2 : 2]] in (["user"], ["user", "assistant"])


def _join(messages: list[Message], role: str, parts: list[Part]) -> None:
    """Neighbours of one role make one turn, since several vendors want roles to alternate."""
    if parts and isinstance(parts[0], CacheMark) and messages:
        messages[-1].parts.append(parts.pop(0))  # what it marked was empty, so the prefix ends before that
    if messages and messages[-1].role == role:
        messages[-1].parts += parts
    elif parts and not isinstance(parts[0], CacheMark):
        messages.append(Message(role, parts))


def ahead(kind: type, parts: list[Part]) -> list[Part]:
    """The parts of one kind, then the others. A mark stays behind its part."""
    first: list[Part] = []
    rest: list[Part] = []
    group = rest
    for part in parts:
        if not isinstance(part, CacheMark):
            group = first if isinstance(part, kind) else rest
        group.append(part)
    return first + rest


def only(kind: type[T], parts: Iterable[Part]) -> list[T]:
    return [part for part in parts if isinstance(part, kind)]


def text_of(parts: Iterable[Part]) -> str:
    return "\n\n".join([part for part in parts if isinstance(part, str) and part])


def present(**members: Any) -> Json:
    """An object of the members that are not None."""
    return {name: value for name, value in members.items() if value is not None}


def flat_name(name: str, namespace: str | None) -> str:
    if not namespace:
        return name
    flat = f"{namespace.rstrip('_')}__{name}"
    # 64 characters is the most that every vendor takes.
    return flat if len(flat) <= 64 else f"{flat[:55]}_{hashlib.sha256(dumps(flat)).hexdigest()[:8]}"


def free_text_arguments(text: str) -> str:
    return dumps({"input": text}).decode()


def _has_secret(schema: JsonNode) -> bool:
    properties = schema["properties"].value
    return isinstance(properties, dict) and any(dig(each, ("encrypted",)) for each in properties.values())


def _free_text_schema(form: JsonNode) -> Json:
    # Chat nests the grammar one level deeper than Responses does.
    grammar = form["grammar"] if form["grammar"].value else form
    description = "The tool's whole input, as plain text."
    if definition := grammar["definition"].get(str):
        description += f" It must follow this {grammar['syntax'].get(str) or 'formal'} grammar:\n{definition}"
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": description}},
        "required": ["input"],
    }
