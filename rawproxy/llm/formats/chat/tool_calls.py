"""Tool calls as chat streams them, in pieces, which vendors number and name in many ways."""

import re

from rawproxy.llm.events import Channel, Delta, Event, ToolCall
from rawproxy.llm.formats.chat.signatures import signature_on
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, string
from rawproxy.llm.jsonio import dumps, loads, raw_object
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id

MAX_NAME_CHARS = 1024
MAX_WAITING_CHARS = 4 << 20  # This bounds the ids and arguments that come ahead of their calls' names.
OPENING_CHARS = 64  # This many characters of a call's arguments are kept, to recognise them if they are sent again.
OBJECT_START = rb"{\""  # A piece with `{"` in it may begin the arguments anew, so it never takes the fast path.

_FIRST_KEY = re.compile(r'\s*\{\s*"[\w$@-]')


class _Call:
    __slots__ = (
        "argument_chars",
        "early_arguments",
        "first_piece",
        "id_hash",
        "index",
        "is_cumulative",
        "is_fragmented",
        "is_named_again",
        "last_char",
        "name",
        "opening",
        "start",
        "whole_hash",
    )

    def __init__(self, start: ToolCall, first_piece: Json, id_hash: int) -> None:
        self.index: int = first_piece["index"]
        self.id_hash = id_hash  # The hash of the id as the vendor sent it, which may be empty.
        self.name = start.name
        self.opening = ""  # The start of the call's first piece of arguments.
        self.whole_hash: int | None = None  # The hash of its arguments, if they came as one whole object.
        self.is_fragmented = False  # Arguments have come in a piece that did not repeat the name.
        self.is_named_again = False  # The call is fragmented, and its latest piece had the name but no arguments.
        self.is_cumulative: bool | None = None  # Each piece repeats all the arguments so far. None until piece two.
        self.argument_chars = 0
        self.last_char = ""  # The last character of its arguments so far, other than blanks.
        # These three are only needed while the call is held back until its name is complete.
        self.start = start
        self.first_piece = first_piece
        self.early_arguments: list[str] = []

    def note(self, arguments: str) -> None:
        self.argument_chars += len(arguments)
        self.last_char = arguments.rstrip()[-1:] or self.last_char

    def is_followed_by_object(self, arguments: str) -> bool:
        """Whether a piece cannot be more of this call's arguments: JSON never has `{"key` straight after `}`."""
        return self.last_char == "}" and _FIRST_KEY.match(arguments) is not None

    def is_ready(self) -> bool:
        """Whether the name is complete, which is so once arguments follow it.

        A lone `{}` does not count, since some vendors first send that as a placeholder.
        """
        return bool(self.name) and self.early_arguments not in ([], ["{}"])


