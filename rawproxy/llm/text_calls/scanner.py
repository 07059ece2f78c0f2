"""Finds the calls that end an answer's text, and lets all other text pass as it comes.

An agent will run the call, so the rules are strict. Markup is a call only if it is complete, names an offered tool,
starts a line outside code and reasoning, and has nothing but other calls after it. So markup is held until the answer
ends, or until prose shows that it was a quotation. The result never depends on how the text was cut into deltas.
"""

import re

from rawproxy.llm.text_calls.markup import OPENINGS, WRAPPERS, MarkupReader, TextCall
from rawproxy.llm.text_calls.offered import Offered

MAX_HELD_CHARS = 4 << 20
NAME_WITHIN_CHARS = 400  # Real markup names its tool within this many characters. Text that does not is released.
MAX_INDENT = 3  # In Markdown, a line that is indented further is code.
LINE_START_CHARS = 64  # This much of a line is enough to tell whether it is a code fence.

_BLANKS = re.compile(r"\s*")
# Text is scanned in pieces that end with an indent, a line or a tag, since only those can change the `_Position`.
_PIECE = re.compile(r"[^\S\n]+|[^\n>]*[\n>]?")
_OPENERS = tuple(WRAPPERS)
_END_OF_REASONING = "</think>"
_FENCE = re.compile(r"\s*(?:[-*>]\s+|\d+\.\s+)?(`{3,}(?=[^`]*$)|~{3,})(.*)")
# Llama and Qwen2.5-Coder write calls with no tag at all, so such JSON is a call only if it is the whole answer.
_UNTAGGED_JSON = re.compile(
    r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]+",\s*"(?:arguments":|parameters":(?!\s*\{\s*"type"))'
)
_OPEN_BRACE = re.compile(r"\A\{\s+")


class _Position:
    """Tracks whether the text so far ends inside a line, a code block or reasoning, where no call may start."""

    __slots__ = ("_closer", "_fence", "_in_reasoning", "_line", "_tail", "at_start")

    def __init__(self) -> None:
        self.at_start = True  # Nothing but blanks and reasoning has come.
        self._line = ""  # The start of the present line.
        self._tail = ""  # The last few characters, in which a tag may have begun.
        self._fence = ""  # The backticks or tildes that opened the code block that we are in.
        self._in_reasoning = False
        self._closer = ""  # The tag that will close markup which opened in mid-line. No call can start before it.

    def may_start_call(self) -> bool:
        if self._line.strip() or len(self._line.expandtabs(4)) > MAX_INDENT:
            return False
        return not (self._fence or self._in_reasoning or self._closer)

    def needs_tag(self) -> bool:
        """Whether a call could start only with a new tag.

        That is false at the answer's start, where bare JSON may be a call, and inside a possible `</think>`, after
        which the answer starts.
        """
        last_tag = self._tail[self._tail.rfind("<") :]
        return not self.at_start and not _END_OF_REASONING.startswith(last_tag)

    def skip(self, text: str) -> None:
        """Advances over text in which no tag begins. Of its whole lines, only a code fence could matter."""
        if "```" not in text and "~~~" not in text and text.count("\n") > 1:
            text = text[: text.index("\n")] + text[text.rindex("\n") :]
        for piece in _PIECE.findall(text)[:-1]:
            self.advance(piece)

    def advance(self, piece: str) -> None:
        """Moves past a piece of text, which may have a newline or a `>` only as its last character."""
        self.at_start = self.at_start and piece.isspace()
        self._tail = (self._tail + piece)[-LINE_START_CHARS:]
        if self._closer and self._tail.endswith(self._closer):
            self._closer = ""
        self._line = (self._line + piece)[:LINE_START_CHARS]
        may_end_reasoning = self._in_reasoning or self._line == _END_OF_REASONING
        if may_end_reasoning and self._tail.endswith(_END_OF_REASONING) and not self._fence:
            self._in_reasoning = False
            self._line = self._closer = ""
            self.at_start = True
        elif self._tail.endswith("<think>") and not self._fence:
            self._in_reasoning = True
        elif piece.endswith("\n"):
            self._end_line()

    def _end_line(self) -> None:
        fence = None if self._in_reasoning else _FENCE.match(self._line)
        if fence and not self._fence:
            self._fence = fence[1]
        elif fence and fence[1].startswith(self._fence) and not fence[2].strip():
            self._fence = ""
        elif not self._fence and not self._closer:
            last = self._tail.removesuffix("\n").rstrip(" \r")
            if last.endswith(_OPENERS):
                self._closer = next(closer for opener, closer in WRAPPERS.items() if last.endswith(opener))
        self._line = ""


