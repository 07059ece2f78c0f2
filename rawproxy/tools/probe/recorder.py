"""Sends one hop's request on a new connection, and notes when each piece of the response comes."""

import asyncio
from collections.abc import Collection

from rawproxy.gateway.deadlines import FAULT_CODES
from rawproxy.http.upstream import Fault, Network, Receiver, Upstream
from rawproxy.llm.errors.failure import Failure
from rawproxy.net.connection import Connection
from rawproxy.net.timers import Timed, Timers
from rawproxy.tools.probe.hops import Hop
from rawproxy.tools.probe.timeline import Timeline
from rawproxy.tools.probe.transcript import Transcript
from rawproxy.wire.body import Body
from rawproxy.wire.heads import Response

MAX_HEAD_BYTES = 64 * 1024
LINGER_S = 1.0  # How long to listen after an answer ends. An error may follow, but some servers never close.
ACK_TURN_READS = 6  # ACKs are prompt for this many reads, then delayed for as many, and so on.


async def record(hop: Hop, limit_s: float, secrets: Collection[str]) -> Timeline:
    recorder = _Recorder(hop, limit_s, secrets)
    try:
        return await recorder.done
    finally:
        recorder.upstream.close()


class _Recorder(Receiver, Timed):
    def __init__(self, hop: Hop, limit_s: float, secrets: Collection[str]) -> None:
        self._timers = Timers()
        self.upstream = Upstream(Network(self._timers), self, hop.origin, hop.method, MAX_HEAD_BYTES)
        self.done: asyncio.Future[Timeline] = asyncio.get_running_loop().create_future()
        self._request = hop.request
        self._transcript = Transcript(hop.profile, secrets)
        self._started_at = self._timers.now()
        self._deadline = self._started_at + limit_s
        self._ack_delayed: bool | None = None
        self._timers.set_alarm(self, self._deadline)
        self.upstream.connect()

    def _elapsed(self) -> float:
        return self._timers.now() - self._started_at

    def on_connected(self, connection: Connection) -> None:
        self._transcript.timeline.connected_at = self._elapsed()
        connection.write(self._request)

    def on_response(self, response: Response) -> None:
        self._transcript.head(self._elapsed(), response.status, response.headers)
        self._stop_if_done()

    def on_payload(self, payload: bytes) -> None:
        at = self._elapsed()
        ack_delayed = self._ack_delayed
        self._steer_acks()
        self._transcript.feed(at, payload, ack_delayed)
        self._stop_if_done()

    def _steer_acks(self) -> None:
        """Switches delayed ACKs on or off every few reads, to find a sender that uses Nagle's algorithm.

        Such a sender waits for our ACKs, so its rhythm changes with the switch. Any other sender's does not.
        """
        delay = len(self._transcript.timeline.reads) // ACK_TURN_READS % 2 == 1
        connection = self.upstream.connection
        self._ack_delayed = delay if connection and connection.delay_acks(delay) else None

    def _stop_if_done(self) -> None:
        if self._transcript.full:
            self._finish(whole=False)
        elif self._transcript.answer_over:
            self._timers.set_alarm(self, min(self._deadline, self._timers.now() + LINGER_S))

    def on_complete(self, body: Body) -> None:
        self._finish(whole=True)

    def on_broken(self, fault: Fault, message: str) -> None:
        self._finish(whole=False, failure=Failure(FAULT_CODES[fault], message))

    def on_alarm(self, now: float) -> None:
        self._finish(whole=False)

    def _finish(self, *, whole: bool, failure: Failure | None = None) -> None:
        self._timers.clear_alarm(self)
        self.upstream.close()
        if not self.done.done():
            self.done.set_result(self._transcript.close(self._elapsed(), whole=whole, failure=failure))

    def crash(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
