"""Passes a Messages stream on to a client of that API, and supplies what servers that imitate it leave out."""

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Delta, Event, Frame
from rawproxy.llm.formats.common.decode import (
    MAX_BLOCKS,
    Reading,
    count,
    extras_of,
    is_blank,
    made_frame,
    string,
    wrapped,
)
from rawproxy.llm.formats.messages import whole
from rawproxy.llm.formats.messages.decode import DELTAS, MessageEventDecoder, text_delta
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id

_PREAMBLE = ("message_start", "ping", "content_block_stop", "message_delta", "message_stop")
# Anthropic's reason for each of chat's that a server may let through.
_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
    "sensitive": "refusal",
}
# Each kind of block must start with these members, since the SDKs append the block's deltas to them.
_EMPTY_BLOCKS: dict[str, Json] = {
    "text": {"text": ""},
    "thinking": {"thinking": "", "signature": ""},
    "tool_use": {"input": {}},
}


class MessagesRelay(MessageEventDecoder):
    __slots__ = ("_has_calls", "_has_reason", "_has_started", "_indexes", "_next_index", "_open")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._has_started = False
        self._has_calls = False
        self._has_reason = False
        # The SDKs find a block by its place in a list, so the client's indexes must count up from 0 with no gap.
        self._indexes: dict[int, int] = {}  # The client's index for each of the vendor's.
        self._next_index = 0
        self._open: list[int] = []  # The client's indexes of the blocks that have not been stopped.

    def document_of(self, frames: list[Json]) -> Json:
        return whole.message_of(frames)

    def _read_event(self, kind: str, frame: Frame, outcome: list[Event]) -> list[Event]:
        if not kind or any(isinstance(entry, Failure) for entry in outcome):
            return []
        if kind == "message_start" and self._has_started:
            return []
        if frame.name != kind and kind.isidentifier():
            frame.name = kind  # The SDKs skip an event that is not named for its type.
            frame.repaired = True
        _supply(frame, frame.json, {"type": kind})
        frame.preamble = kind in _PREAMBLE
        if kind == "ping":
            return [frame]
        events = [] if self._has_started else self._start_message(kind, frame)
        if kind == "content_block_delta":
            events += self._continue_block(frame)
        elif kind == "content_block_start":
            events += self._start_block(frame)
        elif kind == "content_block_stop":
            events += self._stop_block(frame)
        elif kind in ("message_delta", "message_stop"):
            events += self._end_message(kind, frame)
        else:
            events.append(frame)
        if len(events) > 1 and isinstance(events[-1], Delta) and events[-1].envelope is None:
            # The whole frame is sent, since the reader can relay a bare Delta only if it is the first event.
            events[-1] = frame
        return events

    def _start_message(self, kind: str, frame: Frame) -> list[Event]:
        self._has_started = True
        start = frame if kind == "message_start" else _made("message_start", message={})
        message = start.json["message"]
        _supply(start, message, {"type": "message", "role": "assistant", "model": "", "content": [], "usage": {}})
        _supply(start, message["usage"], {"input_tokens": 0, "output_tokens": 0})
        if not message.get("id"):
            _supply(start, message, {"id": new_id("msg")})
        return [] if start is frame else [start]

    def _start_block(self, frame: Frame) -> list[Event]:
        block = frame.json["content_block"]
        kind = block["type"]
        self._open_block(count(frame.json, "index"))
        index = self._renumber(frame)
        _supply(frame, block, _EMPTY_BLOCKS.get(kind, {}))
        if kind == "tool_use":
            self._has_calls = True
            if not block.get("id"):
                block["id"] = new_id("toolu")
                frame.repaired = True
        is_text = kind in ("text", "thinking")
        frame.preamble = is_text and not extras_of(block, ("type",))
        if self._smooth and is_text and string(block[kind]):
            text, block[kind] = block[kind], ""
            frame.repaired = True
            return [frame, _own_delta(text, index, f"{kind}_delta")]
        return [frame]

    def _continue_block(self, frame: Frame) -> list[Event]:
        event = frame.json
        inner = event["delta"]
        events: list[Event] = []
        if count(event, "index") not in self._indexes:
            kind = inner["type"].removesuffix("_delta")
            if kind not in _EMPTY_BLOCKS:
                return [frame]
            index = self._open_block(count(event, "index"))
            events.append(_made("content_block_start", index=index, content_block={"type": kind} | _EMPTY_BLOCKS[kind]))
        index = self._renumber(frame)
        if inner["type"] not in DELTAS:
            return [*events, frame]
        member = DELTAS[inner["type"]][0]
        delta = text_delta(event)
        if not self._is_news(extras_of(event, ("type", "index", "delta")) + extras_of(inner, ("type", member))):
            frame.preamble = is_blank(inner.get(member))
            _supply(frame, inner, {member: ""})
            return [*events, delta or frame]
        if delta and self._smooth:
            rest = made_frame(event | {"delta": inner | {member: ""}}, frame.name)
            return [*events, _own_delta(delta.text, index, inner["type"]), rest]
        return [*events, frame]

    def _stop_block(self, frame: Frame) -> list[Event]:
        if self._indexes.get(count(frame.json, "index")) not in self._open:
            return []
        self._open.remove(self._renumber(frame))
        return [frame]

    def _end_message(self, kind: str, frame: Frame) -> list[Event]:
        if kind == "message_delta":
            self._correct_ending(frame)
            if not self._has_reason:
                return [frame]
        events: list[Event] = [_made("content_block_stop", index=index) for index in self._open]
        self._open = []
        if not self._has_reason:
            ending = _made("message_delta", delta={"stop_reason": "end_turn", "stop_sequence": None})
            self._correct_ending(ending)
            events.append(ending)
        return [*events, frame]

    def _correct_ending(self, frame: Frame) -> None:
        _supply(frame, frame.json, {"delta": {}, "usage": {}})
        _supply(frame, frame.json["usage"], {"output_tokens": self._usage.output if self._usage else 0})
        delta = frame.json["delta"]
        if reason := delta.get("stop_reason"):
            self._has_reason = True
            delta["stop_reason"] = _standard_reason(reason, self._has_calls)
            frame.repaired |= delta["stop_reason"] != reason

    def _open_block(self, vendors_index: int) -> int:
        index = self._next_index
        if index >= 4 * MAX_BLOCKS:
            raise ValueError("too many blocks")
        self._next_index += 1
        self._indexes[vendors_index] = index
        self._open.append(index)
        return index

    def _renumber(self, frame: Frame) -> int:
        """Gives an event the client's index for its block, and returns that."""
        index = self._indexes[count(frame.json, "index")]
        frame.repaired |= frame.json.get("index") != index
        frame.json["index"] = index
        return index


def correct_message(message: Json) -> bool:
    """Gives a whole message the stop reason that its stream would have had. Returns whether that changed it."""
    reason = message["stop_reason"]
    has_calls = any(block.get("type") == "tool_use" for block in message["content"])
    message["stop_reason"] = _standard_reason(reason or "end_turn", has_calls)
    return bool(message["stop_reason"] != reason)


def _standard_reason(reason: str, has_calls: bool) -> str:
    standard = _REASONS.get(reason, reason)
    return "tool_use" if standard == "end_turn" and has_calls else standard


def _supply(frame: Frame, holder: Json, defaults: Json) -> None:
    """Fills in the members that `holder`, which is a part of the frame, lacks."""
    for name, value in defaults.items():
        if holder.get(name) is None:
            holder[name] = value
            frame.repaired = True


def _made(kind: str, **members: object) -> Frame:
    return made_frame({"type": kind, **members}, kind, preamble=True)


def _own_delta(text: str, index: int, kind: str) -> Delta:
    member, channel = DELTAS[kind]
    event = {"type": "content_block_delta", "index": index, "delta": {"type": kind}}
    return wrapped(text, channel, index, event, ("delta", member), "content_block_delta")
