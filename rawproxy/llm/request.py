"""The common request: what every client's API is read into, and every vendor's dialect is written from."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, dropwhile
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Raw, Struct, field

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.media import Media
from rawproxy.llm.node import MAX_NAME_CHARS, JsonNode, bad_field

T = TypeVar("T")
Json = dict[str, Any]

# The thinking tokens that stand for each effort, for vendors that take a budget.
BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 24576}
MAX_REMEMBERED_IDS = 256
MAX_TOOL_NAME_CHARS = 64  # Every vendor accepts a name of this length.
NEUTRAL_TEXT = "."  # This text is sent where a vendor insists on a text and the client gave none.


class CacheMark(Struct, frozen=True):
    """The end of a prefix that the vendor is to cache. It follows the part that it marks."""

    long: bool = False  # The prefix is to be kept for an hour or more, and not for minutes.


class Reasoning(Struct, gc=False):
    text: str
    signature: str | None = None


class ToolUse(Struct, gc=False):
    """A call that the model made in an earlier turn."""

    id: str
    name: str
    arguments: str
    signature: str | None = None
    has_object: bool = False  # We wrote `arguments` ourselves from a JSON object, so they need no checking.

    def arguments_json(self) -> Raw:
        """Returns the arguments as raw JSON. Once the history is sound, they are known to be an object."""
        return Raw(self.arguments.strip().encode(errors="backslashreplace"))


class ToolResult(Struct, gc=False):
    id: str
    parts: list["Part"]  # These are texts and media.
    is_error: bool = False

    def text(self) -> str:
        """Returns the text, for dialects with no error flag. An error gets "Error: " unless its start says so."""
        text = text_of(self.parts)
        return f"Error: {text}" if self.is_error and "error" not in text[:80].lower() else text


Part = str | Media | Reasoning | ToolUse | ToolResult | CacheMark


class Message(Struct, gc=False):
    role: str  # One of system, user or assistant. Tool results are in the user's messages.
    parts: list[Part]


class Tool(Struct):
    """A tool that the client runs."""

    name: str
    description: str | None
    schema: Json
    strict: bool = False
    deferred: bool = False  # The client meant the model to see it only once a tool search had found it.
    cache: CacheMark | None = None


class ServerTool(Struct):
    """A tool that the vendor runs."""

    # One of web_search, web_fetch, code_execution or tool_search. For any other tool it is the type that the client
    # wrote, which no target can run in a translation.
    kind: str
    field: str  # Its path in the client's request.
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    location: Json | None = None  # It may have a city, region, country and timezone.
    max_uses: int | None = None
    context_size: str | None = None


class Alias(Struct, frozen=True):
    """What the client calls a tool that the vendor knows as a plain function."""

    name: str
    namespace: str | None
    free_text: bool
    built_in: bool = False  # The client's API defines the tool, and its calls are items of their own type.
    # True if the schema marks an argument as `encrypted`. The answer must then tell the client that the arguments are
    # plain.
    secret: bool = False


class Expected(Struct):
    """What the encoder of an answer must know of the request that was translated for it."""

    aliases: dict[str, Alias] = field(default_factory=dict)
    call_ids: set[str] = field(default_factory=set)  # The history's latest ids, which a new call may not repeat.
    summary: bool = False  # The answer will stand in for the history.
    legacy_calls: bool = False  # The client sent chat's old `functions`, and so expects a `function_call`.


class JsonOutput(Struct):
    """A demand for an answer in JSON. With no schema, any object will do."""

    schema: Json | None = None
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class ModelRequest(Struct, dict=True):
    """A request in the common model. It is read afresh for each target, since `adapt` changes it in place."""

    names: Mapping[str, str]  # The client's own names for `stop`, `output` and `logprobs`, for use in a refusal.
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    server_tools: list[ServerTool] = field(default_factory=list)
    aliases: dict[str, Alias] = field(default_factory=dict)
    tool_choice: str | None = None  # One of auto, none or required.
    forced_tool: str | None = None  # The tool that must be called. Set only if `tool_choice` is `required`.
    # Only these tools may be called. The others stay in `tools`, so that the vendor's cache still matches.
    allowed_tools: list[str] | None = None
    forced_server_tool: str | None = None  # The kind of server tool that must run. `tool_choice` is then None.
    parallel_tools: bool | None = None
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    output: JsonOutput | None = None
    logprobs: int | None = None  # How many alternatives to give for each token. None asks for no logprobs.
    think: bool | None = None  # Whether the model should reason. None lets the model decide.
    effort: str | None = None
    budget: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    cache_key: str | None = None
    compacts: bool = False  # The answer is a summary that will stand in for the history.
    legacy_calls: bool = False
    may_stream: bool = True  # False where the model can answer this request only as one document.
    adapted: list[str] = field(default_factory=list)  # The names of the changes so far, for the log.

    def add(self, role: str, parts: list[Part]) -> None:
        add_turn(self.messages, role, [part for part in parts if part != ""] if "" in parts else parts)

    def add_tool(self, spec: JsonNode, schema: JsonNode | None, namespace: str | None = None) -> Tool:
        """Adds a tool. With no `schema` it is a free-text tool, which becomes a function of one string."""
        if schema is not None and not namespace and (plain := _plain_tool(spec.value, schema.value)):
            self.tools.append(plain)
            return plain
        own_name = spec["name"].name()
        name = flat_name(own_name, namespace)
        if namespace or schema is None:
            alias = Alias(own_name, namespace, schema is None, secret=schema is not None and _has_secret(schema))
            known = self.aliases.setdefault(name, alias)
            if (known.name, known.namespace) != (own_name, namespace):
                raise spec["name"].bad("is the name of another tool")
        parameters = _free_text_schema(spec["format"]) if schema is None else schema.get(dict)
        tool = Tool(name, spec["description"].get(str), parameters or {"type": "object", "properties": {}})
        tool.strict = spec.has("strict") and spec["strict"].need(bool)
        tool.deferred = spec.has("defer_loading") and spec["defer_loading"].need(bool)
        self.tools.append(tool)
        return tool

    def merge_tools(self) -> None:
        """Merges tools of the same name. Each keeps its first position, and gets its last definition."""
        self.tools = list({tool.name: tool for tool in self.tools}.values())

    def allow_only(self, names: Iterable[str]) -> None:
        allowed = set(names)
        self.allowed_tools = [tool.name for tool in self.tools if tool.name in allowed]
        if not self.allowed_tools:
            self.tools = []

    def set_effort(self, effort: JsonNode) -> None:
        # Some clients send these words to let the model choose the effort.
        if effort.value not in (None, "", "auto", "default"):
            self.effort = effort.one_of(("none", *BUDGETS))
            self.think = self.effort != "none"

    def set_budget(self, tokens: int) -> None:
        """Sets the thinking budget, and also the nearest effort, for vendors that take no budget."""
        self.budget = tokens
        self.effort = "low" if tokens <= 4096 else "medium" if tokens < 16384 else "high"

    @property
    def turns_reasoning_off(self) -> bool:
        return self.effort == "none" or (self.effort is None and self.think is False)

    def note(self, adaptation: str) -> None:
        if adaptation not in self.adapted:
            self.adapted.append(adaptation)

    def instruct(self, text: str, adaptation: str) -> None:
        """Appends `text` to the system prompt, and lists the change under the name `adaptation`."""
        if self.system():
            self.messages[0].parts.append(text)
        else:
            self.messages.insert(0, Message("system", [text]))
        self.note(adaptation)

    def system(self) -> list[Part]:
        """Returns the opening system prompt. If it is the only message, it counts as a turn, and this is empty."""
        return self.messages[0].parts if len(self.messages) > 1 and self.messages[0].role == "system" else []

    def turns(self) -> list[Message]:
        """The messages that follow the opening system prompt."""
        return self.messages[1:] if self.system() else self.messages

    @cached_property
    def _parts_by_type(self) -> defaultdict[type, list[Any]]:
        """The messages' parts, sorted in one pass. Use it only for types that `adapt` leaves in place."""
        found: defaultdict[type, list[Any]] = defaultdict(list)
        for part in parts_of(self.messages):
            found[type(part)].append(part)
        return found

    @property
    def calls(self) -> list[ToolUse]:
        """The history's tool calls, in order. `adapt` never adds or drops one."""
        return self._parts_by_type[ToolUse]

    def tool_names(self) -> set[str]:
        """Returns every name of a client's tool that appears in `tools`, in the history's calls or in `forced_tool`."""
        names = {tool.name for tool in self.tools} | {call.name for call in self.calls}
        return names | {self.forced_tool} if self.forced_tool else names

    def has_marks(self) -> bool:
        return CacheMark in map(type, parts_of(self.messages))

    @cached_property
    def media(self) -> list[Media]:
        """The media in the messages and tool results. It can be cached, since `adapt` never adds or drops any."""
        in_results = parts_of(self._parts_by_type[ToolResult])
        return self._parts_by_type[Media] + [part for part in in_results if type(part) is Media]

    def expected(self) -> Expected:
        ids = {call.id for call in self.calls[-MAX_REMEMBERED_IDS:] if len(call.id) <= 64}
        return Expected(self.aliases, ids, self.compacts, self.legacy_calls)

    def cannot(self, what: str, dialect: str, detail: str = "it") -> Refused:
        return bad_field(self.names.get(what, what), f"the {dialect} dialect cannot carry {detail}")


