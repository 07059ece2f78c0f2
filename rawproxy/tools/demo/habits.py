"""How each simulated vendor answers and fails, as timed bytes. No socket or clock is touched here.

    ends with                          heartbeat    chunks                          errors
a   [DONE]                             none         a token                         HTTP 429
b   a finish reason, and stays open    every 15 s   2 to 4 tokens                   error.code inside a 200
c   [DONE], with no finish reason      none         cut mid-character, some empty   HTTP 429
d   event: done                        none         irregular lumps                 its own number in `code`
"""

import itertools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from rawproxy.tools.demo.answers import answer_to, tokens_of
from rawproxy.wire import sse
from rawproxy.wire.body import Fields

THINK_S = 0.3
TOKEN_S = 0.016
FAULTS = ("limit", "cut", "silence")  # A client asks for one after a colon in the model's name.
DONE = b"data: [DONE]\n\n"
JSON = ("Content-Type", "application/json")
EVENT_STREAM = ("Content-Type", "text/event-stream")
# The gateway rests a refused key for as long as the vendor asks. Our vendors ask for no rest, so that the user can try
# the same fault again at once.
NO_COOLDOWN = ("Retry-After", "0")

Write = tuple[float, bytes]  # The seconds to wait after the previous write, and then the bytes to send.


class Ending(Enum):
    END = auto()
    CUT = auto()
    STAY_OPEN = auto()


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole response, with its timing. The HTTP head is sent with the first write."""

    writes: list[Write]
    fields: Fields = field(default_factory=lambda: [EVENT_STREAM])
    status: int = 200
    ending: Ending = Ending.END


@dataclass(frozen=True, slots=True)
class Question:
    model: str
    text: str
    stream: bool = True
    wants_usage: bool = False
    asked_at: int = 0


class Habits:
    """Vendor a, which behaves as OpenAI does. Each other vendor is a subclass that overrides its oddities."""

    heartbeat_s: float | None = None
    ending = Ending.END

    def __init__(self, question: Question) -> None:
        self.question = question
        self.tokens = tokens_of(answer_to(question.text))
        self.counts = len(tokens_of(question.text)), len(self.tokens)
        # The same question always gets the same rhythm, so that two routes can be compared.
        self.random = random.Random(len(question.text))

    def reply(self) -> Reply:
        fault = self.question.model.partition(":")[2]
        if fault == "limit":
            return self.rate_limit()
        if fault and fault not in FAULTS:
            return self.refusal(404, f"after the colon, ask for one of: {', '.join(FAULTS)}")
        if fault:
            return self._break_off(Ending.CUT if fault == "cut" else Ending.STAY_OPEN)
        if self.question.stream:
            return Reply([*self.opening(), *self.chunks(self.tokens), (0, self.closing())], ending=self.ending)
        return Reply([(THINK_S, _dumps(self.document()))], [JSON])

    def _break_off(self, ending: Ending) -> Reply:
        if self.question.stream:
            return Reply([*self.opening(), *self.chunks(self.tokens[: len(self.tokens) // 3])], ending=ending)
        return Reply([(THINK_S, _dumps(self.document())[:200])], [JSON], ending=ending)

    def opening(self) -> list[Write]:
        return [(THINK_S, self.frame({"role": "assistant", "content": ""}))]

    def chunks(self, tokens: list[str]) -> Iterator[Write]:
        return ((TOKEN_S, self.frame({"content": token})) for token in tokens)

    def closing(self) -> bytes:
        usage = sse.event(_dumps(self._envelope("chat.completion.chunk", []) | self.usage()))
        return self.frame({}, "stop") + (usage if self.question.wants_usage else b"") + DONE

    def document(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join(self.tokens)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self._envelope("chat.completion", [choice]) | self.usage()

    def rate_limit(self) -> Reply:
        return self.refusal(429, "Rate limit reached for requests")

    def refusal(self, status: int, message: str) -> Reply:
        return Reply([(THINK_S, _dumps({"error": {"message": message}}))], [JSON, NO_COOLDOWN], status)

    def inside_a_200(self, error: dict[str, Any]) -> Reply:
        if self.question.stream:
            return Reply([(THINK_S, sse.event(_dumps(error)))], [EVENT_STREAM, NO_COOLDOWN])
        return Reply([(THINK_S, _dumps(error))], [JSON, NO_COOLDOWN])

    def frame(self, delta: dict[str, str], finish: str | None = None, **extra: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return sse.event(_dumps(self._envelope("chat.completion.chunk", [choice]) | extra))

    def usage(self) -> dict[str, Any]:
        asked, said = self.counts
        return {"usage": {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}}

    def _envelope(self, kind: str, choices: list[Any]) -> dict[str, Any]:
        model = self.question.model
        created = self.question.asked_at
        return {"id": "chatcmpl-demo", "object": kind, "created": created, "model": model, "choices": choices}


def transcript_of(reply: Reply) -> Reply:
    """Returns a JSON document that lists a reply's writes. A byte that is only part of a character shows as \\xNN."""
    writes = [data.decode(errors="backslashreplace") for _, data in reply.writes]
    return Reply([(0, _dumps({"status": reply.status, "writes": writes, "ending": reply.ending.name}))], [JSON])


