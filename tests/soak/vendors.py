"""Mock vendors that fail as each request's plan says, and keep their own books of what they billed."""

import asyncio
import contextlib
import json
import re
import select
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from bench.checks import wire
from tests.soak.plans import KEY, UNITS_A_PIECE, plan_of

PIECE_GAP_S = 0.01
SLOW_START_S = 0.4
REFUSAL = "Unsupported parameter: 'top_p' is not supported with this model."


@dataclass
class Books:
    """What all the vendors saw."""

    attempts: Counter = field(default_factory=Counter)  # by request number
    reported: defaultdict = field(default_factory=lambda: defaultdict(list))  # the usage sent, by request number
    violations: list = field(default_factory=list)


class Chat:
    @staticmethod
    def opening(input_tokens):
        return wire.frame({"role": "assistant", "content": ""})

    @staticmethod
    def piece(text):
        return wire.frame({"content": text})

    @staticmethod
    def ending(input_tokens, output_tokens):
        usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
        return wire.frame({}, "stop", usage=usage) + b"data: [DONE]\n\n"

    @staticmethod
    def document(text, input_tokens, output_tokens):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
        return {"id": "chatcmpl-1", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage}

    @staticmethod
    def error(message, kind):
        return {"error": {"message": message, "type": kind}}

    @classmethod
    def error_event(cls):
        return b"data: %b\n\n" % json.dumps(cls.error(f"We failed, with the key {KEY}.", "server_error")).encode()


def _event(kind, **members):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **members}, ensure_ascii=False)}\n\n".encode()


class Messages:
    @classmethod
    def opening(cls, input_tokens):
        message = cls.document("", input_tokens, 1) | {"content": [], "stop_reason": None}
        block = _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        return _event("message_start", message=message) + block

    @staticmethod
    def piece(text):
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    @staticmethod
    def ending(input_tokens, output_tokens):
        stop = _event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": output_tokens})
        return _event("content_block_stop", index=0) + stop + _event("message_stop")

    @staticmethod
    def document(text, input_tokens, output_tokens):
        usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
        return message | {"content": [{"type": "text", "text": text}], "usage": usage}

    @staticmethod
    def error(message, kind):
        return {"type": "error", "error": {"type": kind, "message": message}}

    @staticmethod
    def error_event():
        return _event("error", error={"type": "overloaded_error", "message": f"We failed, with the key {KEY}."})


class Replica:
    """One server. It notes a violation if it ever has more than `max_streams` calls at once."""

    def __init__(self, books, dialect, max_streams=None):
        self._books = books
        self._dialect = dialect
        self._max_streams = max_streams
        self._connections = set()
        self._busy = set()
        self.peak = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, limit=wire.READ_BYTES, backlog=1024)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for connection in list(self._connections):
            connection.abort()

    async def _serve(self, reader, writer):
        connection = wire.Connection(reader, writer)
        self._connections.add(connection)
        with contextlib.suppress(*wire.GONE, asyncio.CancelledError):
            while not writer.is_closing():
                request = json.loads(await connection.read_whole_body(await connection.read_head()))
                self._count_in(connection)
                last_write = await self._answer(connection, request)
                self._busy.discard(connection)  # The gateway may reuse the slot as soon as it has read the end.
                await connection.send(last_write) if last_write else connection.abort()
        self._busy.discard(connection)
        self._connections.discard(connection)
        writer.close()

    def _count_in(self, connection):
        self._busy = {other for other in self._busy | {connection} if not _is_hung_up(other)}
        self.peak = max(self.peak, len(self._busy))
        if self._max_streams and len(self._busy) > self._max_streams:
            self._books.violations.append(f"{len(self._busy)} calls at once, with max_streams {self._max_streams}")

    async def _answer(self, connection, request):
        """Sends all of the answer but its last write, and returns that. None stands for a reset."""
        prompt = json.dumps(request.get("messages") or request["input"])
        plan = plan_of(int(re.findall(r"request-(\d+)", prompt)[-1]))
        fault = plan.fault(self._books.attempts[plan.number])
        self._books.attempts[plan.number] += 1
        if fault == "reset":
            return None
        if fault == "status":
            return _response(500, self._dialect.error(f"We failed, with the key {KEY}.", "api_error"))
        if fault == "refuses a field" and "top_p" in request:
            return _response(400, self._dialect.error(REFUSAL, "invalid_request_error"))
        if fault == "slow":
            await asyncio.sleep(SLOW_START_S)
        if plan.api == "embeddings":
            return self._embed(plan)
        pieces = self._pieces_left(plan, request["messages"][-1])
        limit = request.get("max_tokens") or request["max_completion_tokens"]
        usage = (len(plan.prompt) // 5, min(UNITS_A_PIECE * len(pieces), limit))
        if not request.get("stream"):
            await asyncio.sleep(PIECE_GAP_S)
            self._books.reported[plan.number].append(usage)
            return _response(200, self._dialect.document("".join(pieces), *usage))
        if fault in ("cut", "error event"):
            pieces = pieces[: int(plan.fault_at * len(pieces))]
        await connection.send(wire.STREAM_HEAD + wire.chunk(self._dialect.opening(usage[0])))
        for piece in pieces:
            await connection.send(wire.chunk(self._dialect.piece(piece)))
            await asyncio.sleep(PIECE_GAP_S)
        if fault == "cut":
            return None
        if fault == "error event":
            return wire.chunk(self._dialect.error_event()) + wire.LAST_CHUNK
        self._books.reported[plan.number].append(usage)
        return wire.chunk(self._dialect.ending(*usage)) + wire.LAST_CHUNK

    def _embed(self, plan):
        tokens = len(plan.prompt) // 5
        self._books.reported[plan.number].append((tokens, 0))
        data = [{"object": "embedding", "index": 0, "embedding": plan.vector}]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return _response(200, {"object": "list", "model": "m", "data": data, "usage": usage})

    def _pieces_left(self, plan, last_message):
        """A request that ends with the assistant's turn asks for the rest of that turn."""
        said = last_message["content"] if last_message["role"] == "assistant" else ""
        if not plan.text.startswith(said):
            self._books.violations.append(f"request {plan.number} was resumed after another's text: {said!r}")
        rest = plan.text[len(said) :]
        return re.findall(r"[^|]*\||[^|]+", rest)


def _is_hung_up(connection):
    """Asks the kernel, since the gateway may close one call and open the next before this loop hears of either."""
    if connection.writer.is_closing():
        return True
    poll = select.poll()
    poll.register(connection.writer.get_extra_info("socket").fileno(), select.POLLIN)
    return bool(poll.poll(0)) or connection.reader.at_eof()


def _response(status, document):
    body = json.dumps(document, ensure_ascii=False).encode()
    return b"HTTP/1.1 %d \r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
