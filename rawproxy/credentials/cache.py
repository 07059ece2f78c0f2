"""Keeps each cloud identity's credential fresh. The libraries block, so they run in a thread, one fetch at a time.

Each fetch runs the library's whole chain anew. So we alone decide when to refresh, and a file that was rotated is read.
"""

import asyncio
import contextlib
import importlib
import logging
import re
import threading
import time
from collections.abc import Callable

from rawproxy.config.schema import Identity
from rawproxy.credentials.credential import Credential
from rawproxy.credentials.redactor import REDACTED, Redactor
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.observe.logger import log

# A credential is refreshed this long before it expires. An earlier refresh would be useless, since Google's metadata
# server repeats the old token until four minutes before expiry.
REFRESH_AHEAD_S = 210.0
# We stop using a credential this long before it expires, so that it is still good when it reaches the vendor.
LAST_USE_S = 10.0
REREAD_S = 300.0  # A credential with no known expiry is fetched again this often.
RETRY_S = 5.0
# A fetch is abandoned after this long and another is started, since AWS's `credential_process` has no time limit.
STUCK_S = 60.0
MAX_REASON_CHARS = 600

# Matches words that look like secrets, which are hidden in the log. A library's error may quote a secret that the
# redactor does not know, such as the workload's own token.
_LIKE_A_SECRET = re.compile(r"(?=[\w+/=.~-]*[A-Z])(?=[\w+/=.~-]*[0-9])[\w+/=.~-]{30,}")


class CredentialCache:
    """Holds each identity's credential. The cache outlives reloads, and providers with one identity share an entry."""

    def __init__(self, redactor: Redactor, clock: Callable[[], float] = time.time) -> None:
        self._redactor = redactor
        self._clock = clock
        self._entries: dict[Identity, _Entry] = {}

    async def get(self, identity: Identity, timeout_s: float) -> Credential:
        """Returns a credential, and waits for a fetch only if there is none that can be used. Raises Refused."""
        if identity not in self._entries:
            self._entries[identity] = _Entry(identity, self._redactor, self._clock)
        return await self._entries[identity].get(timeout_s)

    def refused(self, identity: Identity | None) -> None:
        """Has a credential that the vendor refused fetched again soon, since it may have been revoked or replaced."""
        if identity and (entry := self._entries.get(identity)):
            entry.refresh_soon()


class _Entry:
    def __init__(self, identity: Identity, redactor: Redactor, clock: Callable[[], float]) -> None:
        self._identity = identity
        self._redactor = redactor
        self._clock = clock
        self._credential = Credential("")
        self._usable_until = self._refresh_at = self._fetch_began = 0.0
        self._fetching: asyncio.Future[None] | None = None
        self._stuck = 0  # The number of fetches that we gave up on, and whose threads are still running.
        self._problem = ""  # Why the last fetch failed, in words that a client may see.

    async def get(self, timeout_s: float) -> Credential:
        now = self._clock()
        if now < self._fetch_began:
            # The clock was set back, so the times that we planned by it may be hours away.
            self._fetch_began = self._refresh_at = now
        # A stuck thread cannot be killed. So the time limit doubles with each one that we abandon, and even a year of
        # stuck fetches leaves only twenty threads.
        if self._fetching and now >= self._fetch_began + STUCK_S * 2**self._stuck:
            self._give_up(now)
        if now >= self._refresh_at and self._fetching is None:
            self._begin_fetch(now)
        if now < self._usable_until:
            return self._credential
        # The wait counts from the fetch's start, so that a fetch which hangs delays only the first few requests.
        if self._fetching and (left_s := self._fetch_began + timeout_s - now) > 0:
            await asyncio.wait([self._fetching], timeout=left_s)
        if self._clock() < self._usable_until:
            return self._credential
        problem = f"no answer in {timeout_s:g} s (timeouts.connect)" if self._fetching else self._problem
        raise Refused(Code.AUTH_FAILED, f"could not get a credential from {self._identity.cloud}: {problem}")

    def refresh_soon(self) -> None:
        self._refresh_at = min(self._refresh_at, self._fetch_began + RETRY_S)

    def _give_up(self, now: float) -> None:
        self._fetching = None
        self._stuck += 1
        self._note_failure("no answer", f"no answer in {now - self._fetch_began:.0f} s; asking again")

    def _begin_fetch(self, now: float) -> None:
        loop = asyncio.get_running_loop()
        fetching = self._fetching = loop.create_future()
        self._fetch_began = now

        def run() -> None:
            outcome = _fetch(self._identity)
            with contextlib.suppress(RuntimeError):  # The loop may have closed.
                loop.call_soon_threadsafe(self._end_fetch, fetching, outcome)

        # We avoid the loop's executor, because the process would wait for its threads at exit.
        threading.Thread(target=run, name="credentials", daemon=True).start()

    def _end_fetch(self, fetching: asyncio.Future[None], outcome: Credential | Exception) -> None:
        fetching.set_result(None)
        if fetching is not self._fetching:
            self._stuck -= 1
            return
        self._fetching = None
        now = self._clock()
        self._refresh_at = now + RETRY_S
        if isinstance(outcome, Exception):
            self._note_failure(f"{type(outcome).__name__}; the log has more", str(outcome))
        elif (life_s := outcome.expires_at - now) <= 0:
            self._note_failure("it came already expired", "it came already expired; check this machine's clock")
        else:
            self._redactor.hold(self._identity, outcome.secrets)
            self._credential = outcome
            self._usable_until = outcome.expires_at - min(LAST_USE_S, life_s / 10)
            known = outcome.expires_at < float("inf")
            self._refresh_at = outcome.expires_at - min(REFRESH_AHEAD_S, life_s / 2) if known else now + REREAD_S

    def _note_failure(self, problem: str, detail: str) -> None:
        self._problem = problem
        words = self._redactor.hide(detail).split()[:MAX_REASON_CHARS]
        reason = " ".join(_LIKE_A_SECRET.sub(REDACTED, word[:MAX_REASON_CHARS]) for word in words)
        log.warning("could not get a credential from %s: %s", self._identity.cloud, reason[:MAX_REASON_CHARS])


def _fetch(identity: Identity) -> Credential | Exception:
    for library in ("botocore", "google.auth", "azure", "msal", "urllib3"):
        # The libraries are silenced, since they would log the errors that we log, but with the secrets left in.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        credential: Credential = importlib.import_module(f"rawproxy.credentials.{identity.cloud}").fetch(identity.scope)
        texts = [*credential.secrets, *credential.headers.values()]
        if not texts or not all(re.fullmatch("[!-~]+", text) for text in texts):
            raise ValueError("the credential is empty, or not fit for a header")
    except Exception as error:
        return error
    return credential
