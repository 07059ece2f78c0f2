"""Runs many exchanges of every kind, aborts a third of them, and then looks for leaked memory and descriptors."""

import asyncio
import contextlib
import functools
import itertools
import random
import re
import socket
import struct
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bench.answers import APIS, BadAnswer, check_answer, read_answer
from bench.checks import wire
from bench.checks.wire import Connection
from bench.peers import Site, rawproxy_config
from bench.processes import Meter
from bench.results import Finding
from bench.run import scratch_site

CLIENTS = 64
ROUNDS = 10  # Memory is read after each round.
WARM_UP_ROUNDS = 3
GROWTH_ALLOWED_KIB = 2048  # With the default count, this is a leak of 30 bytes an exchange.
EXCHANGE_SECONDS = 30
SETTLE_SECONDS = 10


@dataclass(frozen=True)
class Plan:
    """The script of one exchange. The client and the upstream each derive it from the number in the prompt."""

    number: int
    tls: bool
    path_route: bool
    api: str
    tokens: list[str]
    padding: int
    keep_alive: bool
    quitter: str  # Who leaves early: "client", "upstream" or "nobody".
    phase: float  # How far the quitter gets through its side of the exchange before it leaves, from 0 to 1.
    reset: bool  # Whether the quitter resets the connection, rather than closing it.

    @property
    def path(self) -> str:
        return ("/tls" if self.tls else "/app") * self.path_route + APIS[self.api].path


@functools.lru_cache(maxsize=4 * CLIENTS)
def plan_of(number: int) -> Plan:
    rng = random.Random(number)
    path_route = rng.random() < 0.4
    api = "chat" if path_route else rng.choice(("chat", "messages", "stream"))
    tokens = [f"{number}.{index}{rng.choice([' ', '，', '字', '😀'])}" for index in range(rng.randint(1, 12))]
    padding = rng.choice([0] * 8 + [2_000, 40_000])
    quitter = rng.choice(["client", "upstream"] + ["nobody"] * 4)
    tls = rng.random() < 0.5
    keep_alive = rng.random() < 0.9
    reset = rng.random() < 0.5
    return Plan(number, tls, path_route, api, tokens, padding, keep_alive, quitter, rng.random(), reset)


def _leave(connection: Connection, reset: bool) -> None:
    if reset and not connection.writer.is_closing():
        raw = connection.writer.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.abort()
    else:
        connection.writer.close()


async def _answer(connection: Connection, head: bytes) -> None:
    plan = plan_of(int(re.findall(rb"soak-(\d+)", await connection.read_whole_body(head))[0]))
    writes = [wire.OPENING, *(wire.chunk(wire.frame({"content": token})) for token in plan.tokens)]
    if plan.quitter == "upstream":
        last = int(plan.phase * len(writes))
        writes[last:] = [writes[last][: plan.number % len(writes[last])]]
    else:
        writes.append(wire.ENDING)
    for data in writes:
        await connection.send(data)
        await asyncio.sleep(0.002)
    if plan.quitter == "upstream":
        _leave(connection, plan.reset)


async def _quit_early(connection: Connection, plan: Plan, request: bytes) -> None:
    """Leaves as the plan says: within the request, while waiting for the head, or within the answer."""
    phase, within = divmod(plan.phase * 3, 1)
    await connection.send(request[: int(len(request) * within)] if phase == 0 else request)
    if phase == 2:
        await connection.read_head()
    await asyncio.sleep(within * (0.002 if phase < 2 else 0.002 * len(plan.tokens)))
    _leave(connection, plan.reset)


async def _expect_failure(connection: Connection, plan: Plan) -> None:
    """Checks that an answer that the upstream cut looks cut to the client, and holds only its own text."""
    head = await connection.read_head()
    body = b""
    if head.startswith(b"HTTP/1.1 5"):
        await connection.read_whole_body(head)
        return
    if not head.startswith(b"HTTP/1.1 200"):
        raise BadAnswer(f"an upstream's cut became {head[:40]!r}")
    try:
        async for piece in connection.read_body(head):
            body += piece
    except wire.GONE:
        if not plan.path_route:
            raise BadAnswer("a model route was cut, with no error event") from None
        connection.abort()
        body = b"".join(body.rpartition(b"\n\n")[:2])
    else:
        if plan.path_route or b'"error"' not in body:
            raise BadAnswer("a cut answer looks whole")
    text, ended = read_answer(body, APIS[plan.api])
    if ended or not "".join(plan.tokens).startswith(text):
        raise BadAnswer(f"a cut answer ends properly, or has another's text: {text!r}")


