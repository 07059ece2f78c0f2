"""Applies `sound_history.py` to a relayed request's history, keeping every field that we do not know.

That module has the rules, such as that each tool call needs exactly one result. This one takes a vendor's JSON apart
into the parts that the rules work on, and puts it together again. Each part remembers the JSON it came from.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from msgspec import Struct

from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.sound_history import make_sound
from rawproxy.llm.adapt.turns import joined_content
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.common.read_request import arguments_text
from rawproxy.llm.formats.gemini.contents import CallFinder, call_id_at, is_models, result_text
from rawproxy.llm.formats.gemini.proto import ProtoNode, spelling
from rawproxy.llm.jsonio import loads
from rawproxy.llm.node import JsonNode
from rawproxy.llm.request import NEUTRAL_TEXT, Json, Message, Reasoning, ToolResult, ToolUse, add_turn, only, present


class Provenance(Struct):
    """The JSON that a part came from."""

    piece: Json  # One block of a message, or else the whole message.
    message: Json | None = None  # The message that holds the block, or {} for a block inside a tool result.


class OwnCall(ToolUse, kw_only=True):
    source: Provenance


class OwnResult(ToolResult, kw_only=True):
    source: Provenance


class OwnReasoning(Reasoning, kw_only=True):
    source: Provenance


class Other(Struct):
    """A part that the rules do not look into, such as text or an image."""

    source: Provenance


def mend_own_history(draft: Draft) -> None:
    """Mends the history in place. A history that cannot be parsed is left alone, for the vendor to explain."""
    form = _FORMS[draft.form](draft)
    turns = draft.body.get(draft.layout.turns)
    if not isinstance(turns, list):
        return
    messages: list[Message] = []
    try:
        for role, parts in form.read(turns):
            add_turn(messages, role, parts)
    except Refused:
        return
    make_sound(messages)
    sound = [turn for message in messages for turn in form.write(message.role, message.parts)]
    if turns and not sound:  # Every turn was empty, and a request must have one.
        sound = form.write("user", [NEUTRAL_TEXT])
    if sound != turns:
        draft.body[draft.layout.turns] = sound
        draft.note("history")


class _Form(ABC):
    def __init__(self, draft: Draft) -> None:
        self.layout = draft.layout

    @abstractmethod
    def read(self, turns: list[Any]) -> Iterable[tuple[str, list[Any]]]:
        """Gives each turn's role (system, user or assistant) and parts. Raises Refused for a malformed one."""

    @abstractmethod
    def write(self, role: str, parts: list[Any]) -> list[Json]:
        """Returns the vendor's turns for one role's parts.

        A part with no `source` was made by `make_sound`. It is a text, or the result of an interrupted call.
        """

    def user_turn(self, parts: list[Any]) -> Json:
        """Returns a new user turn, for the content of tool results that answer no call."""
        if all(isinstance(part, str) for part in parts):
            return {"role": "user", "content": "\n\n".join(parts)}
        blocks = [self.layout.text(part) if isinstance(part, str) else part.source.piece for part in parts]
        return {"role": "user", "content": blocks}

    def whole_turns(self, parts: list[Any]) -> list[Json]:
        """Returns a turn for each part. This is for the forms in which a tool result is a turn of its own."""
        turns: list[Json] = []
        for is_new, run in groupby(parts, _is_stray_content):
            neighbours = list(run)
            turns += [self.user_turn(neighbours)] if is_new else map(self.piece, neighbours)
        return turns

    @abstractmethod
    def piece(self, part: Any) -> Json:
        """Returns the JSON of one part, with any id, name and arguments that `make_sound` has corrected."""