def add_turn(messages: list[Message], role: str, parts: list[Part]) -> None:
    """Appends a turn, or joins it to the last one if that has the same role.

    Several vendors want roles to alternate.
    """
    if parts and type(parts[0]) is CacheMark:
        # A leading cache mark followed a part that was empty, so the mark moves to the end of the previous turn.
        if messages:
            messages[-1].parts.append(parts[0])
        parts = list(dropwhile(lambda part: type(part) is CacheMark, parts))
    if messages and messages[-1].role == role:
        messages[-1].parts += parts
    elif parts:
        messages.append(Message(role, parts))


def parts_of(holders: Iterable[Message | ToolResult]) -> Iterator[Part]:
    return chain.from_iterable(map(attrgetter("parts"), holders))


def only(kind: type[T], parts: Iterable[Part]) -> list[T]:
    return [part for part in parts if isinstance(part, kind)]


def text_of(parts: list[Part]) -> str:
    if len(parts) == 1 and type(parts[0]) is str:
        return parts[0]
    return "\n\n".join([part for part in parts if type(part) is str and part])


def present(**members: Any) -> Json:
    """Returns a JSON object of the keyword arguments that are not None."""
    return {name: value for name, value in members.items() if value is not None}


def flat_name(name: str, namespace: str | None) -> str:
    """Joins a tool's namespace and name. A result that is too long is cut, and ends in a digest to keep it unique."""
    if not namespace:
        return name
    flat = f"{namespace.rstrip('_')}__{name}"
    if len(flat) <= MAX_TOOL_NAME_CHARS:
        return flat
    return f"{flat[: MAX_TOOL_NAME_CHARS - 9]}_{hashlib.sha256(dumps(flat)).hexdigest()[:8]}"


def free_text_arguments(text: str) -> str:
    return dumps({"input": text}).decode()


def _plain_tool(spec: Any, schema: Any) -> Tool | None:
    """Reads a tool that has just a name, a description and a schema, as most have. For any other it returns None."""
    if type(spec) is not dict or "strict" in spec or "defer_loading" in spec:
        return None
    name = spec.get("name")
    description = spec.get("description")
    if type(name) is type(description) is str and len(name) <= MAX_NAME_CHARS and type(schema) is dict and schema:
        return Tool(name, description, schema)
    return None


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
