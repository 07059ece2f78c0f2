"""The admin listener: probes, metrics, the status document and a page for a person. It changes nothing."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Callable
from importlib import resources

import msgspec

from rawproxy.admin.status import ReloadState, spending, status
from rawproxy.config.schema import KIB, Limits
from rawproxy.http.downstream import App, Downstream, Handler
from rawproxy.http.server import Server
from rawproxy.net.timers import Timers
from rawproxy.observe import history, metrics
from rawproxy.observe.gauges import gauges
from rawproxy.observe.monitor import Monitor
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

LIMITS = Limits(head=32 * KIB, connections=64, head_timeout=10, send_timeout=10)
READY = "ready"


def _fields(content_type: str) -> Fields:
    return [("Content-Type", content_type), ("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff")]


_TEXT, _JSON = _fields("text/plain; charset=UTF-8"), _fields("application/json")


class Admin(App):
    def __init__(self, reloads: ReloadState, monitor: Monitor, refresh: Callable[[], None]) -> None:
        """`refresh` brings the monitor as far up to date as can be done at once."""
        self.server = Server(Timers(), LIMITS)
        self._reloads = reloads
        self._monitor = monitor
        self._refresh = refresh
        self._page = _page()
        self._answers: dict[str, Callable[[Downstream], None]] = {
            "/": lambda downstream: downstream.respond(200, *self._page),
            "/healthz": lambda downstream: downstream.respond(200, _TEXT, b"ok\n"),
            "/readyz": self._readyz,
            "/metrics": _LargeDocument(_fields(metrics.CONTENT_TYPE), self._metrics),
            "/status": _LargeDocument(_JSON, self._status),
            "/history": self._history,
        }

    @property
    def state(self) -> str:
        if self.server.draining:
            return "draining"
        now = self._monitor.overview()
        return READY if now.serving else "stuck" if now.stuck else "no worker"

    def serve(self, downstream: Downstream, request: Request) -> None:
        answer = self._answers.get(request.path.removesuffix("/") or "/")
        if answer is None:
            self.refuse(downstream, request, 404, f"this listener serves {' '.join(self._answers)}")
        elif request.method not in ("GET", "HEAD"):
            downstream.respond(405, [*_TEXT, ("Allow", "GET, HEAD")], b"this listener takes GET\n")
        else:
            answer(downstream)

    def _readyz(self, downstream: Downstream) -> None:
        downstream.respond(200 if self.state == READY else 503, _TEXT, f"{self.state}\n".encode())

    def _status(self) -> Callable[[], bytes]:
        self._refresh()
        now, state = self._monitor.overview(), self.state
        return lambda: (
            msgspec.json.format(msgspec.json.encode(status(self._reloads, self._monitor, now, state))) + b"\n"
        )

    def _metrics(self) -> Callable[[], bytes]:
        self._refresh()
        self._monitor.count_dropped_lines()
        now, config = self._monitor.overview(), self._reloads.config

        def render() -> bytes:
            quotas = spent.shares(config.clients.values()) if (spent := spending(now)) else {}
            return self._monitor.metrics.render(gauges(now, config, quotas))

        return render

    def _history(self, downstream: Downstream) -> None:
        kept, now = self._monitor.history, time.monotonic()
        windows = {"steps": kept.targets.steps(now), "faults": kept.faults.steps(now), "waits": kept.waits.steps(now)}
        downstream.respond(200, _JSON, msgspec.json.encode({"step_s": history.STEP_S, **windows}))


class _LargeDocument:
    """It can take longer to render than a stream should wait, so a thread does it, once for all who ask."""

    def __init__(self, fields: Fields, prepare: Callable[[], Callable[[], bytes]]) -> None:
        """`prepare` runs on the loop, and returns the thread's work."""
        self._fields = fields
        self._prepare = prepare
        self._askers: list[tuple[Downstream, Handler]] = []

    def __call__(self, downstream: Downstream) -> None:
        if not self._askers:
            asyncio.get_running_loop().run_in_executor(None, self._prepare()).add_done_callback(self._answer)
        downstream.handler = Handler()
        self._askers.append((downstream, downstream.handler))

    def _answer(self, rendering: asyncio.Future[bytes]) -> None:
        askers, self._askers = self._askers, []
        for downstream, handler in askers:
            if downstream.handler is handler:  # or else it has left
                downstream.respond(200, self._fields, rendering.result())


def _page() -> tuple[Fields, bytes]:
    """One document, which may run its own script and fetch from this listener, and nothing else."""
    folder = resources.files("rawproxy.admin") / "page"
    html, style = ((folder / f"admin.{kind}").read_bytes() for kind in ("html", "css"))
    script = b"".join((folder / f"{name}.js").read_bytes() for name in ("tables", "targets", "spending", "admin"))
    html = html.replace(b"<style>", b"<style>" + style).replace(b"<script>", b"<script>" + script)
    policy = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return [*_fields("text/html; charset=UTF-8"), ("Content-Security-Policy", policy)], html


def _source(text: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text).digest()).decode()}'"