class _Chat(_Form):
    def read(self, turns: list[Any]) -> Iterable[tuple[str, list[Any]]]:
        for turn in JsonNode(turns).each():
            role = turn.string("role")
            if role == "assistant":
                yield role, self._assistants_parts(turn)
            elif role == "tool":
                call_id = turn["tool_call_id"].get(str) or ""
                yield "user", [OwnResult(call_id, _result_parts(turn["content"]), source=Provenance(turn.value))]
            elif not _is_blank(turn["content"]):
                yield _side_of(role), [Other(Provenance(turn.value))]

    def _assistants_parts(self, turn: JsonNode) -> list[Any]:
        source = Provenance(turn.value, turn.value)
        says_something = not _is_blank(turn["content"]) or any(map(turn.has, ("refusal", "audio", "function_call")))
        parts: list[Any] = [Other(source) if says_something else OwnReasoning("", source=source)]
        for call in turn["tool_calls"].each():
            is_custom = call.has("custom")
            spec = call["custom" if is_custom else "function"]
            arguments = "{}" if is_custom else arguments_text(spec["arguments"])
            name = spec["name"].get(str) or ""
            parts.append(
                OwnCall(call["id"].get(str) or "", name, arguments, source=Provenance(call.need(dict), turn.value))
            )
        return parts

    def write(self, role: str, parts: list[Any]) -> list[Json]:
        if role != "assistant":
            return self.whole_turns(parts)
        calls = [self.piece(call) for call in only(OwnCall, parts)]
        if not calls:
            return [_without(part.source.piece, "tool_calls") for part in parts if isinstance(part, Other)]
        # Results must follow their calls directly, so the assistant's neighbouring messages become one.
        messages = _messages_of(parts)
        turn = _merged(messages) | {"tool_calls": calls}
        if len(messages) > 1:
            turn["content"] = joined_content(self.layout, *(each.get("content") for each in messages)) or None
        return [turn]

    def piece(self, part: Any) -> Json:
        if isinstance(part, OwnCall):
            call = part.source.piece
            if call.get("custom"):
                return call | {"id": part.id}
            function = (call.get("function") or {}) | {"name": part.name, "arguments": part.arguments}
            return call | {"id": part.id, "type": "function", "function": function}
        if isinstance(part, OwnResult):
            return part.source.piece | {"tool_call_id": part.id, "content": part.source.piece.get("content") or ""}
        if isinstance(part, ToolResult):
            return {"role": "tool", "tool_call_id": part.id, "content": part.text()}
        return _piece_of(part)


class _Responses(_Form):
    # Only these calls are mended, since their result is a text. For other tools we could not make up a missing result.
    CALLS = ("function_call", "custom_tool_call", "apply_patch_call")

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._kinds: dict[str, str] = {}  # The type of each call that has been written, by its id.

    def read(self, turns: list[Any]) -> Iterable[tuple[str, list[Any]]]:
        for item in JsonNode(turns).each():
            kind = item["type"].get(str) or "message"
            source = Provenance(item.value)
            call_id = item["call_id"].get(str) or ""
            if kind == "message":
                if not _is_blank(item["content"]):
                    yield _side_of(item.string("role")), [Other(source)]
            elif kind == "reasoning":
                yield "assistant", [OwnReasoning("", source=source)]
            elif kind in self.CALLS:
                arguments = arguments_text(item["arguments"]) if kind == "function_call" else "{}"
                yield "assistant", [OwnCall(call_id, item["name"].get(str) or "", arguments, source=source)]
            elif kind.removesuffix("_output") in self.CALLS:
                yield "user", [OwnResult(call_id, _result_parts(item["output"]), source=source)]
            else:
                yield "assistant" if kind.endswith("_call") else "user", [Other(source)]

    def write(self, role: str, parts: list[Any]) -> list[Json]:
        items = self.whole_turns(parts)
        if role == "assistant" and not only(OwnReasoning, parts):
            return [_without(item, "id") if _may_need_reasoning(item) else item for item in items]
        return items

    def piece(self, part: Any) -> Json:
        if isinstance(part, OwnCall):
            call = part.source.piece | {"call_id": part.id}
            self._kinds[part.id] = call["type"]
            return call | {"name": part.name, "arguments": part.arguments} if call["type"] == "function_call" else call
        if isinstance(part, OwnResult):
            return part.source.piece | {"call_id": part.id, "output": part.source.piece.get("output") or ""}
        if isinstance(part, ToolResult):
            kind = self._kinds[part.id]
            status = "failed" if kind == "apply_patch_call" else None
            return present(type=f"{kind}_output", call_id=part.id, output=part.text(), status=status)
        return _piece_of(part)


