"""The scenarios: each describes a load, and names the peers that are measured under it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

# The most writes a second that the rig can make on one core, while it also checks all that comes back.
WRITES_PER_SECOND = 40_000
SLOW_RATE = 20  # At this many tokens a second, a stream has at most one in each flush window.

NGINX_AND_US = ("nginx", "release", "rawproxy")
PROXIES = ("nginx", "haproxy", "release", "rawproxy")
ROUTERS = ("vllm-router", "smg", "switchyard")
ON_A_PATH = "rawproxy-path"  # This peer is rawproxy, with the load sent to a path route.
BY_TICKET = "rawproxy-ticket"  # This peer is rawproxy, with each stream asked for through a ticket.
WITH_RECONNECT = "rawproxy-reconnect"  # This peer also uses tickets, on a route with `reconnect`.


class Way(NamedTuple):
    """The formats at a stream's two ends, and the kind of text that it carries."""

    api: str = "chat"  # The client's API.
    dialect: str = "openai"  # The upstream's dialect.
    channel: str = "text"  # It is "text", "reasoning", or "arguments" for a tool call's.

    def through(self, peer: str = "rawproxy") -> str:
        """Returns a peer name that makes the peer run with this Way, in place of its scenario's."""
        return "/".join((peer, *self))


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    streams: int
    rate: int = 80  # The tokens a second in each stream.
    peers: tuple[str, ...] = NGINX_AND_US
    way: Way = Way()  # noqa: RUF009  # a tuple
    seconds: int = 2
    ramp: int = 1000  # How many new streams start each second.
    # The most streams that may be connecting at once. With no limit, they would queue up in a slow peer, and we would
    # measure the queue's memory.
    most_joining: int = 32
    # How many extra streams start after the measured period, under the same load, to have their first token timed.
    probes: int = 0
    probe_rate: int = 100
    uneven: bool = False  # The gaps between tokens are random, around the same mean.
    english: bool = False
    prompt_bytes: int = 0
    history: bool = False  # The prompt is an agent's, with 181 messages and 30 tools.
    turn_tokens: int = 0  # If set, paced answers are this long, and each client then asks again.
    answer_tokens: int = 0  # If set, answers are this long and come at once, and each client then asks again.
    reconnect: bool = False  # Each request is on a new connection.
    unstreamed: bool = False  # Each answer is one document, asked for with an SDK's usual headers.
    tls: bool = False
    plain_clients: bool = False  # Only the upstream connection uses TLS, as for a sidecar.
    operated: bool = False  # The proxy checks a token and writes an access log. rawproxy also has quotas and a store.
    workers: int = 1
    flush_off: bool = False
    path_route: bool = False
    tickets: bool = False  # Each client POSTs for a ticket, and then GETs its URL.
    kept: bool = False  # The route has `reconnect`.
    count_system_calls: bool = False

    @property
    def offered(self) -> int:
        """The tokens a second of all streams together."""
        return self.streams * self.rate

    @property
    def burst(self) -> int:
        """How many events the upstream sends in each write, to stay within WRITES_PER_SECOND."""
        return max(1, math.ceil(self.offered / WRITES_PER_SECOND))

    def as_run_by(self, peer: str) -> "Scenario":
        if peer == ON_A_PATH:
            return replace(self, path_route=True)
        if peer in (BY_TICKET, WITH_RECONNECT):
            return replace(self, way=Way("stream"), tickets=True, kept=peer == WITH_RECONNECT)
        _, *way = peer.split("/")
        return replace(self, way=Way(*way)) if way else self


def _plain(streams: int, rate: int) -> Scenario:
    floor = "floor" if rate > SLOW_RATE else "polling-floor"
    return Scenario(f"{streams}x{rate}", f"{streams:,} × {rate}", streams, rate, (*NGINX_AND_US, *ROUTERS, floor))


def _sidecar(rate: int) -> Scenario:
    title = f"500 × {rate}, TLS to the vendor only"
    return Scenario(f"sidecar-{rate}", title, 500, rate, tls=True, plain_clients=True, ramp=250)