class TextCallScanner:
    """Reads one answer's text piece by piece, holds back what may be a call, and lets the rest pass."""

    __slots__ = ("_held", "_offered", "_position", "_review_at", "held_chars", "is_off")

    def __init__(self, offered: Offered) -> None:
        self.is_off = False  # All further text passes unread.
        self.held_chars = 0
        self._offered = offered
        self._position = _Position()
        self._held: list[str] = []
        self._review_at = 0  # What is held is only read again once it has grown to this many characters.

    @property
    def is_idle(self) -> bool:
        """Whether any more text would pass at once, so long as it has none of `markup.OPENING_CHARS`."""
        return self.is_off or (not self._held and self._position.needs_tag())

    def catch_up(self, text: str) -> None:
        """Takes note of text that went to the client without `feed`, while the scanner was idle."""
        if not self.is_off:
            self._position.skip(text)

    def feed(self, text: str) -> str:
        """Takes more text, and returns whatever text is now known not to be part of a call."""
        if self.is_off:
            return text
        self._held.append(text)
        self.held_chars += len(text)
        if self.held_chars > MAX_HELD_CHARS:
            return self.turn_off()
        return self._scan(is_end=False)[0] if self.held_chars >= self._review_at else ""

    def turn_off(self) -> str:
        """Stops scanning and returns the held text, as when an answer has a native call or does not end normally."""
        text = "".join(self._held)
        self.is_off = True
        self._hold("")
        return text

    def finish(self) -> tuple[str, list[TextCall]]:
        """Returns the last of the text, and the calls that follow it, for an answer that has ended normally."""
        text, calls = self._scan(is_end=True)
        held = self.turn_off()
        return text if calls else text + held, calls

    def _scan(self, is_end: bool) -> tuple[str, list[TextCall]]:
        """Returns the text that can pass, and holds the rest. At the end, it also returns the calls in that rest."""
        text = "".join(self._held)
        calls: list[TextCall] = []
        at = ordinary_until = 0
        while at < len(text):
            if at >= ordinary_until and self._position.may_start_call():
                ordinary_until, calls = self._judge(text, at, is_end)
                if ordinary_until == at:
                    break
            end = _end_of(_PIECE, text, at)
            self._position.advance(text[at:end])
            at = end
        self._hold(text[at:])
        return text[:at], calls

    def _judge(self, text: str, line: int, is_end: bool) -> tuple[int, list[TextCall]]:
        """Returns the offset up to which the text from `line` on is ordinary, and any calls that start at `line`."""
        start = _end_of(_BLANKS, text, line)
        if start > line and not self._position.at_start:
            # Blanks pass at once. Only those that open the answer are held, so that a lone call has no blank text
            # before it.
            return start, []
        indent = text[line:start].rpartition("\n")[2]
        ahead = text[start : start + NAME_WITHIN_CHARS]
        openings = OPENINGS + self._untagged_openings()
        compact = _OPEN_BRACE.sub("{", ahead)
        if not is_end and any(opening.startswith(compact) for opening in openings):
            return line, []
        if not compact.startswith(openings) or len(indent.expandtabs(4)) > MAX_INDENT:
            return start + 1, []
        if not is_end and len(ahead) < NAME_WITHIN_CHARS:
            return line, []
        if not self._may_name_a_tool(ahead):
            return start + 1, []
        calls, end = MarkupReader(text, start, self._offered).read()
        rest = text[end : end + NAME_WITHIN_CHARS]
        if calls and rest and (is_end or not _may_go_on(rest)):
            return end, []  # Prose follows, so the markup was a quotation.
        return line, calls if is_end else []

    def _untagged_openings(self) -> tuple[str, ...]:
        if not self._position.at_start:
            return ()
        return ('{"name"', '{"type"', "functools[", *(f"[{name}(" for name in self._offered))

    def _may_name_a_tool(self, ahead: str) -> bool:
        if ahead.startswith("{") and not _UNTAGGED_JSON.match(ahead):
            return False
        return '"arguments"' in ahead or any(name in ahead for name in self._offered)

    def _hold(self, text: str) -> None:
        self._held = [text] if text else []
        self.held_chars = len(text)
        # A long call is read again each time that it has grown by half, which keeps the whole cost linear.
        self._review_at = 0 if len(text) < NAME_WITHIN_CHARS else len(text) * 3 // 2


def _may_go_on(rest: str) -> bool:
    """Whether what follows some calls may be a tag that is still arriving."""
    return rest[0] in "<[f" and len(rest) < NAME_WITHIN_CHARS


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    """Returns the end of the pattern's match at `start`. The pattern must always match, if only the empty string."""
    match = pattern.match(text, start)
    assert match is not None
    return match.end()
