"""Simulated model servers: a prefix cache of limited size, a prefill time for the rest, and a slowdown under load."""

import asyncio
import contextlib
import functools
import json
import re
from collections import OrderedDict
from collections.abc import Sequence

CHARS_PER_TOKEN = 4
CACHE_TOKENS = 140_000  # A replica has room for its share of the conversations, but not for all.
PREFILL_S = 0.0001  # The time for each token that is not cached.
FIRST_TOKEN_S = 0.01
DECODE_S = 0.25  # The time for a whole answer.
HALF_SPEED_STREAMS = 16
FIRST_WORD = b"Certainly"

_ABOUT = json.dumps({"object": "list", "data": [{"id": "rig", "object": "model"}], "model_path": "rig"}).encode()


class Replica:
    def __init__(self) -> None:
        self.served: list[tuple[int, int]] = []  # Each request's conversation, and how many messages it had.
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._streams = 0
        self._cache: OrderedDict[int, int] = OrderedDict()  # By each prefix's hash: the tokens of its last message.
        self._held_tokens = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        endings = asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*endings):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"POST /v1/chat/completions "):
                    await self._answer(_messages(body), writer)
                else:  # A router is asking for the replica's health or model, or for a prompt's tokens.
                    document = _tokens_of(body) if body else _ABOUT
                    writer.write(_head("application/json", f"Content-Length: {len(document)}") + document)

    async def _answer(self, messages: Sequence[str], writer: asyncio.StreamWriter) -> None:
        self.served.append((int(messages[1].split()[0]), len(messages)))
        self._streams += 1
        slowdown = 1 + self._streams / HALF_SPEED_STREAMS
        await asyncio.sleep((FIRST_TOKEN_S + self._prefill(messages) * PREFILL_S) * slowdown)
        writer.write(_head("text/event-stream", "Transfer-Encoding: chunked"))
        writer.write(_event({"content": FIRST_WORD.decode()}))
        await asyncio.sleep(DECODE_S * slowdown)
        self._streams -= 1
        writer.write(_event({}, "stop") + _chunk(b"data: [DONE]\n\n") + _chunk(b""))

    def _prefill(self, messages: Sequence[str]) -> int:
        """Caches the prompt, and returns how many of its tokens were not cached."""
        prefixes = []
        prefix = 0
        missed = 0
        for message in messages:
            prefix, tokens = hash((prefix, message)), len(message) // CHARS_PER_TOKEN
            prefixes.append(prefix)
            self.prompt_tokens += tokens
            if prefix in self._cache:
                self.cached_tokens += tokens
            else:
                self._cache[prefix] = tokens
                missed += tokens
        for prefix in reversed(prefixes):  # As in vLLM, the end of a prompt is evicted before its start.
            self._cache.move_to_end(prefix)
        self._held_tokens += missed
        while self._held_tokens > CACHE_TOKENS:
            self._held_tokens -= self._cache.popitem(last=False)[1]
        return missed


def _messages(body: bytes) -> list[str]:
    return [message["content"] for message in json.loads(body)["messages"]]


@functools.lru_cache(maxsize=64)
def _tokens_of(body: bytes) -> bytes:
    """Returns made-up tokens for a prompt, which vllm-router asks for on every request. They are few, to be cheap."""
    prompt = "".join(_messages(body))
    ids = [hash(prompt[at : at + 100]) % 100_000 for at in range(0, len(prompt), 100)]
    return json.dumps({"token_ids": ids}).encode()


def _head(content_type: str, framing: str) -> bytes:
    return f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\n{framing}\r\n\r\n".encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    frame = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "rig", "choices": [choice]}
    return _chunk(b"data: %b\n\n" % json.dumps(frame).encode())
