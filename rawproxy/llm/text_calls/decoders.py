"""Puts the scanner's calls into an answer: into its events, into relayed chat chunks, or into a whole completion."""

from collections.abc import Hashable
from typing import Any

from rawproxy.llm.events import Channel, Delta, End, Event, Finish, Frame, ToolCall
from rawproxy.llm.formats.chat.chunks import FINISHES, NO_REASON
from rawproxy.llm.formats.chat.relay import ChatRelay
from rawproxy.llm.formats.common.decode import Reading, made_frame, string
from rawproxy.llm.jsonio import dig, dumps, loads
from rawproxy.llm.request import Json
from rawproxy.llm.stream.shape import envelope
from rawproxy.llm.tags import new_id
from rawproxy.llm.text_calls.markup import OPENING_CHARS, TextCall
from rawproxy.llm.text_calls.offered import Offered, offered_name
from rawproxy.llm.text_calls.scanner import TextCallScanner

# This name is added to `adapted` when markup is turned into a call, or when a call's name is corrected.
TEXT_TOOL_CALLS = "text_tool_calls"


class TextCalls:
    """Turns markup in a translated answer's text into tool call events. `RestoringDecoder` runs it as one step."""

    __slots__ = ("_adapted", "_block", "_offered", "_scanner")

    def __init__(self, offered: Offered, adapted: list[str]) -> None:
        self._offered = offered
        self._scanner = TextCallScanner(offered)
        self._adapted = adapted
        self._block: Hashable = 0

    @property
    def held_chars(self) -> int:
        return self._scanner.held_chars

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        return OPENING_CHARS if delta.channel is Channel.TEXT and not self._scanner.is_off else ()

    def catch_up(self, delta: Delta) -> None:
        if delta.channel is Channel.TEXT:
            self._scanner.catch_up(delta.text)

    def take(self, event: Event) -> list[Event]:
        if isinstance(event, ToolCall) and (name := offered_name(event.name, self._offered)) != event.name:
            event.name = name
            _note(self._adapted)
        if self._scanner.is_off:
            return [event]
        if isinstance(event, Delta) and event.channel is Channel.TEXT:
            self._block = event.block
            text = self._scanner.feed(event.text)
            return [event] if text == event.text and self._scanner.is_idle else self._deltas(text)
        if isinstance(event, End) or (isinstance(event, Finish) and event.reason in ("stop", "tool_calls")):
            return [*self._finish(), event]
        if isinstance(event, ToolCall | Finish):
            return [*self._deltas(self._scanner.turn_off()), event]
        return [event]

    def _deltas(self, text: str) -> list[Event]:
        return [Delta(text, Channel.TEXT, self._block)] if text else []

    def _finish(self) -> list[Event]:
        text, calls = self._scanner.finish()
        events = self._deltas(text)
        for block, call in enumerate(calls):
            events += [ToolCall(block, new_id("call"), call.name), Delta(call.arguments, Channel.ARGUMENTS, block)]
        if calls:
            _note(self._adapted)
        return events


