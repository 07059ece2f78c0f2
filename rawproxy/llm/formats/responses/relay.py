"""Passes a Responses stream on to a client of that API, and supplies what servers that imitate it leave out."""

from msgspec import Raw

from rawproxy.llm.events import Delta, Event, Frame
from rawproxy.llm.formats.common.decode import Reading, count, extras_of, made_frame, string, wrapped
from rawproxy.llm.formats.responses import whole
from rawproxy.llm.formats.responses.decode import DELTAS, ENDINGS, ResponseEventDecoder
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id

MAX_KEPT_BYTES = 256 * 1024  # This bounds the finished items, which are kept in case the last event leaves them out.

_POSITION = ("type", "item_id", "output_index", "content_index", "summary_index", "sequence_number")
_MERGEABLE = frozenset((*_POSITION, "delta", "obfuscation"))
_PREAMBLE = ("response.created", "response.queued", "response.in_progress", "keepalive", "ping", *ENDINGS)
_OPENING = ("response.created", "response.queued", "response.in_progress")


class ResponsesRelay(ResponseEventDecoder):
    __slots__ = ("_finished_items", "_has_item", "_has_part", "_kept_bytes")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._finished_items: list[Raw] = []
        self._kept_bytes = 0
        self._has_item = False  # A message has been opened.
        self._has_part = False  # The latest message has a part of content.

    def document_of(self, frames: list[Json]) -> Json:
        return whole.response_of(frames)

    def _read_event(self, kind: str, frame: Frame) -> list[Event]:
        event = frame.json
        if not kind:
            return []
        if event.get("type") != kind:
            event["type"] = frame.name = kind
            frame.repaired = True
        elif frame.repaired:
            frame.name = kind
        if kind in DELTAS:
            opening = self._open_text(event) if kind == "response.output_text.delta" and not self._has_part else []
            return [*opening, frame] if opening else self._read_delta(kind, frame)
        self._follow(kind, frame)
        frame.preamble = kind in _PREAMBLE or _is_empty_text(event.get("item") or event.get("part") or event)
        if kind in ENDINGS and not self._has_items and event["response"].get("output"):
            # Codex reads only the events of items, so an answer that is all in the last event would look empty.
            return [*(made_frame(each, each["type"]) for each in whole.item_events(event["response"])), frame]
        return [frame]

    def _follow(self, kind: str, frame: Frame) -> None:
        """Notes whether a message is open, and gives an event the lists that the SDKs add to."""
        event = frame.json
        if kind in _OPENING and isinstance(event.get("response"), dict):
            _supply_list(frame, event["response"], "output")
        elif kind == "response.output_item.added" and event["item"].get("type") == "message":
            self._has_item = True
            self._has_part = bool(event["item"].get("content"))
            _supply_list(frame, event["item"], "content")
        elif kind == "response.content_part.added" and self._has_item:
            self._has_part = True
        elif kind == "response.output_item.done":
            self._keep(frame)
        elif kind in ENDINGS and not event["response"].get("output") and self._finished_items:
            event["response"]["output"] = [loads(bytes(item)) for item in self._finished_items]
            frame.repaired = True

    def _keep(self, frame: Frame) -> None:
        self._kept_bytes += len(frame.data)
        if self._kept_bytes > MAX_KEPT_BYTES:
            self._finished_items = []
            self.held_chars = 0
        elif frame.data:
            self.held_chars = self._kept_bytes
            self._finished_items.append(Raw(dumps(frame.json["item"])))

    def _open_text(self, delta: Json) -> list[Event]:
        """Returns the events that must come before text. Without them Codex drops the text, and the SDKs raise."""
        item_id = delta.get("item_id") or new_id("msg")
        position = {"output_index": count(delta, "output_index"), "sequence_number": count(delta, "sequence_number")}
        item: Json = {"type": "message", "id": item_id, "role": "assistant", "status": "in_progress", "content": []}
        part = {"type": "output_text", "text": "", "annotations": []}
        events: list[Json] = [] if self._has_item else [{"type": "response.output_item.added", "item": item}]
        events.append({"type": "response.content_part.added", "item_id": item_id, "content_index": 0, "part": part})
        self._has_item = self._has_part = True
        return [made_frame(event | position, event["type"], preamble=True) for event in events]

    def _read_delta(self, kind: str, frame: Frame) -> list[Event]:
        event = frame.json
        text = string(event["delta"])
        block = (kind, count(event, "output_index"), count(event, "content_index"), count(event, "summary_index"))
        if not (event.get("logprobs") or self._is_news(extras_of(event, _MERGEABLE))):
            return [Delta(text, DELTAS[kind], block, ("delta",))] if text else []
        if not (text and self._smooth):
            return [frame]
        # The text is split off so that it can be paced. The frame's other members follow in one event with no text.
        bare: Json = {name: event[name] for name in _POSITION if name in event}
        if "logprobs" in event:
            bare["logprobs"] = []
        rest = made_frame(event | {"delta": ""}, frame.name)
        return [wrapped(text, DELTAS[kind], block, bare, ("delta",), frame.name), rest]


def _supply_list(frame: Frame, holder: Json, name: str) -> None:
    if holder.get(name) is None:
        holder[name] = []
        frame.repaired = True


def _is_empty_text(holder: Json) -> bool:
    """Returns whether an item, a part or an event only begins or ends a text that has no characters."""
    if holder.get("type") == "message":
        return all(map(_is_empty_text, holder.get("content") or ()))
    return holder.get("type") in ("output_text", "response.output_text.done") and not holder.get("text")