class Calls:
    """One choice's tool calls. It corrects each piece into the form that the SDKs add up: dense indexes, and one name.

    A name may come late or in parts, so a call waits until its arguments begin. Until then its first piece may change.
    """

    __slots__ = ("_by_index", "_latest", "_vendor", "_waiting_chars", "count", "must_see_all", "waiting")

    def __init__(self, vendor: str = "") -> None:
        self.count = 0
        # The calls whose names may not be complete, by the index that we gave them.
        self.waiting: dict[int, _Call] = {}
        self.must_see_all = False  # Every piece needs correcting, so none may take the fast path.
        self._vendor = vendor
        self._by_index: dict[int | None, _Call] = {}  # The key is the vendor's index.
        self._latest: _Call | None = None  # The call that last received arguments.
        self._waiting_chars = 0

    def add(self, pieces: list[Json]) -> list[Event]:
        """Corrects one chunk's pieces in place, and returns the events that they complete."""
        events: list[Event] = []
        kept = []
        for piece in pieces:
            call = self._correct(piece)
            if call is None:
                continue
            kept.append(piece)
            body = piece.get("custom") or piece["function"]
            arguments = string(body.get("arguments") or body.get("input"))
            call.note(arguments)
            self._latest = call if arguments else self._latest
            if arguments and not call.opening:
                call.opening = arguments[:OPENING_CHARS]
                call.whole_hash = hash(arguments) if arguments != "{}" and _is_object(arguments) else None
            if call.index in self.waiting:
                self._hold(call, arguments)
                events += self.release(up_to=call.index) if call.is_ready() else []
            elif arguments:
                events.append(Delta(arguments, Channel.ARGUMENTS, call.index))
        pieces[:] = kept
        return events

    def catch_up(self, arguments: str) -> None:
        """Takes note of more arguments for the latest call, which have taken the fast path."""
        if self._latest is not None:
            self._latest.note(arguments)
            self._latest.is_fragmented = True
            self._latest.is_named_again = False

    def release(self, up_to: int = MAX_BLOCKS) -> list[Event]:
        """Returns the events of the waiting calls that have a name, since something else has followed them."""
        events: list[Event] = []
        for call in [call for call in self.waiting.values() if call.name and call.index <= up_to]:
            del self.waiting[call.index]
            events.append(ToolCall(call.index, call.start.id, call.name, call.start.signature))
            if call.early_arguments:
                events.append(Delta("".join(call.early_arguments), Channel.ARGUMENTS, call.index))
            call.start = _RELEASED
            call.first_piece = {}
            call.early_arguments = []
        if not self.waiting:
            self._waiting_chars = 0
        return events

    def finish(self) -> list[Event]:
        """Releases what still waits at the answer's end. Raises ValueError if arguments never got a name."""
        events = self.release()
        if any(call.early_arguments for call in self.waiting.values()):
            raise ValueError("arguments for a call with no name")
        for call in self.waiting.values():
            call.first_piece.clear()  # A call with only an id is dropped. Emptying its piece makes a relay omit it.
        self.count -= len(self.waiting)
        self.waiting.clear()
        return events

    def _correct(self, piece: Json) -> _Call | None:
        """Returns the call that a piece belongs to, or None for an empty piece that belongs to none."""
        kind = "custom" if piece.get("custom") else "function"
        body = piece[kind] = piece.get(kind) or {}
        if isinstance(body.get("arguments"), dict | list):
            body["arguments"] = dumps(body["arguments"]).decode()
        if type(piece.get("id")) is int:
            piece["id"] = str(piece["id"])
        call_id = string(piece.get("id"))
        name = string(body.get("name"))
        arguments = string(body.get("arguments"))
        index = None if piece.get("index") is None else int(piece["index"])
        call = self._by_index.get(index)
        if arguments.startswith('"{') and ((call is None and name) or (call is not None and not call.opening)):
            arguments = body["arguments"] = decoded_once(arguments)
        if call is None and not (call_id or name):
            # Some vendors number only a call's first piece, or give each piece a new number.
            call = next(reversed(self._by_index.values()), None)
            if not arguments:
                return None
        if call is not None:
            if not self._starts_another(call, call_id, name, arguments, index):
                self._continue(call, piece, kind)
                return call
            body["name"] = name or call.name
            if hash(call_id) == call.id_hash:
                piece["id"] = None  # Two calls must not share an id, so this one gets a new one.
        self._by_index.pop(index, None)
        self._by_index[index] = call = self._start(piece, kind, hash(call_id))
        return call

    def _starts_another(self, call: _Call, call_id: str, name: str, arguments: str, index: int | None) -> bool:
        """Whether a piece starts a new call, though it has the index of `call`.

        Some vendors give every call the same index, or none.
        """
        opens_object = arguments.lstrip().startswith("{")
        if not call.name or (arguments.strip() and not opens_object):
            return False
        if name and call_id and hash(call_id) != call.id_hash:
            return True
        # The call is over if its arguments came as one whole object, or if the vendor has announced its name anew.
        is_over = call.whole_hash not in (None, hash(arguments)) or call.is_named_again
        if is_over and opens_object and arguments != "{}":
            return True
        if call.is_fragmented and call.is_followed_by_object(arguments) and not _is_repeat(call, arguments):
            return True
        return bool(name and call.opening) and not call_id and (index is None or name != call.name)

    def _start(self, piece: Json, kind: str, id_hash: int) -> _Call:
        if self.count >= MAX_BLOCKS:
            raise ValueError("too many tool calls")
        piece.update(index=self.count, id=piece.get("id") or new_id("call"), type=kind)
        if kind == "function":
            piece[kind]["arguments"] = string(piece[kind].get("arguments"))
        start = ToolCall(self.count, piece["id"], string(piece[kind].get("name")), signature_on(piece, self._vendor))
        self._waiting_chars += len(start.id) + len(start.name) + len(start.signature or "")
        call = self.waiting[self.count] = _Call(start, piece, id_hash)
        self.count += 1
        return call

    def _continue(self, call: _Call, piece: Json, kind: str) -> None:
        body = piece[kind]
        piece["index"] = call.index
        if piece.get("id"):
            call_id = piece.pop("id")
            call.id_hash = call.id_hash or hash(call_id)
        if piece.get("type", kind) != kind:
            del piece["type"]
        name = body.pop("name") if body.get("name") else ""
        arguments = string(body.get("arguments"))
        if call.index in self.waiting:
            call.start.signature = call.start.signature or signature_on(piece, self._vendor)
            self._amend(call, kind, name, arguments)
        elif arguments and _is_cumulative(call, arguments):
            body["arguments"] = arguments[call.argument_chars :]
            self.must_see_all = True
        elif _adds_nothing(call, name, arguments):
            body["arguments"] = ""
        call.is_named_again = bool(name) and not arguments and call.is_fragmented
        call.is_fragmented |= bool(arguments) and not name

    def _amend(self, call: _Call, kind: str, name: str, arguments: str) -> None:
        """Moves more of a waiting call's name into its first piece, and drops a placeholder for its arguments."""
        first = call.first_piece[kind]
        if name and name != call.name:
            # The name may be sent again with more of it, or only its next part may.
            call.name = first["name"] = name if name.startswith(call.name) else call.name + name
            if len(call.name) > MAX_NAME_CHARS:
                raise ValueError("a tool's name is too long")
        if arguments.strip() and first.get("arguments") == "{}":
            first["arguments"] = call.opening = ""
            call.early_arguments = []
            call.argument_chars = 0
            call.last_char = ""

    def _hold(self, call: _Call, arguments: str) -> None:
        self._waiting_chars += len(arguments)
        if self._waiting_chars > MAX_WAITING_CHARS:
            raise ValueError("too much of a call has come before its name")
        if arguments:
            call.early_arguments.append(arguments)


