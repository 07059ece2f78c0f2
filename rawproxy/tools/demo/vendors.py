"""The simulated vendors as HTTP servers on loopback, in a process of their own."""

import asyncio
import contextlib
import math
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NoReturn
from urllib.parse import parse_qsl

import uvloop

from rawproxy.config.schema import Limits
from rawproxy.http.downstream import App, Downstream, Handler
from rawproxy.http.server import Server
from rawproxy.llm.jsonio import loads
from rawproxy.net.address import Address
from rawproxy.net.listener import Socket, bind, bound_address, raise_descriptor_limit
from rawproxy.net.timers import Timed, Timers
from rawproxy.tools.demo.habits import VENDORS, Ending, Habits, Question, Reply, transcript_of
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

MAX_QUESTION_CHARS = 10_000  # A question is cut here. The rest would change only its count of tokens.
LIMITS = Limits()
HEARTBEAT = b": keep-alive\n\n"


class SimulatedVendor(App):
    def __init__(self, timers: Timers, habits: type[Habits]) -> None:
        self.timers = timers
        self.habits = habits

    def serve(self, downstream: Downstream, request: Request) -> None:
        downstream.handler = _Playback(self, downstream, request)


class _Playback(Handler, Timed):
    """Reads one question, and plays its reply."""

    _reply: Reply

    def __init__(self, vendor: SimulatedVendor, downstream: Downstream, request: Request) -> None:
        self._vendor = vendor
        self._request = request
        self._downstream = downstream
        self._body = bytearray()
        self._writes: deque[tuple[float, bytes]] = deque()  # The time at which each write is due, and its bytes.
        self._heartbeat_s = self._heartbeat_at = math.inf

    def on_body(self, data: bytes) -> None:
        self._body += data[: LIMITS.body - len(self._body)]

    def on_body_end(self, trailers: Fields) -> None:
        now = self._vendor.timers.now()
        self._reply = self._transcript() if self._request.path.startswith("/transcript") else self._answer()
        self._body.clear()
        self._heartbeat_at = now + self._heartbeat_s
        due = now
        for wait_s, data in self._reply.writes:
            due += wait_s
            self._writes.append((due, data))
        self.on_alarm(now)

    def _answer(self) -> Reply:
        habits = self._vendor.habits
        try:
            question = _read_question(bytes(self._body))
        except (ValueError, TypeError, LookupError, AttributeError):
            return habits(Question("", "", stream=False)).refusal(400, "expected JSON with `model` and `messages`")
        self._heartbeat_s = (question.stream and habits.heartbeat_s) or math.inf
        return habits(question).reply()

    def _transcript(self) -> Reply:
        """Returns a listing of the bytes that the vendor sends for the question in the URL's query.

        A question always gets the same answer, so the listing shows what the gateway read for that question.
        """
        asked = dict(parse_qsl(self._request.target.partition("?")[2]))
        text = asked.get("question", "")[:MAX_QUESTION_CHARS]
        question = Question(asked.get("model", ""), text, wants_usage=True, asked_at=int(time.time()))
        return transcript_of(self._vendor.habits(question).reply())

    def on_alarm(self, now: float) -> None:
        downstream = self._downstream
        reply = self._reply
        writes = self._writes
        while writes and writes[0][0] <= now:
            head = downstream.head(reply.status, reply.fields) if downstream.status is None else b""
            downstream.send(writes.popleft()[1], head)
        if not writes and reply.ending is Ending.END:
            downstream.end()
        elif not writes and reply.ending is Ending.CUT:
            downstream.cut()
        else:
            if now >= self._heartbeat_at:
                downstream.send(HEARTBEAT)
                self._heartbeat_at = now + self._heartbeat_s
            self._vendor.timers.set_alarm(self, min(writes[0][0] if writes else math.inf, self._heartbeat_at))

    def on_client_gone(self) -> None:
        self._writes.clear()
        self._vendor.timers.clear_alarm(self)


def _read_question(body: bytes) -> Question:
    request = loads(body)
    asked = [message.get("content") or "" for message in request["messages"] if message.get("role") == "user"]
    content = asked[-1] if asked else ""
    text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
    return Question(
        request["model"].encode(errors="replace").decode(),
        text[:MAX_QUESTION_CHARS],
        stream=bool(request.get("stream")),
        wants_usage=bool((request.get("stream_options") or {}).get("include_usage")),
        asked_at=int(time.time()),
    )


@contextlib.contextmanager
def running_vendors() -> Iterator[dict[str, Address]]:
    """Starts the vendors in a child process, and yields their addresses.

    The child watches a pipe, and ends once this process and its workers have ended, even if they were killed. A thread
    would not do, because the proxy forks its workers, and the vendors' work would delay the proxy's streams.
    """
    sockets = {name: bind(Address("127.0.0.1", 0)) for name in VENDORS}
    addresses = {name: bound_address(sock) for name, sock in sockets.items()}
    watched, held = os.pipe()
    if not os.fork():
        os.close(held)
        _run_in_child(sockets, watched)
    os.close(watched)
    for sock in sockets.values():
        sock.close()
    try:
        yield addresses
    finally:
        os.close(held)


def _run_in_child(sockets: Mapping[str, Socket], lifeline: int) -> NoReturn:
    async def serve() -> None:
        timers = Timers()
        orphaned = asyncio.Event()
        for name, sock in sockets.items():
            Server(timers, LIMITS).listen(sock, SimulatedVendor(timers, VENDORS[name]))
        asyncio.get_running_loop().add_reader(lifeline, orphaned.set)
        await orphaned.wait()

    try:
        # These signals may be sent to the whole process group. We ignore them, since the proxy needs its vendors while
        # it drains.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        raise_descriptor_limit()
        uvloop.new_event_loop().run_until_complete(serve())
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # Returning would run the rest of the parent's code in this child.
