"""The admin listener: probes, metrics, the status document, recent failures and a page. It changes nothing."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import Callable
from importlib import resources
from urllib.parse import parse_qs

import msgspec

from rawproxy.admin.status import ReloadState, spending, status
from rawproxy.config.schema import KIB, Limits
from rawproxy.http.downstream import App, Downstream, Handler
from rawproxy.http.server import Server
from rawproxy.net.address import is_local_host, names_this_machine
from rawproxy.net.timers import Timers
from rawproxy.observe import history, metrics
from rawproxy.observe.access import to_json
from rawproxy.observe.gauges import gauges
from rawproxy.observe.monitor import Monitor
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

LIMITS = Limits(head=32 * KIB, connections=64, head_timeout=10, send_timeout=10)
READY = "ready"
DEFAULT_FAILURES = 100  # /failures gives this many rows unless `limit` says otherwise.
MAX_QUERY_CHARS = 512
PROBES = ("/healthz", "/readyz")
PAGE_SCRIPTS = ("tables", "targets", "failures", "spending", "admin")  # Later ones use what earlier ones define.

Answer = Callable[[Downstream, Request], None]


def _fields(content_type: str) -> Fields:
    return [("Content-Type", content_type), ("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff")]


_TEXT = _fields("text/plain; charset=UTF-8")
_JSON = _fields("application/json")


class Admin(App):
    def __init__(self, reloads: ReloadState, monitor: Monitor, refresh: Callable[[], None]) -> None:
        """`refresh` makes a worker that runs in this process report at once. Forked workers report on a timer."""
        self.server = Server(Timers(), LIMITS)
        self._reloads = reloads
        self._monitor = monitor
        self._refresh = refresh
        self._page = _page()
        listener = reloads.config.admin
        self._is_on_loopback = listener is not None and is_local_host(listener.address.host)
        self._answers: dict[str, Answer] = {
            "/": lambda downstream, _: downstream.respond(200, *self._page),
            "/healthz": lambda downstream, _: downstream.respond(200, _TEXT, b"ok\n"),
            "/readyz": self._readyz,
            "/metrics": _LargeDocument(_fields(metrics.CONTENT_TYPE), self._metrics),
            "/status": _LargeDocument(_JSON, self._status),
            "/failures": self._failures,
            "/history": self._history,
        }

    @property
    def state(self) -> str:
        if self.server.draining:
            return "draining"
        now = self._monitor.overview()
        return READY if now.serving else "stuck" if now.stuck else "no worker"

    def serve(self, downstream: Downstream, request: Request) -> None:
        path = request.path.removesuffix("/") or "/"
        answer = self._answers.get(path)
        if answer is None:
            self.refuse(downstream, request, 404, f"this listener serves {' '.join(self._answers)}")
        elif request.method not in ("GET", "HEAD"):
            downstream.respond(405, [*_TEXT, ("Allow", "GET, HEAD")], b"this listener takes GET\n")
        elif path not in PROBES and self._is_by_foreign_name(request):
            self.refuse(downstream, request, 403, "this listener is on loopback, so its Host header must be local too")
        else:
            answer(downstream, request)

    def _is_by_foreign_name(self, request: Request) -> bool:
        """Returns whether a request to a loopback listener has a Host header that is not this machine's.

        Any web site can point its own name at 127.0.0.1, and its page could then read users' names and spending.
        """
        return self._is_on_loopback and not names_this_machine(request.headers.get("host", "localhost"))

    def _readyz(self, downstream: Downstream, request: Request) -> None:
        downstream.respond(200 if self.state == READY else 503, _TEXT, f"{self.state}\n".encode())

    def _status(self) -> Callable[[], bytes]:
        self._refresh()
        now = self._monitor.overview()
        state = self.state
        return lambda: _readable_json(status(self._reloads, self._monitor, now, state))

    def _metrics(self) -> Callable[[], bytes]:
        self._refresh()
        self._monitor.count_dropped_lines()
        now = self._monitor.overview()
        config = self._reloads.config

        def render() -> bytes:
            quotas = spent.shares(config.clients.values()) if (spent := spending(now)) else {}
            return self._monitor.metrics.render(gauges(now, config, quotas))

        return render

    def _failures(self, downstream: Downstream, request: Request) -> None:
        parameters = parse_qs(request.target.partition("?")[2])
        query = " ".join(parameters.get("q", []))
        limit = parameters.get("limit", [str(DEFAULT_FAILURES)])[0]
        if parameters.keys() - {"q", "limit"} or not re.fullmatch("[0-9]{1,9}", limit) or len(query) > MAX_QUERY_CHARS:
            usage = f"/failures takes q (words to search for, up to {MAX_QUERY_CHARS} characters) and limit (a number)"
            downstream.respond(400, _TEXT, f"{usage}\n".encode())
            return
        self._refresh()
        table = self._monitor.failures
        found = table.search(query)
        document = {"kept": len(table), "matching": len(found), "failures": found[: int(limit)]}
        downstream.respond(200, _JSON, _readable_json(document))

    def _history(self, downstream: Downstream, request: Request) -> None:
        kept = self._monitor.history
        now = time.monotonic()
        document = {
            "step_s": history.STEP_S,
            "steps": kept.targets.steps(now),
            "faults": kept.client_faults.steps(now),
            "waits": kept.queue_waits.steps(now),
        }
        downstream.respond(200, _JSON, to_json(document))


def _readable_json(document: object) -> bytes:
    return msgspec.json.format(to_json(document)) + b"\n"


class _LargeDocument:
    """A document that may take long to render. A thread renders it, and all who ask meanwhile share the result."""

    def __init__(self, fields: Fields, prepare: Callable[[], Callable[[], bytes]]) -> None:
        """`prepare` runs on the loop, and returns the function that the thread is to run."""
        self._fields = fields
        self._prepare = prepare
        self._askers: list[tuple[Downstream, Handler]] = []

    def __call__(self, downstream: Downstream, request: Request) -> None:
        if not self._askers:
            asyncio.get_running_loop().run_in_executor(None, self._prepare()).add_done_callback(self._answer)
        downstream.handler = Handler()
        self._askers.append((downstream, downstream.handler))

    def _answer(self, rendering: asyncio.Future[bytes]) -> None:
        askers, self._askers = self._askers, []
        for downstream, handler in askers:
            if downstream.handler is handler:  # A connection whose handler has changed has lost the client that asked.
                downstream.respond(200, self._fields, rendering.result())


def _page() -> tuple[Fields, bytes]:
    """Joins the page's files into one document, which may only run its own script and fetch from this listener."""
    folder = resources.files("rawproxy.admin") / "page"
    html = (folder / "admin.html").read_bytes()
    style = (folder / "admin.css").read_bytes()
    script = b"".join((folder / f"{name}.js").read_bytes() for name in PAGE_SCRIPTS)
    html = html.replace(b"<style>", b"<style>" + style).replace(b"<script>", b"<script>" + script)
    policy = (
        f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return [*_fields("text/html; charset=UTF-8"), ("Content-Security-Policy", policy)], html


def _hash_source(text: bytes) -> str:
    """Returns the term of a Content-Security-Policy that allows exactly this inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text).digest()).decode()}'"
