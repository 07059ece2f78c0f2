"""TLS contexts, and a thin TLS layer over memory buffers.

We avoid the loop's own TLS layer, which loses data when paused, keeps its peak memory and cannot be read in batches.
"""

import contextlib
import ssl
import threading
from collections.abc import Sequence
from pathlib import Path

from rawproxy.net.certificate import dns_names

RECORD_BYTES = 16 * 1024
SLICE_BYTES = 256 * 1024  # At most this much is encrypted at a time, which bounds the shared buffer.
# After the handshake, replies wait for our next write. A peer could provoke any number, by asking to renegotiate.
MAX_UNSENT_REPLY_BYTES = 4 * 1024

Pair = tuple[Path, Path]  # The files of a certificate chain and of its key.


def client_context(ca_file: Path | None = None) -> ssl.SSLContext:
    """Returns a context that trusts the system's authorities, and those in `ca_file`."""
    context = ssl.create_default_context()
    # We turn off the strict checks that Python 3.13 turned on. They refuse an authority that lacks optional extensions,
    # as one from `openssl req -x509` does, although curl, Go and older Pythons accept it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if ca_file is not None:
        context.load_verify_locations(ca_file)
    context.set_alpn_protocols(["http/1.1"])
    context.options |= ssl.OP_NO_RENEGOTIATION
    return context


def present(context: ssl.SSLContext, pair: Pair) -> None:
    """Gives a context the certificate that it shows to its peers."""
    # An empty password is given, or an encrypted key would make OpenSSL prompt for one.
    context.load_cert_chain(*pair, password="")


def server_context(pairs: Sequence[Pair], *, http: bool, client_ca: Path | None = None) -> ssl.SSLContext:
    """Returns a context that shows the certificate which the client names by SNI, or else the first.

    With `client_ca`, a client must show a certificate from an authority in that file; the system's do not count.
    """
    contexts = [_context_for(pair, http, client_ca) for pair in pairs]
    if len(contexts) == 1:
        return contexts[0]
    by_name: dict[str, ssl.SSLContext] = {}
    for (cert, _), context in zip(pairs, contexts, strict=True):
        for name in dns_names(cert.read_bytes()):
            by_name.setdefault(name, context)

    def choose(tls: ssl.SSLObject | ssl.SSLSocket, name: str | None, default: ssl.SSLContext) -> None:
        name = (name or "").lower()
        tls.context = by_name.get(name) or by_name.get("*." + name.partition(".")[2], default)

    contexts[0].sni_callback = choose
    return contexts[0]


def _context_for(pair: Pair, http: bool, client_ca: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    present(context, pair)
    if client_ca is not None:
        context.load_verify_locations(client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
        # This lets `client_ca` hold an intermediate authority without its root. Otherwise the root would have to be
        # trusted too, with everything that it has signed.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if http:
        context.set_alpn_protocols(["http/1.1"])
    return context


class _Buffers(threading.local):
    """The two memory buffers (BIOs) through which all of a thread's connections pass their ciphertext.

    Such a buffer never shrinks, so a connection with its own would keep one as large as its longest read or write.
    """

    def __init__(self) -> None:
        self.incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()


_buffers = _Buffers()


class Tls:
    """One connection's TLS state: ciphertext in and out, and no socket.

    `incoming` and `outgoing` are shared with other connections, so every method leaves both empty, even if it raises.
    OpenSSL itself keeps the start of a record whose end has yet to come.

    The compiled pump calls `engine` and the buffers itself, just as `decrypt` and `encrypt` do.
    """

    __slots__ = (
        "_awaits_tickets",
        "engine",
        "established",
        "incoming",
        "outgoing",
        "peer_closed",
        "ssl_object",
        "unsent_replies",
    )

    def __init__(
        self, context: ssl.SSLContext, server_name: str | None = None, session: ssl.SSLSession | None = None
    ) -> None:
        """With a `server_name` this is the client's end, which may offer to resume a `session`."""
        self.incoming = _buffers.incoming
        self.outgoing = _buffers.outgoing
        self.ssl_object = context.wrap_bio(self.incoming, self.outgoing, server_name is None, server_name, session)
        # SSLObject's `read` and `write` only pass the call on to this C object, so using it directly saves a call each.
        self.engine: ssl.SSLObject = getattr(self.ssl_object, "_sslobj", self.ssl_object)
        self.established = False
        self.peer_closed = False  # The peer has sent close_notify.
        self.unsent_replies = b""  # Handshake messages and alerts, which must go before any later record.
        self._awaits_tickets = server_name is not None  # A server sends its session tickets before its first data.

    @property
    def is_client(self) -> bool:
        return not self.ssl_object.server_side

    @property
    def resumed(self) -> bool:
        return bool(self.ssl_object.session_reused)

    def session(self) -> ssl.SSLSession | None:
        """Returns a session that can be resumed, once the server has sent its ticket. This parses a certificate."""
        session = self.ssl_object.session
        return session if session is not None and session.has_ticket else None

    def decrypt(self, data: bytes | memoryview) -> bytes:
        """Advances the handshake, and returns the plaintext that `data` completes. Raises ssl.SSLError."""
        incoming = self.incoming
        pieces = []
        try:
            incoming.write(data)
            if not self.established:
                self.ssl_object.do_handshake()
                self.established = True
            # Each read takes one whole record. Checking `pending` first saves an SSLWantReadError on every call.
            while incoming.pending and not self.peer_closed:
                pieces.append(self.engine.read(RECORD_BYTES))
                self.peer_closed = not pieces[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.peer_closed = True
        finally:
            if incoming.pending or self.outgoing.pending:
                self.empty_buffers()
        if self._awaits_tickets and pieces:
            self._awaits_tickets = False
            self._free_write_buffer()
        return b"".join(pieces)

    def _free_write_buffer(self) -> None:
        """Frees the 16 KiB that OpenSSL allocates whenever it reads a session ticket.

        It would keep them until our next write, which comes only after the whole answer. An empty write sends nothing.
        """
        with contextlib.suppress(ssl.SSLError):  # It fails if our direction has been shut down.
            self.unsent_replies = self.encrypt(b"")

    def encrypt(self, data: bytes | memoryview) -> bytes:
        if len(data) > SLICE_BYTES:
            view = memoryview(data)
            return b"".join([self.encrypt(view[at : at + SLICE_BYTES]) for at in range(0, len(view), SLICE_BYTES)])
        try:
            self.engine.write(data)
        except BaseException:
            self.empty_buffers()
            raise
        ciphertext = self.outgoing.read()
        return self.replies() + ciphertext if self.unsent_replies else ciphertext

    def empty_buffers(self) -> None:
        """Takes what a call to OpenSSL has left in the shared buffers. Raises ssl.SSLError if replies pile up."""
        self.incoming.read()  # Input is left only after an error or close_notify, and nothing would read it.
        replies = self.outgoing.read()
        if replies and len(self.unsent_replies) > MAX_UNSENT_REPLY_BYTES:
            raise ssl.SSLError("the peer asks for TLS messages without end")
        self.unsent_replies += replies

    def replies(self) -> bytes:
        """Returns what the protocol itself has to send: handshake messages and alerts."""
        replies = self.unsent_replies
        self.unsent_replies = b""
        return replies

    def close_notify(self) -> bytes:
        try:
            self.ssl_object.unwrap()
        except ssl.SSLError:
            pass  # `unwrap` raises because the peer's close_notify has not come.
        finally:
            ciphertext = self.outgoing.read()
        return self.replies() + ciphertext
