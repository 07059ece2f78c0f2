"""What Anthropic's own tools add to an answer: their calls and results, and citations."""

from rawproxy.llm.events import Citation, CodeRun, Event, Search, Signature
from rawproxy.llm.formats.common.decode import MAX_BLOCKS, count, sources, string
from rawproxy.llm.jsonio import dig, loads
from rawproxy.llm.request import Json
from rawproxy.llm.tags import tag_tool_run

MAX_HELD_CHARS = 4 << 20  # This bounds the calls and citations of one answer.


class ServerRuns:
    __slots__ = ("_calls", "_citations", "_cited_chars", "_held", "_pieces", "_vendor", "citing")

    def __init__(self, vendor: str) -> None:
        self.citing = False  # The open block has citations, so its text must be counted.
        self._vendor = vendor
        self._calls: dict[str, tuple[Json, list[str]]] = {}  # Each call's block and the pieces of its input, by id.
        self._pieces: list[str] = []  # These are the pieces of the latest call's input.
        self._held = 0
        self._citations: list[Json] = []
        self._cited_chars = 0

    def start(self, block: Json) -> list[Event]:
        """Notes the start of any block. For a tool's result, it returns the events of that whole run."""
        self.citing = block.get("citations") is not None
        self._cited_chars = len(string(block.get("text")))
        self._citations = block.get("citations") or []
        if block["type"] == "server_tool_use":
            self._hold(len(repr(block)))
            self._pieces = []
            self._calls[string(block["id"])] = block, self._pieces
        elif block.get("tool_use_id") in self._calls:
            call, pieces = self._calls.pop(block["tool_use_id"])
            call["input"] = loads("".join(pieces).encode()) if pieces else call.get("input") or {}
            return [*_run(call, block["content"]), Signature(tag_tool_run("anthropic-tool", call, block, self._vendor))]
        return []

    def add_input(self, text: str) -> None:
        self._hold(len(text))
        self._pieces.append(text)

    def add_text(self, text: str) -> None:
        self._cited_chars += len(text)

    def cite(self, citation: Json) -> None:
        self._hold(len(repr(citation)))
        self.citing = True
        self._citations.append(citation)

    def stop(self) -> list[Event]:
        """Returns the citations of the block that has ended. Each one supports all of that block's text."""
        citations, self._citations = self._citations, []
        self.citing = False
        return [
            Citation(source, -self._cited_chars, 0, string(each.get("cited_text")), from_end=True)
            for each in citations
            for source in sources([each])
        ]

    def _hold(self, chars: int) -> None:
        self._held += chars
        if self._held > MAX_HELD_CHARS or len(self._calls) >= MAX_BLOCKS:
            raise ValueError("too much of the vendor's own tools")


def _run(call: Json, result: Json | list[Json]) -> list[Event]:
    if isinstance(result, list):
        return [Search(string(dig(call, ("input", "query"))), sources(result))]
    if "stdout" not in result:
        return []  # An error, a fetched page or an edited file has no event. The model's text will describe it.
    code = string(dig(call, ("input", "code")) or dig(call, ("input", "command")))
    return [CodeRun(code, string(result["stdout"]) + string(result.get("stderr")), count(result, "return_code") > 0)]