def _may_need_reasoning(item: Json) -> bool:
    """Whether OpenAI would demand the reasoning that led to this item, if it were sent with its `id`."""
    return item.get("type") in ("function_call", "custom_tool_call")


class _Messages(_Form):
    def read(self, turns: list[Any]) -> Iterable[tuple[str, list[Any]]]:
        for turn in JsonNode(turns).each():
            role = _side_of(turn.string("role"))
            if role == "system":  # A system turn with no content is kept if it has other members, such as settings.
                is_empty = _is_blank(turn["content"]) and turn.value.keys() <= {"role", "content"}
                yield role, [] if is_empty else [Other(Provenance(turn.value))]
            else:
                blocks = JsonNode(self._blocks(turn["content"].value)).each()
                yield role, [self._part(block, turn.value, role) for block in blocks if not _is_blank_text(block)]

    def _blocks(self, content: Any) -> Any:
        return [self.layout.text(content)] if isinstance(content, str) else content

    def _part(self, block: JsonNode, turn: Json, role: str) -> Any:
        source = Provenance(block.value, turn)
        match block.string("type"), role:
            case "tool_use", "assistant":
                name = block["name"].get(str) or ""
                return OwnCall(block["id"].get(str) or "", name, arguments_text(block["input"]), source=source)
            case "tool_result", "user":
                parts = _result_parts(block["content"])
                return OwnResult(block["tool_use_id"].get(str) or "", parts, block.has("is_error"), source=source)
            case "thinking" | "redacted_thinking", _:
                return OwnReasoning("", source=source)
        return Other(source)

    def write(self, role: str, parts: list[Any]) -> list[Json]:
        blocks = [self.piece(part) for part in parts]
        if role == "system":
            return blocks
        messages = _messages_of(parts)
        if len(messages) == 1 and blocks == self._blocks(messages[0]["content"]):
            return messages
        return [_merged(messages) | {"role": role, "content": blocks}]

    def piece(self, part: Any) -> Json:
        if isinstance(part, str):
            return self.layout.text(part)
        if isinstance(part, OwnCall):
            return part.source.piece | {"id": part.id, "name": part.name, "input": loads(bytes(part.arguments_json()))}
        if isinstance(part, OwnResult):
            result = part.source.piece | {"tool_use_id": part.id}
            if not result.get("content") or _is_blank(JsonNode(result["content"])):
                # Blank content is replaced, since Anthropic refuses an empty text block, and an error with no text.
                return result | {"content": "Error" if part.is_error else ""}
            return result
        if isinstance(part, ToolResult):
            return {"type": "tool_result", "tool_use_id": part.id, "content": part.text()}
        return _piece_of(part)


