"""A scripted upstream on a real socket.

    vendor.plays(stream(role(), text("Hi"), finish(), DONE))      # the first request; the last script is repeated

A script is a list of steps: bytes are sent as they are, and a function is called with the `Peer`.
"""

import contextlib
import itertools
import json
import random
import socket
import threading
import time
from dataclasses import dataclass

import h11

PATIENCE_S = 30
DONE = b"data: [DONE]\n\n"
LAST_CHUNK = b"0\r\n\r\n"


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


@dataclass
class Received:
    method: str
    target: str
    headers: dict  # by lower-case name
    body: bytes
    peer: "Peer"

    @property
    def json(self):
        return json.loads(self.body)


class Peer:
    """One of the vendor's connections."""

    def __init__(self, sock):
        self.socket = sock
        self.closed = threading.Event()  # by either side

    def send(self, data):
        self.socket.sendall(data)

    def read_request(self):
        parser = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
        body = bytearray()
        while True:
            event = parser.next_event()
            if event is h11.NEED_DATA:
                parser.receive_data(self.socket.recv(1 << 16))
            elif isinstance(event, h11.Request):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.EndOfMessage):
                headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
                return Received(head.method.decode(), head.target.decode(), headers, bytes(body), self)
            else:
                raise ConnectionError("closed between requests")


class Vendor:
    def __init__(self, tls=None, host="127.0.0.1", port=0):
        self.requests = []
        self.peers = []
        self._scripts = [stream(text("Hello"), finish(), DONE)]
        self._tls = tls
        self._lock = threading.Lock()
        self._listener = socket.create_server((host, port), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def plays(self, *scripts):
        self._scripts = list(scripts)
        return self

    def wait_for_request(self, count=1):
        wait_until(lambda: len(self.requests) >= count, f"request {count} to reach the vendor")
        return self.requests[count - 1]

    def close(self):
        for sock in [self._listener, *[peer.socket for peer in self.peers]]:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, sock):
        peer = Peer(sock)
        self.peers.append(peer)
        try:
            with contextlib.suppress(OSError, h11.RemoteProtocolError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    peer.socket = self._tls.wrap_socket(sock, server_side=True)
                while True:
                    self._play(peer, peer.read_request())
        finally:
            peer.socket.close()
            peer.closed.set()

    def _play(self, peer, request):
        with self._lock:
            script = self._scripts.pop(0) if len(self._scripts) > 1 else self._scripts[0]
            self.requests.append(request)
        for step in script:
            step(peer) if callable(step) else peer.send(step)


# Steps.


class Gate(threading.Event):
    """The script stops here until the test calls `set`."""

    def __init__(self):
        super().__init__()
        self.reached = threading.Event()

    def __call__(self, peer):
        self.reached.set()
        self.wait(PATIENCE_S)


def hang(peer):
    """Says nothing more, until the other side closes."""
    while peer.socket.recv(1 << 16):
        pass
    hang_up(peer)


def hang_up(peer):
    raise ConnectionError("the script ends the connection")


# Scripts.


def head(status=200, content_type="text/event-stream", headers=(), framing="Transfer-Encoding: chunked"):
    lines = [f"HTTP/1.1 {status} Scripted", f"Content-Type: {content_type}", framing]
    lines += [f"{name}: {value}" for name, value in dict(headers).items()]
    return "\r\n".join([*filter(None, lines), "", ""]).encode()


def chunk(payload):
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def stream(*steps, **head_options):
    """A chunked response in which each piece of bytes is a chunk and a write."""
    return [head(**head_options), *[step if callable(step) else chunk(step) for step in steps], LAST_CHUNK]


def whole(body, status=200, content_type="application/json", headers=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return [head(status, content_type, headers, f"Content-Length: {len(body)}") + body]


def error(status, message="scripted failure", code=None, headers=()):
    return whole({"error": {"message": message, "code": code}}, status, headers=headers)


def cut_up(data, seed, pieces=12):
    rng = random.Random(seed)
    cuts = sorted({0, len(data), *[rng.randint(0, len(data)) for _ in range(pieces - 1)]})
    return [data[start:end] for start, end in itertools.pairwise(cuts)]


# Chat-completions frames.


def sse(document):
    return b"data: %b\n\n" % json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def frame(delta, finish_reason=None, index=0, **extra):
    choices = [] if delta is None else [{"index": index, "delta": delta, "finish_reason": finish_reason}]
    return sse({"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **extra})


def role():
    return frame({"role": "assistant", "content": ""})


def text(content):
    return frame({"content": content})


def finish(reason="stop"):
    return frame({}, reason)


def usage(prompt, completion):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return frame(None, usage=counts)
