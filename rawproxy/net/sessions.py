"""TLS sessions with upstreams. Resuming one spares a new connection the parsing and checking of a certificate chain."""

import ssl

from rawproxy.net.address import Origin
from rawproxy.net.tls import Tls

MAX_ORIGINS = 256
MAX_AGE_S = 600.0  # An older session is not resumed, so that the server's certificate is checked again.


class Sessions:
    """Keeps one session for each origin, so none is resumed with other trusted authorities or another certificate."""

    def __init__(self) -> None:
        # Each entry has the time of its full handshake. The server's session ticket comes later than that, so we keep
        # the `Tls` object, and take the session from it at the next dial.
        self._checked: dict[Origin, tuple[float, Tls | ssl.SSLSession]] = {}

    def begin(self, origin: Origin, now: float) -> Tls:
        assert origin.tls is not None
        checked_at, known = self._checked.get(origin, (now, None))
        session = known.session() if isinstance(known, Tls) else known
        if now > checked_at + MAX_AGE_S:
            session = None
        elif session is not None:
            self._checked[origin] = checked_at, session
        return Tls(origin.tls, origin.address.host, session)

    def clear(self) -> None:
        """Forgets all sessions after a reload. Each would keep the old config's TLS context, of 1 MiB, in memory."""
        self._checked.clear()

    def note_handshake(self, origin: Origin, tls: Tls, now: float) -> None:
        if not tls.resumed:
            if origin not in self._checked and len(self._checked) >= MAX_ORIGINS:
                del self._checked[next(iter(self._checked))]
            self._checked[origin] = now, tls
