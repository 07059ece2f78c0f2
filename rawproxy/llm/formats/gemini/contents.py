"""Reads Gemini's `contents` into the common request's messages."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from rawproxy.llm.formats.gemini.proto import ProtoNode
from rawproxy.llm.formats.gemini.signatures import unpack
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.media import Media, kind_of
from rawproxy.llm.request import ModelRequest, Part, Reasoning, ToolResult, ToolUse, only
from rawproxy.llm.tags import MARK

UPLOADS = "https://generativelanguage.googleapis.com/"  # where the files lie that only their owner's key opens

_ROLES = ("user", "model", "function", "tool")
# A vendor's records of the tools that it ran itself are left out; the text that they led to stays.
_RECORDS = ("toolCall", "toolResponse")


class _OpenCalls:
    """The last model turn's calls that have no result yet. Ids are optional: without one, order and name decide."""

    def __init__(self, calls: list[ToolUse]) -> None:
        self._open = Counter(call.id for call in calls)
        self._by_name: defaultdict[str, deque[str]] = defaultdict(deque)
        for call in calls:
            self._by_name[call.name].append(call.id)

    def answer(self, response: ProtoNode) -> str:
        """The id of the call that it answers."""
        call_id, waiting = response["id"].get(str) or "", self._by_name[response["name"].name()]
        while not self._open[call_id]:
            if not waiting:
                raise response.bad("answers no function call of the turn before it")
            call_id = waiting.popleft()
        self._open[call_id] -= 1
        return call_id


def read_contents(request: ModelRequest, contents: ProtoNode) -> None:
    """Neighbours of one role are one turn: SDKs keep each chunk of a streamed answer as a content of its own."""
    calls: list[ToolUse] = []
    for turn, (is_model, group) in enumerate(itertools.groupby(contents.each(), _is_model)):
        parts = [part for content in group for part in content["parts"].each()]
        if is_model:
            said = _model_turn(parts, turn)
            calls = only(ToolUse, said)
            request.add("assistant", said)
        else:
            request.add("user", _user_turn(parts, _OpenCalls(calls)))


def _is_model(content: ProtoNode) -> bool:
    return bool(content["role"].value) and content["role"].one_of(_ROLES) == "model"


def _model_turn(parts: list[ProtoNode], turn: int) -> list[Part]:
    said: list[Part] = []
    step: list[Part] = []  # since the last call
    for number, part in enumerate(parts):
        thoughts, signature = unpack(part["thoughtSignature"])
        if thoughts is not None:
            step = [*thoughts, *(each for each in step if not isinstance(each, Reasoning))]
        if (call := part["functionCall"]).value is not None:
            call_id = call["id"].get(str) or f"call_{MARK}{turn}_{number}"  # the same each time, for the vendor's cache
            arguments = dumps(call["args"].get(dict) or {}).decode()
            step.append(ToolUse(call_id, call["name"].name(), arguments, call["args"].path, signature))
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
    if part["text"].value is None and not any(part[name].value for name in (*_RECORDS, "thoughtSignature")):
        raise part.untranslatable()
    return part["text"].get(str)


def _joined(parts: list[Part]) -> list[Part]:
    """Pieces of a streamed text become that text again."""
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


def _user_turn(parts: list[ProtoNode], calls: _OpenCalls) -> Iterable[Part]:
    for part in parts:
        response = part["functionResponse"]
        yield read_part(part) if response.value is None else _result(response, calls.answer(response))


def _result(response: ProtoNode, call_id: str) -> ToolResult:
    """`output` and `error` are Google's names for a result's wrapper, and `result` is its SDK's."""
    value = members = response["response"].get(dict) or {}
    if len(members) == 1 and members.keys() <= {"output", "result", "error"}:
        [value] = members.values()
    text = value if isinstance(value, str) else dumps(value).decode()
    media = [read_part(part) for part in response["parts"].each()]
    return ToolResult(call_id, [text, *media], response.path, is_error=members.keys() == {"error"} and bool(value))


def read_part(part: ProtoNode) -> str | Media:
    part["videoMetadata"].refuse("startOffset", "endOffset")
    if (inline := part["inlineData"]).value is not None:
        media_type = inline["mimeType"].need(str)
        return Media(kind_of(media_type), inline.path, media_type=media_type, data=inline["data"].base64())
    if (file := part["fileData"]).value is not None:
        if file["fileUri"].need(str).startswith(UPLOADS):
            raise file["fileUri"].bad("is a file stored at Google, which a target that speaks another API cannot open")
        media_type = file["mimeType"].get(str) or ""
        media = Media.at(file["fileUri"], kind_of(media_type))
        media.media_type = media_type or media.media_type
        return media
    if part["text"].value is None:
        raise part.untranslatable()
    return part["text"].need(str)
