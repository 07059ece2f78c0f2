"""Bare sockets, for tests that play both the client and the upstream byte by byte, in one thread."""

import contextlib
import select
import socket
import ssl
from dataclasses import dataclass

import pytest
import trustme

from rawproxy.net.listener import bound_address
from tests.support.vendor import PATIENCE_S

SMALL_BUFFER_BYTES = 16 * 1024


@dataclass
class Head:
    line: str
    fields: list

    @property
    def status(self):
        return int(self.line.split()[1])

    def all(self, name):
        return [value for each, value in self.fields if each.lower() == name]

    def get(self, name):
        return ", ".join(self.all(name)) if self.all(name) else None


class Wire:
    def __init__(self, sock):
        sock.settimeout(PATIENCE_S)
        self.socket = sock
        self._buffer = bytearray()

    def send(self, data):
        self.socket.sendall(data.encode("latin-1") if isinstance(data, str) else data)
        return self

    def send_head(self, line, *fields):
        return self.send("\r\n".join([line, *fields, "", ""]))

    def ask(self, method="GET", target="/", *fields):
        return self.send_head(f"{method} {target} HTTP/1.1", "Host: localhost", *fields)

    def answer(self, body=b"ok", *fields, status="200 OK"):
        return self.send(
            "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {len(body)}", *fields, "", ""]).encode() + body
        )

    def _fill(self):
        data = self.socket.recv(1 << 18)
        if not data:
            raise EOFError(f"closed, after {bytes(self._buffer[-200:])}")
        self._buffer += data

    def read(self, count):
        while len(self._buffer) < count:
            self._fill()
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    def read_until(self, mark):
        while mark not in self._buffer:
            self._fill()
        return self.read(self._buffer.index(mark) + len(mark))

    def rest(self):
        """All that comes until the peer closes."""
        with contextlib.suppress(EOFError):
            while True:
                self._fill()
        return self.read(len(self._buffer))

    def is_dropped(self):
        """Waits for a close or a reset. True if nothing more came before it."""
        try:
            return self.rest() == b""
        except ConnectionError:
            return not self._buffer

    def is_quiet(self):
        return not self._buffer and not select.select([self.socket], [], [], 0)[0]

    def head(self):
        line, *fields = self.read_until(b"\r\n\r\n").decode("latin-1").split("\r\n")[:-2]
        return Head(line, [tuple(field.split(": ", 1)) for field in fields])

    def chunk(self):
        """The next chunk, which is one write of the proxy's. The last is empty, and leaves its trailers unread."""
        size = int(self.read_until(b"\r\n"), 16)
        return self.read(size + 2)[:-2] if size else b""

    def chunks(self):
        found = list(iter(self.chunk, b""))
        assert self.read(2) == b"\r\n"
        return found

    def message(self):
        head = self.head()
        if head.get("transfer-encoding"):
            return head, b"".join(self.chunks())
        return head, self.read(int(head.get("content-length") or 0))

    def fill(self, block, is_full, most_bytes=256 << 20):
        """Sends `block` over and over, until the socket takes no more and `is_full()`. Returns the bytes sent."""
        sent = 0
        self.socket.setblocking(False)
        for _ in range(PATIENCE_S * 100):
            with contextlib.suppress(BlockingIOError):
                while sent < most_bytes:
                    sent += self.socket.send(block[sent % len(block) :])
            assert sent < most_bytes, "there is no backpressure"
            if not select.select([], [self.socket], [], 0.01)[1] and is_full():
                self.socket.settimeout(PATIENCE_S)
                return sent
        raise AssertionError("gave up waiting for backpressure")

    def close(self):
        self.socket.close()


class Backend:
    """A listening socket on loopback, or in a file."""

    def __init__(self, cleanup, where=("127.0.0.1", 0), family=socket.AF_INET, tls=None):
        self._cleanup = cleanup
        self._tls = tls
        self.socket = cleanup.enter_context(socket.create_server(where, family=family))
        self.socket.settimeout(PATIENCE_S)
        self.address = bound_address(self.socket)
        self.url = f"{'https' if tls else 'http'}://{self.address}"

    def accept(self):
        sock = self._cleanup.enter_context(self.socket.accept()[0])
        sock.settimeout(PATIENCE_S)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Wire(self._cleanup.enter_context(self._tls.wrap_socket(sock, server_side=True)) if self._tls else sock)

    def request(self):
        """A new connection, and the head of the request on it."""
        wire = self.accept()
        return wire, wire.head()

    def was_called(self):
        return bool(select.select([self.socket], [], [], 0)[0])


class Authority:
    """A private certificate authority, whose files lie in `folder`."""

    def __init__(self, folder):
        self._ca = trustme.CA()
        self._folder = folder
        self.file = folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.file)

    def pair(self, *names):
        """Issues a certificate and key for these names, and returns them as YAML for a listener's `tls`."""
        path = self._folder / f"{names[0].replace('*', 'any')}.pem"
        self._ca.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(path)
        return f"{{cert: '{path}', key: '{path}'}}"

    def server(self, *names):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._ca.issue_cert(*names or ["127.0.0.1"]).configure_cert(context)
        return context

    def client(self):
        return ssl.create_default_context(cafile=self.file)


def settle(proxy):
    """Lets the gateway deal with what has already reached it."""
    proxy.skip(0)


def only_exchange(proxy):
    (exchange,) = proxy.call(lambda: proxy.exchanges)
    return exchange


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def backend(cleanup):
    return Backend(cleanup)


@pytest.fixture
def dial(cleanup):
    """Connects to an Address, or to a proxy's first listener."""

    def dial(to, tls=None, name="127.0.0.1", small=False):
        address = to.addresses[0] if hasattr(to, "addresses") else to
        family = socket.AF_UNIX if address.unix else socket.AF_INET6 if ":" in address.host else socket.AF_INET
        sock = cleanup.enter_context(socket.socket(family))
        sock.settimeout(PATIENCE_S)
        if small:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BUFFER_BYTES)
        if not address.unix:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect(address.unix or (address.host, address.port))
        return Wire(cleanup.enter_context(tls.wrap_socket(sock, server_hostname=name)) if tls else sock)

    return dial


@pytest.fixture
def start(start_proxy, backend):
    """A gateway whose one path route goes to `backend`."""
    return lambda route="", rest="": start_proxy(f"routes: [{{path: /, to: '{backend.url}', {route}}}]\n{rest}")


@pytest.fixture
def proxy(start):
    return start()