SWEEP = [_plain(streams, rate) for rate in (20, 80) for streams in (10, 100, 500, 2000)]

# Each dialect, API and channel comes at least once, relayed and translated.
WAYS = (
    Way("chat", "openai", "reasoning"),
    Way("messages", "anthropic", "arguments"),
    Way("responses", "responses", "text"),
    Way("messages", "openai", "arguments"),
    Way("stream", "openai", "text"),
    Way("chat", "anthropic", "reasoning"),
    Way("chat", "responses", "arguments"),
    Way("responses", "gemini", "text"),
)
TRANSLATED = Way("messages", "openai")  # This is Claude Code's way when it uses another maker's model.

_SHORT = Scenario(
    "short",
    "One text, TLS",
    streams=16,
    rate=0,
    peers=(*PROXIES, "smg", "litellm"),
    prompt_bytes=200_000,
    answer_tokens=20,
    tls=True,
    operated=True,
)
_AGENT_PEERS = (*NGINX_AND_US, *ROUTERS, TRANSLATED.through(), TRANSLATED.through("release"))

_FEATURED = [
    replace(_plain(500, 80), peers=(*PROXIES, *ROUTERS, "floor"), probes=50, count_system_calls=True),
    replace(_plain(2000, 80), ramp=2000, probes=100),
    replace(_plain(2000, 20), ramp=2000),
    replace(_plain(10, 20), peers=("direct", *PROXIES, *ROUTERS), probes=31, probe_rate=20),
    replace(_plain(9000, 2), peers=(*NGINX_AND_US, "polling-floor"), ramp=3000),
    _sidecar(20),
    _sidecar(40),
    Scenario("uneven", "500 × 30, English at uneven gaps", 500, 30, english=True, uneven=True),
    Scenario(
        "tls", "300 × 80, TLS on both legs", 300, peers=(*NGINX_AND_US, "smg"), tls=True, ramp=100, most_joining=0
    ),
    Scenario("flush-off", "300 × 80, `flush.mode: off`", 300, peers=(*NGINX_AND_US, *ROUTERS), flush_off=True),
    Scenario("dialects", "500 × 80", 500, peers=("rawproxy", ON_A_PATH, *(way.through() for way in WAYS))),
    Scenario("browsers-80", "500 browsers × 80", 500, 80, (BY_TICKET, WITH_RECONNECT)),
    Scenario("browsers-20", "500 browsers × 20", 500, 20, (BY_TICKET, WITH_RECONNECT)),
    Scenario("path", "500 × 80, path route", 500, path_route=True),
    Scenario("operated", "500 × 80, metrics, logs and quotas", 500, operated=True),
    Scenario("workers", "300 × 80, two workers", 300, workers=2),
    Scenario("agent", "100 agents × 80", 100, 80, _AGENT_PEERS, prompt_bytes=200_000, history=True, turn_tokens=500),
    Scenario("call", "A short unstreamed call", 16, 0, _AGENT_PEERS, answer_tokens=20, english=True, unstreamed=True),
    _SHORT,
    replace(_SHORT, name="history", title="181 messages, TLS", peers=NGINX_AND_US, history=True),
    replace(_SHORT, name="routed", title="181 messages", peers=_AGENT_PEERS, history=True, tls=False, operated=False),
    replace(_SHORT, name="handshakes", title="One text, a new TLS connection each", peers=NGINX_AND_US, reconnect=True),
]

SCENARIOS = {scenario.name: scenario for scenario in _FEATURED}
SCENARIOS |= {scenario.name: scenario for scenario in SWEEP if scenario.name not in SCENARIOS}

# Scenarios that decide no target are repeated less, to save time.
MOST_REPEATS = dict.fromkeys(("uneven", "operated", "workers", "handshakes", "100x80", "10x80", "agent"), 1)
MOST_REPEATS |= dict.fromkeys(("short", "history"), 2)

DEFAULT = ("500x80", "500x20", "10x20", "sidecar-20", "call", "agent")
