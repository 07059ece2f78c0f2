"""Reads Gemini's `contents` into the common request's messages."""

import itertools
from collections import Counter, defaultdict, deque

from rawproxy.llm.formats.common.read_request import arguments_text, tool_call
from rawproxy.llm.formats.gemini.proto import ProtoNode
from rawproxy.llm.formats.gemini.signatures import unpack
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.media import Media, kind_of
from rawproxy.llm.request import ModelRequest, Part, Reasoning, ToolResult, ToolUse, only
from rawproxy.llm.tags import MARK

UPLOADS = "https://generativelanguage.googleapis.com/"  # A file here opens only with its owner's key.

_ROLES = ("user", "model", "function", "tool")
# These parts record tools that Google ran itself. They are left out, and the text that they led to stays.
_RECORDS = ("toolCall", "toolResponse")


class CallFinder:
    """Finds the call that each result answers. Ids are optional in this API. Without them, order and name decide."""

    def __init__(self) -> None:
        self._known_ids: set[str] = set()
        self._waiting: Counter[str] = Counter()  # The ids of the latest turn's calls that have no result yet.
        self._ids_by_name: defaultdict[str, deque[str]] = defaultdict(deque)

    def open(self, calls: list[ToolUse]) -> None:
        """Records the calls of a model's turn, which the results that follow will answer."""
        self._waiting = Counter(call.id for call in calls)
        self._known_ids.update(self._waiting)
        self._ids_by_name.clear()
        for call in calls:
            self._ids_by_name[call.name].append(call.id)

    def answered_by(self, parts: list[ProtoNode]) -> list[str | None]:
        """Returns the id of the call that each part of a user's turn answers, or None for a part that is no result."""
        responses = [part["functionResponse"] for part in parts]
        # The results with an id take their calls first, so that a result without one cannot take the same call.
        self._waiting.subtract(response.string("id", "") for response in responses)
        return [None if response.value is None else self._call_id(response) for response in responses]

    def _call_id(self, response: ProtoNode) -> str:
        own_id = response.string("id", "")
        if own_id in self._known_ids:
            return own_id
        name = response.string("name", "")
        candidates = self._ids_by_name[name]
        while candidates:
            call_id = candidates.popleft()
            if self._waiting[call_id] > 0:
                self._waiting[call_id] -= 1
                return call_id
        return own_id or name  # The result answers no call, so this value will only label it.


def call_id_at(turn: int, part: int) -> str:
    """Makes an id for a call that has none. It is the same in each request, so that the vendor's cache matches."""
    return f"call_{MARK}{turn}_{part}"


def read_contents(request: ModelRequest, contents: ProtoNode) -> None:
    """Adds the contents to the request. Adjacent ones of the same role become one turn.

    Google's SDKs keep each chunk of a streamed answer as a content of its own.
    """
    finder = CallFinder()
    for turn, (is_model, group) in enumerate(itertools.groupby(contents.each(), is_models)):
        parts = [part for content in group for part in content["parts"].each()]
        if is_model:
            said = _model_turn(parts, turn)
            if said:
                finder.open(only(ToolUse, said))
            request.add("assistant", said)
        else:
            request.add("user", list(map(_users_part, parts, finder.answered_by(parts))))


def is_models(content: ProtoNode) -> bool:
    return content.has("role") and content["role"].one_of(_ROLES) == "model"


def _model_turn(parts: list[ProtoNode], turn: int) -> list[Part]:
    said: list[Part] = []
    step: list[Part] = []  # What the model has said since its last call or signature.
    for number, part in enumerate(parts):
        thoughts, signature = unpack(part["thoughtSignature"])
        if thoughts is not None:  # A signature of ours holds the step's thoughts as their vendor signed them.
            step = [*thoughts, *(each for each in step if not isinstance(each, Reasoning))]
        if (call := part["functionCall"]).value is not None:
            made = tool_call(call.string("id", "") or call_id_at(turn, number), call, arguments_text(call["args"]))
            made.signature = signature
            step.append(made)
        elif text := _model_text(part):
            step.append(Reasoning(text) if part["thought"].get(bool) else text)
        if thoughts is not None or call.value is not None:
            said += _joined(step)
            step = []
    return said + _joined(step)


def _model_text(part: ProtoNode) -> str | None:
    if (code := part["executableCode"]).value is not None:
        return f"\n```python\n{code['code'].need(str)}\n```\n"
    if (result := part["codeExecutionResult"]).value is not None:
        return f"\n```output\n{result['output'].get(str) or ''}\n```\n"
    is_known = part["text"].value is not None or any(part[name].value for name in (*_RECORDS, "thoughtSignature"))
    if not is_known and not _is_empty(part):
        raise part.untranslatable()
    return part["text"].get(str)


def _joined(parts: list[Part]) -> list[Part]:
    """Joins adjacent pieces of text, and of unsigned reasoning, which were cut apart by streaming."""
    joined: list[Part] = []
    for kind, run in itertools.groupby(parts, _kind_of_piece):
        if kind is None:
            joined += run
        elif kind is str:
            joined.append("".join(only(str, run)))
        else:
            joined.append(Reasoning("".join(piece.text for piece in only(Reasoning, run))))
    return joined


def _kind_of_piece(part: Part) -> type | None:
    is_piece = isinstance(part, str) or (isinstance(part, Reasoning) and part.signature is None)
    return type(part) if is_piece else None


def _users_part(part: ProtoNode, call_id: str | None) -> Part:
    if call_id is None:
        return read_part(part)
    response = part["functionResponse"]
    text, is_error = result_text(response)
    return ToolResult(call_id, [text, *map(read_part, response["parts"].each())], is_error)


def result_text(response: ProtoNode) -> tuple[str, bool]:
    """Returns a result's text, and whether it is an error.

    Google wraps the value in `output` or `error`, and its SDK wraps it in `result`. Such a wrapper is removed.
    """
    value = response["response"].value
    is_error = False
    if isinstance(value, dict) and len(value) == 1 and value.keys() <= {"output", "result", "error"}:
        is_error = bool(value.get("error"))
        [value] = value.values()
    elif value is None:
        value = {}
    return value if isinstance(value, str) else dumps(value).decode(), is_error


def read_part(part: ProtoNode) -> str | Media:
    part["videoMetadata"].refuse("startOffset", "endOffset")
    if (inline := part["inlineData"]).value is not None:
        name = inline.string("displayName", "")
        return Media.inline(inline.path, inline.string("mimeType"), inline["data"].base64(), name)
    if (file := part["fileData"]).value is not None:
        if file["fileUri"].need(str).startswith(UPLOADS):
            raise file["fileUri"].bad("is a file stored at Google, which a target that speaks another API cannot open")
        media_type = file["mimeType"].get(str) or ""
        media = Media.at(file["fileUri"], kind_of(media_type))
        media.media_type = media_type or media.media_type
        return media
    if part["text"].value is None and not _is_empty(part):
        raise part.untranslatable()
    return part.string("text", "")


def _is_empty(part: ProtoNode) -> bool:
    return not any(value for name, value in part.need(dict).items() if name != "thought")
