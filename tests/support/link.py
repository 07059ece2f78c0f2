"""A relay on loopback that stands for a phone's network: a test can cut it, silence it, or point it somewhere else."""

import contextlib
import socket
import threading


class Link:
    def __init__(self, port):
        self.to_port = port  # New connections go here.
        self.cut_after = []  # For each coming stream: the bytes of its response after which the connection is cut.
        self._pairs = []
        self._silenced = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Closes every open connection. New ones work."""
        for pair in list(self._pairs):
            _shut(*pair)

    def silence(self):
        """Every open connection stays open, and carries nothing more. New ones work."""
        self._silenced.update(sock for pair in list(self._pairs) for sock in pair)

    def close(self):
        _shut(self._listener)
        self.cut()
        for sock in [self._listener, *(sock for pair in self._pairs for sock in pair)]:
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self.to_port))
                except OSError:
                    near.close()
                    continue
                self._pairs.append((near, far))
                for source, sink in (near, far), (far, near):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        allowed = float("inf")
        with contextlib.suppress(OSError):
            while allowed > 0 and (data := source.recv(1 << 16)):
                if data.startswith(b"HTTP/1.1 200") and self.cut_after:
                    allowed = data.index(b"\r\n\r\n") + 4 + self.cut_after.pop(0)
                if source not in self._silenced:
                    sink.sendall(data[: min(allowed, len(data))])
                    allowed -= len(data)
        if source not in self._silenced:
            _shut(source, sink)


def _shut(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