class TextCallRelay(ChatRelay):
    """Rewrites each chunk's text before it is relayed, so that the vendor's other members still pass."""

    __slots__ = ("_adapted", "_offered", "_scanners")

    def __init__(self, reading: Reading, offered: Offered, adapted: list[str]) -> None:
        super().__init__(reading)
        self._offered = offered
        self._adapted = adapted
        self._scanners: dict[Hashable, TextCallScanner] = {}  # The key is the choice's index.

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        if delta.channel is Channel.TEXT and not self._scanners[delta.block].is_off:
            return OPENING_CHARS
        return super().watched(delta)

    def catch_up(self, delta: Delta) -> None:
        if delta.channel is Channel.TEXT:
            self._scanners[delta.block].catch_up(delta.text)
        super().catch_up(delta)

    def _read_chunk(self, frame: Frame, choices: list[Json], outcome: list[Event]) -> list[Event]:
        must_see_more = [self._scan(frame, choice) for choice in choices]
        events = super()._read_chunk(frame, choices, outcome)
        if any(must_see_more) and events and isinstance(delta := events[0], Delta) and delta.path is not None:
            # The scanner must see the next text. Clearing `path` keeps that text off the fast path.
            delta.envelope = envelope(frame.json, delta.path, frame.name)
            delta.path = None
        return events

    def _read_done(self) -> list[Event]:
        """Handles `[DONE]`. Any choice with no finish reason gets one, so that its scanner releases what it holds."""
        choices = [
            {"index": index, "delta": {}, "finish_reason": "stop"}
            for index, scanner in self._scanners.items()
            if not scanner.is_off
        ]
        last = self.decode(made_frame({"choices": choices})) if choices else []
        return last + super()._read_done()

    def _scan(self, frame: Frame, choice: Json) -> bool:
        """Scans a choice and rewrites it in place.

        Returns True if it had text and the scanner must see the next too.
        """
        if _correct_names(choice["delta"], self._offered):
            frame.repaired = True
            _note(self._adapted)
        index = choice.get("index") or 0
        scanner = self._scanners.get(index)
        if scanner is None:
            scanner = self._scanners[index] = TextCallScanner(self._offered)
        if scanner.is_off:
            return False
        delta = choice["delta"]
        given = string(delta.get("content"))
        self.held_chars -= scanner.held_chars
        text, calls = _scan_choice(scanner, delta, choice.get("finish_reason"))
        self.held_chars += scanner.held_chars
        if text != given:
            delta["content"] = text
            frame.repaired = True
        if calls:
            delta["tool_calls"] = [_chat_call(call) | {"index": at} for at, call in enumerate(calls)]
            choice["finish_reason"] = "tool_calls"
            frame.repaired = True
            _note(self._adapted)
        return bool(given) and (text != given or not scanner.is_idle)


def completion_with_calls(body: bytes, offered: Offered) -> bytes | None:
    """Returns a whole chat completion with its markup turned into calls, or None if it needs no change."""
    completion = loads(body)
    choices = dig(completion, ("choices",))
    has_changed = False
    for choice in choices if isinstance(choices, list) else ():
        message = dig(choice, ("message",))
        has_changed |= _correct_names(message, offered)
        if not isinstance(dig(message, ("content",)), str):
            continue
        text, calls = _scan_choice(TextCallScanner(offered), message, str(choice.get("finish_reason")))
        if calls:
            message.update(content=text or None, tool_calls=[_chat_call(call) for call in calls])
            choice["finish_reason"] = "tool_calls"
            has_changed = True
    return dumps(completion) if has_changed else None


def _scan_choice(scanner: TextCallScanner, delta: Json, reason: str | None) -> tuple[str, list[TextCall]]:
    """Returns the text that may pass now, and the calls, if the choice has ended with any."""
    text = scanner.feed(string(delta.get("content")))
    if delta.get("tool_calls") or delta.get("function_call"):
        return text + scanner.turn_off(), []
    if reason is None or reason in NO_REASON:
        return text, []
    if FINISHES.get(reason.lower(), "stop") not in ("stop", "tool_calls"):
        return text + scanner.turn_off(), []
    rest, calls = scanner.finish()
    return text + rest, calls


def _correct_names(delta: Any, offered: Offered) -> bool:
    """Corrects each call's name in place to that of an offered tool. Returns whether any name changed."""
    calls = dig(delta, ("tool_calls",))
    has_changed = False
    for call in calls if isinstance(calls, list) else ():
        name = dig(call, ("function", "name"))
        if name and isinstance(name, str):
            call["function"]["name"] = offered_name(name, offered)
            has_changed |= call["function"]["name"] != name
    return has_changed


def _note(adapted: list[str]) -> None:
    if TEXT_TOOL_CALLS not in adapted:
        adapted.append(TEXT_TOOL_CALLS)


def _chat_call(call: TextCall) -> Json:
    return {"id": new_id("call"), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
