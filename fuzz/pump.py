"""What must hold of the pump for any bytes at all: a client gets the answer that the plain path would give it."""

import contextlib
import re
from dataclasses import replace
from types import SimpleNamespace

from fuzz.reader import MAX_EVENT_BYTES, PROFILE, REQUEST, gist
from fuzz.wire import splits
from rawproxy.config.schema import Flush, Limits
from rawproxy.gateway import pump as product
from rawproxy.gateway.model.reading import EventReading
from rawproxy.http.batching import Batcher
from rawproxy.llm.endpoints.table import ENDPOINTS, GEMINI_ENDPOINTS
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.events import Delta, End
from rawproxy.llm.stream.reader import Reader
from rawproxy.wire.body import LAST_CHUNK, ChunkedBody, chunk

# By the dialect that reads each one's answers.
CLIENTS = {
    "openai": ENDPOINTS["/v1/chat/completions"],
    "anthropic": ENDPOINTS["/v1/messages"],
    "responses": ENDPOINTS["/v1/responses"],
    "gemini": replace(GEMINI_ENDPOINTS["streamGenerateContent?alt=sse"], model="m"),
}
GEMINI_REQUEST = (
    b'{"contents":[{"parts":[{"text":"Hi"}]}],"generationConfig":{"thinkingConfig":{"includeThoughts":true}}}'
)


class Stream:
    """Stands in for the sockets and the exchange around a real reading, encoder and flow."""

    def __init__(self, client, dialect, mode="coalesce"):
        call = CLIENTS[client].parse(GEMINI_REQUEST if client == "gemini" else REQUEST, {})
        outbound = call.prepare({dialect: PROFILE}, "m", frozenset(), False)
        self.reading = EventReading(outbound, PROFILE.errors, Limits(), "", streamed=True)
        self.encoder = call.encoder("request", 1)
        self.connection = self
        self.writes = [self.encoder.begin("target", outbound.same_dialect)]
        self.pumped = 0
        self._body, self._client_body, self._over = ChunkedBody(), ChunkedBody(), False
        batcher = Batcher(SimpleNamespace(now=float), product.pump)
        self.flow = product.Flow(batcher, self, Flush(mode=mode))
        self.flow.carry_deltas(self.reading, self)

    @property
    def between_chunks(self):
        return self._body.between_chunks

    def read_body(self, data):
        if not self._over:
            self._write(self.reading.feed(self._body.feed(data), 0))

    def _write(self, events):
        with contextlib.suppress(Refused):
            self._over = True
            for event in events:
                self.writes.append((self.encoder.delta if isinstance(event, Delta) else self.encoder.event)(event))
            self._over = self.reading.ending is not None or self._body.error is not None
            if isinstance(self.reading.ending, End):
                self.writes.append(self.encoder.end())

    def open_line(self):
        return self if self.reading.output_at is not None and not self._over else None

    def write_now(self, data):
        self.writes.append(self._client_body.feed(data))
        assert self._client_body.between_chunks

    def note_pumped(self, flow, events):
        self.pumped += flow.writes

    def cannot_carry(self, refusal):
        self._over = True
        self.flow.hand_back()

    def crash(self, error):
        raise error

    def outcome(self, client):
        """What the client can tell, and what the gateway has counted."""
        self.flow.close()
        if not self._over:
            self._write(self.reading.close(None, 0))
        self.reading.stop()
        decoder = ENDPOINTS["/v1/stream"].parse(REQUEST, {}).prepare({client: PROFILE}, "m", frozenset(), False).decoder
        told = gist(Reader(decoder, PROFILE.errors, False, 8 * MAX_EVENT_BYTES).parse(b"".join(self.writes)))
        return told, type(self.reading.ending), self.reading.usage, self.reading.chars, self.reading.frames


def agrees(client, dialect, reads, mode="coalesce"):
    """Returns how many writes the pump made."""
    pumped, plain = Stream(client, dialect, mode), Stream(client, dialect, mode)
    plain.reading.max_merged = 0  # not even the reader's own fast path
    for read in reads:
        pumped.flow.on_arrival(read)
        plain.read_body(read)
    assert pumped.outcome(client) == plain.outcome(client), (client, dialect, reads)
    return pumped.pumped


def pump(data: bytes) -> None:
    frames = re.findall(rb"(?s).+?(?:\n\r?\n|\Z)", data)
    chunks = [*map(chunk, frames), LAST_CHUNK]
    pairs = [b"".join(chunks[at : at + 2]) for at in range(0, len(chunks), 2)]
    for dialect in CLIENTS:
        for reads in chunks, pairs, splits(b"".join(chunks))[1]:
            agrees(dialect, dialect, reads)
        agrees("anthropic" if dialect == "openai" else "openai", dialect, pairs)