_RELEASED = ToolCall(0, "", "")


def _is_cumulative(call: _Call, arguments: str) -> bool:
    """Whether each piece repeats all the arguments so far.

    That is so if the second piece begins like the first, unless the first ends where a nested object could open.
    """
    if call.is_cumulative is None and call.opening:
        may_nest = call.opening.rstrip().endswith((":", "[", ","))
        call.is_cumulative = not may_nest and call.opening.startswith("{") and arguments.startswith(call.opening)
    return bool(call.is_cumulative)


def _adds_nothing(call: _Call, name: str, arguments: str) -> bool:
    """Whether a piece only closes its call: with `{}`, or with all the arguments once more."""
    if call.whole_hash is not None:
        return arguments == "{}" or hash(arguments) == call.whole_hash
    has_ended = bool(name) or call.is_followed_by_object(arguments)
    return has_ended and call.is_fragmented and _is_repeat(call, arguments)


def _is_repeat(call: _Call, arguments: str) -> bool:
    """Whether a piece has all of a fragmented call's arguments again. The vendor may have spaced them differently."""
    if call.is_cumulative:
        return True
    return "".join(arguments.split()).startswith("".join(call.opening.split())) and _is_object(arguments)


def decoded_once(arguments: str) -> str:
    """Returns a call's arguments, unwrapped if the server encoded them twice, as a JSON string around the object."""
    try:
        inner = loads(arguments.encode()) if arguments.startswith('"{') else None
    except ValueError:
        return arguments
    return inner if isinstance(inner, str) and _is_object(inner) else arguments


def _is_object(text: str) -> bool:
    if not text.rstrip().endswith("}"):
        return False
    try:
        raw_object(text)
    except (ValueError, RecursionError):
        return False
    return True
