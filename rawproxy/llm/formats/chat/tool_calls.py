"""Tool calls as chat streams them, in pieces, which vendors number and name in many ways."""

from rawproxy.llm.events import Channel, Delta, Event, ToolCall
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, string
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import new_id, tag_signature


class Calls:
    """One choice's tool calls. Repairs each piece into the form that the SDKs add up: dense indexes, and names once."""

    __slots__ = ("_by_index", "_count", "_nameless", "_vendor")

    def __init__(self, vendor: str = "") -> None:
        self._vendor = vendor
        self._by_index: dict[int | None, tuple[int, int]] = {}  # the vendor's index: ours, and a hash of the id
        self._count = 0
        self._nameless: dict[int, ToolCall] = {}  # by our index: calls whose name is still to come

    def repair(self, piece: Json) -> ToolCall | None:
        """Returns the call that this piece names, if it is the first to."""
        kind = "custom" if piece.get("custom") else "function"
        function = piece[kind] = piece.get(kind) or {}
        call_id, name, index = string(piece.get("id")), string(function.get("name")), piece.get("index")
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = dumps(function["arguments"]).decode()
        index = index if index is None else int(index)
        known = self._by_index.get(index)
        # Some vendors give every call the same index, or none.
        if known and not (name and (hash(call_id) != known[1] if call_id else index is None)):
            piece["index"] = known[0]
            late = self._nameless.pop(known[0], None) if name else None
            if call_id:
                del piece["id"]
            if name and not late:
                del function["name"]
            if piece.get("type", kind) != kind:
                del piece["type"]
            return late and ToolCall(late.block, late.id, name, late.signature)
        if self._count >= MAX_BLOCKS:
            raise ValueError("too many tool calls")
        self._by_index[index] = self._count, hash(call_id)
        piece.update(index=self._count, id=call_id or new_id("call"), type=kind)
        if kind == "function":
            function["arguments"] = string(function.get("arguments"))
        self._count += 1
        signature = string(dig(piece, ("extra_content", "google", "thought_signature")))
        call = ToolCall(
            piece["index"], piece["id"], name, tag_signature("google", signature, self._vendor) if signature else None
        )
        if not name:
            self._nameless[piece["index"]] = call
        return call if name else None

    def events(self, pieces: list[Json]) -> list[Event]:
        events: list[Event] = []
        for piece in pieces:
            if start := self.repair(piece):
                events.append(start)
            if arguments := string(piece["function"].get("arguments")):
                if piece["index"] in self._nameless:
                    raise ValueError("arguments for a call with no name")
                events.append(Delta(arguments, Channel.ARGUMENTS, piece["index"]))
        return events