class NeverHangsUp(Habits):
    heartbeat_s = 15
    ending = Ending.STAY_OPEN

    def chunks(self, tokens: list[str]) -> Iterator[Write]:
        while tokens:
            count = len(tokens) if len(tokens) <= 4 else self.random.randint(2, min(4, len(tokens) - 2))
            yield count * TOKEN_S, self.frame({"content": "".join(tokens[:count])})
            tokens = tokens[count:]

    def closing(self) -> bytes:
        return self.frame({}, "stop", **self.usage())

    def rate_limit(self) -> Reply:
        return self.inside_a_200({"error": {"code": "rate_limit_exceeded", "message": "Too many requests, slow down"}})


class CutsCharacters(Habits):
    def chunks(self, tokens: list[str]) -> Iterator[Write]:
        for token in tokens:
            if self.random.random() < 0.1:
                yield 0, self.frame({"content": ""})
            frame = self.frame({"content": token})
            if wide := re.search(rb"[\x80-\xff]", frame):
                yield TOKEN_S / 2, frame[: wide.end()]
                yield TOKEN_S / 2, frame[wide.end() :]
            else:
                yield TOKEN_S, frame

    def closing(self) -> bytes:
        return DONE


class SendsLumps(Habits):
    CHARS_PER_S = 300
    LUMPS = ((200, 260), (30, 90), (150, 260), (5, 30), (120, 260))  # Each lump's least and most characters, in turn.

    def opening(self) -> list[Write]:
        return []

    def chunks(self, tokens: list[str]) -> Iterator[Write]:
        text = "".join(tokens)
        for least, most in itertools.cycle(self.LUMPS):
            size = self.random.randint(least, most)
            lump, text = text[:size], text[size:]
            yield len(lump) / self.CHARS_PER_S, sse.event(_dumps({"code": 0, "output": {"text": lump}}))
            if not text:
                return

    def closing(self) -> bytes:
        return sse.event(_dumps({"code": 0} | self.usage()), "done")

    def document(self) -> dict[str, Any]:
        return {"code": 0, "output": {"text": "".join(self.tokens)}} | self.usage()

    def usage(self) -> dict[str, Any]:
        return {"usage": {"in": self.counts[0], "out": self.counts[1]}}

    def refusal(self, status: int, message: str) -> Reply:
        return self.inside_a_200({"code": {400: 1001, 429: 1002, 404: 1003}[status], "msg": message})


VENDORS = {"demo-a": Habits, "demo-b": NeverHangsUp, "demo-c": CutsCharacters, "demo-d": SendsLumps}


def _dumps(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