class _Gemini(_Form):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._calls: dict[str, tuple[int, Json]] = {}  # Each call's position and its `functionCall`, by our id for it.

    def read(self, turns: list[Any]) -> Iterable[tuple[str, list[Any]]]:
        finder = CallFinder()
        for at, (is_model, contents) in enumerate(groupby(ProtoNode(turns).each(), is_models)):
            found = [
                (part, Provenance(part.need(dict), each.value)) for each in contents for part in each["parts"].each()
            ]
            found = [(part, source) for part, source in found if not _is_blank_text(part)]
            if is_model:
                parts = [self._models_part(*each, call_id_at(at, number)) for number, each in enumerate(found)]
                finder.open(only(ToolUse, parts))
                yield "assistant", parts
            else:
                call_ids = iter(finder.answered_by([part for part, _ in found]))
                yield "user", [self._users_part(part, source, next(call_ids)) for part, source in found]

    def _models_part(self, part: ProtoNode, source: Provenance, spare_id: str) -> Any:
        call = part["functionCall"]
        if call.value is None:
            return OwnReasoning("", source=source) if part["thought"].value else Other(source)
        name = call["name"].get(str) or ""
        return OwnCall(call["id"].get(str) or spare_id, name, arguments_text(call["args"]), source=source)

    def _users_part(self, part: ProtoNode, source: Provenance, call_id: str | None) -> Any:
        if call_id is None:
            return Other(source)
        response = part["functionResponse"]
        media: list[Any] = [Other(Provenance(each.need(dict), {})) for each in response["parts"].each()]
        text, is_error = result_text(response)
        return OwnResult(call_id, [text, *media], is_error, source=source)

    def write(self, role: str, parts: list[Any]) -> list[Json]:
        # Results are sorted into the order of their calls, since Gemini matches calls without ids by order alone.
        results = sorted(only(ToolResult, parts), key=lambda result: self._calls[result.id][0])
        pieces = [self.piece(part) for part in (*results, *parts[len(results) :])]
        messages = _messages_of(parts)
        if len(messages) == 1 and pieces == messages[0]["parts"]:
            return messages
        return [_merged(messages) | {"role": "model" if role == "assistant" else "user", "parts": pieces}]

    def piece(self, part: Any) -> Json:
        if isinstance(part, str):
            return {"text": part}
        if isinstance(part, OwnCall):
            member = spelling(part.source.piece, "functionCall")
            call = part.source.piece[member] | {"name": part.name}
            if "id" in call:
                call["id"] = part.id
            if "args" in call:
                call["args"] = loads(bytes(part.arguments_json()))
            self._calls[part.id] = len(self._calls), call
            return part.source.piece | {member: call}
        if not isinstance(part, ToolResult):
            return _piece_of(part)
        call = self._calls[part.id][1]
        if not isinstance(part, OwnResult):
            return {"functionResponse": present(id=call.get("id"), name=call["name"], response={"output": part.text()})}
        member = spelling(part.source.piece, "functionResponse")
        response = part.source.piece[member] | {"name": call["name"]}
        if "id" in response and "id" in call:
            response["id"] = call["id"]
        if not isinstance(response.get("response"), dict):
            response["response"] = {"output": part.text()}
        return part.source.piece | {member: response}


_FORMS: dict[str, type[_Chat | _Responses | _Messages | _Gemini]] = {
    "openai": _Chat,
    "responses": _Responses,
    "anthropic": _Messages,
    "gemini": _Gemini,
}


def _side_of(role: str) -> str:
    return {"assistant": "assistant", "system": "system", "developer": "system"}.get(role, "user")


def _is_blank(content: JsonNode) -> bool:
    if isinstance(content.value, str):
        return not content.value.strip()
    return all(map(_is_blank_text, content.each()))


def _is_blank_text(block: JsonNode) -> bool:
    is_only_text = block.need(dict).keys() <= {"type", "text", "cache_control", "annotations"}
    is_of_text_type = (block["type"].get(str) or "text").endswith("text")
    return is_only_text and is_of_text_type and not (block["text"].get(str) or "").strip()


def _result_parts(content: JsonNode) -> list[Any]:
    """Returns a tool result's content as parts: strings for its text, and `Other` for blocks such as images."""
    if not isinstance(content.value, list):
        return [arguments_text(content)]
    parts: list[Any] = []
    for block in content.each():
        if block["text"].value is not None:
            parts.append(block.string("text"))
        elif block["type"].value == "tool_reference":
            parts.append(arguments_text(block))
        else:
            parts.append(Other(Provenance(block.value, {})))
    return parts


def _is_stray_content(part: Any) -> bool:
    """Whether the part was inside a tool result that answers no call."""
    return isinstance(part, str) or (isinstance(part, Other) and part.source.message == {})


def _piece_of(part: OwnReasoning | Other) -> Json:
    return part.source.piece


def _messages_of(parts: list[Any]) -> list[Json]:
    """Returns the messages that these parts came from, each once."""
    messages = (part.source.message for part in parts if hasattr(part, "source"))
    return list({id(message): message for message in messages if message}.values())


def _merged(messages: list[Json]) -> Json:
    """Merges the messages' members. If several have the same member, the first value that is not empty wins."""
    merged: Json = {}
    for message in messages:
        merged |= {name: value for name, value in message.items() if not merged.get(name)}
    return merged


def _without(holder: Json, name: str) -> Json:
    return {key: value for key, value in holder.items() if key != name}