async def _exchange(connection: Connection, plan: Plan) -> None:
    request = wire.chat_request(
        plan.path, f"soak-{plan.number} {'x' * plan.padding}", model="tls" if plan.tls else "rig"
    )
    if plan.quitter == "client":
        return await _quit_early(connection, plan, request)
    await connection.send(request)
    if plan.quitter == "upstream":
        await _expect_failure(connection, plan)
    else:
        body = await connection.read_whole_body(head := await connection.read_head())
        if not head.startswith(b"HTTP/1.1 200"):
            raise BadAnswer(f"{head[:12]!r}: {body[:300]!r}")
        check_answer(body, APIS[plan.api], "".join(plan.tokens))
    if plan.quitter == "upstream" or not plan.keep_alive:
        connection.writer.close()


@dataclass
class Tally:
    quitters: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


async def _client(sites: list[Site], numbers: Iterator[int], tally: Tally) -> None:
    connections: dict[bool, Connection] = {}
    for plan in map(plan_of, numbers):
        try:
            async with asyncio.timeout(EXCHANGE_SECONDS):
                if plan.tls not in connections or connections[plan.tls].writer.is_closing():
                    connections[plan.tls] = await wire.connect(sites[plan.tls])
                await _exchange(connections[plan.tls], plan)
        except (BadAnswer, ValueError, *wire.GONE) as fault:
            kind = f"{'TLS' if plan.tls else 'plain'} {plan.path}, aborted by {plan.quitter}"
            tally.faults.append(f"exchange {plan.number} ({kind}): {fault!r}")
            with contextlib.suppress(KeyError):
                connections.pop(plan.tls).abort()
            if len(tally.faults) > 20:
                break
        tally.quitters[plan.quitter] += 1
    for connection in connections.values():
        connection.writer.close()


async def _soak(sites: list[Site], proxy: Meter, exchanges: int, seed: int) -> Finding:
    tally = Tally()
    resident = []
    numbers = iter(range(seed * exchanges, (seed + 1) * exchanges))
    async with wire.upstream(sites[0], _answer), wire.upstream(sites[1], _answer):
        for _ in range(ROUNDS):
            batch = itertools.islice(numbers, -(-exchanges // ROUNDS))
            await asyncio.gather(*(_client(sites, batch, tally) for _ in range(CLIENTS)))
            resident.append(proxy.resident_kib())
            print(f"{tally.quitters.total():,} exchanges, {resident[-1] / 1024:.1f} MiB", file=sys.stderr)
            if tally.faults:
                break
    warm = resident[:WARM_UP_ROUNDS][-1]
    if resident[-1] - warm > GROWTH_ALLOWED_KIB:
        tally.faults.append(f"memory grew by {resident[-1] - warm:,} KiB after warm-up")
    counts = f"{tally.quitters['client']:,} aborted by the client and {tally.quitters['upstream']:,} by the upstream"
    memory = f"{warm / 1024:.1f} MiB after warm-up and {resident[-1] / 1024:.1f} at the end"
    return Finding(f"{tally.quitters.total():,} exchanges, {counts}; {memory}", tally.faults)


def _settled_descriptors(proxy: Meter, expected: int) -> int:
    deadline = time.monotonic() + SETTLE_SECONDS
    while (count := proxy.descriptors()) > expected and time.monotonic() < deadline:
        time.sleep(0.1)
    return count


def _config(plain: Site, tls: Site) -> dict[str, Any]:
    """Returns a config with a plain and a TLS listener. The model `tls` and the path `/tls/` use a TLS upstream."""
    config = rawproxy_config(plain)
    secure = rawproxy_config(tls)
    config["listen"] = [config["listen"], secure["listen"]]
    config["providers"]["tls"] = secure["providers"]["rig"]
    config["routes"] += [{"model": "tls", "to": "tls"}, secure["routes"][1] | {"path": "/tls/"}]
    return config


def check(exchanges: int, seed: int) -> Finding:
    with scratch_site() as plain, scratch_site(tls=True) as tls, wire.rawproxy_at(plain, _config(plain, tls)) as proxy:
        time.sleep(0.5)  # Let the proxy close the connection that was used to see that it was up.
        before = proxy.descriptors()
        finding = wire.run_load(_soak([plain, tls], proxy, exchanges, seed))
        after = _settled_descriptors(proxy, before)
        with (plain.folder / "log").open(errors="replace") as log:
            internal = [line.strip() for line in log if "Traceback" in line or "INTERNAL" in line]
    finding.summary += f"; {before} descriptors before and {after} after"
    if after > before:
        finding.faults.append(f"{after - before} descriptors were left open")
    if internal:
        finding.faults.append(f"{len(internal)} log lines tell of an exception, first: {internal[0]}")
    return finding
