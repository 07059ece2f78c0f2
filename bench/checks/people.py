"""Checks that spending by user adds up and stays bounded at its limits, and measures what it costs.

Real gateways are sent real requests, and a mock vendor bills 30 tokens for each.
"""

import asyncio
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bench.checks.wire import (
    LAST_CHUNK,
    OPENING,
    Connection,
    chat_request,
    chunk,
    connect,
    frame,
    rawproxy_at,
    run_load,
    upstream,
)
from bench.peers import Site, rawproxy_config
from bench.ports import free_port
from bench.processes import Command, Meter, serving
from bench.results import Finding
from bench.run import scratch_site
from bench.tools import BenchError, program

USERS = 10_000
TOKENS = 30
CALLERS = 16
SHARED_S = 1.5  # After this long, every process has written its counts and read the others'.
PEOPLE = 200
COST_ROUNDS = 7
REQUESTS_A_ROUND = 3000
MOST_ADDED = 1.10
MOST_GROWTH_MIB = 8
PROBE_EVERY_S = 0.015  # With more probes, too few of them would meet a stall for it to show in their p99.
MOST_DELAY_MS = 10  # The most that a flood's many names may add to the p99 of another client's waits.

_USAGE = {"prompt_tokens": 10, "completion_tokens": TOKENS - 10}
_ANSWER = (
    OPENING + chunk(frame({"content": "Hello"}) + frame({}, "stop", usage=_USAGE) + b"data: [DONE]\n\n") + LAST_CHUNK
)
_NEVER = 10**14  # A limit that is counted against, and never reached.
_USER_QUOTA = {"tokens_per_day": _NEVER, "tokens_per_minute": _NEVER}


@contextlib.contextmanager
def redis_server(site: Site) -> Iterator[str]:
    port = free_port()
    command = Command([program("redis-server"), "--port", str(port), "--bind", "127.0.0.1", "--save", ""])
    with serving(command, port, site.folder / "redis.log"):
        yield f"redis://127.0.0.1:{port}/0"


def config_for(site: Site, vendor: Site, clients: dict[str, Any], model: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Returns the config of a gateway at `site`, whose one model is served at `vendor`'s upstream."""
    provider = {"base_url": f"{vendor.upstream}/v1", "models": {"rig": model}}
    routes = [{"model": "rig", "to": "rig/rig"}]
    clients = {name: {"token": f"{name}-token", **settings} for name, settings in clients.items()}
    return rawproxy_config(site) | {"providers": {"rig": provider}, "routes": routes, "clients": clients, **more}


async def call(connection: Connection, client: str, user: str = "", prompt: str = "Hello") -> bytes:
    """Sends one chat request as this client and user, reads the whole response, and returns its head."""
    headers = f"Authorization: Bearer {client}-token\r\nX-User: {user}\r\n"
    await connection.send(chat_request("/v1/chat/completions", prompt, headers))
    head = await connection.read_head()
    if status_of(head) == 200:
        # Reading chunk by chunk would make this process slower than the gateway, and a million requests take too long.
        await connection.reader.readuntil(b"\r\n" + LAST_CHUNK)
    else:
        await connection.read_whole_body(head)
    return head


def status_of(head: bytes) -> int:
    return int(head.split()[1])


async def _answer(connection: Connection, head: bytes) -> None:
    await connection.read_whole_body(head)
    await connection.send(_ANSWER)


async def _send_all(sites: Sequence[Site], users: Iterable[str], pause_s: float = 0) -> Counter[int]:
    """Sends one request for each user, over all the gateways, and counts the statuses.

    After each request, its caller waits for a random time that averages `pause_s`.
    """
    statuses: Counter[int] = Counter()
    waiting = iter(users)

    async def caller(site: Site) -> None:
        connection = await connect(site)
        for user in waiting:
            status = status_of(await call(connection, "ui", user))
            statuses[status] += 1
            if status != 200:  # A refusal may close the connection.
                connection.abort()
                connection = await connect(site)
            if pause_s:
                await asyncio.sleep(random.uniform(0, 2 * pause_s))
        connection.abort()

    await asyncio.gather(*(caller(sites[number % len(sites)]) for number in range(CALLERS)))
    return statuses


def _send(vendor: Site, sites: Sequence[Site], users: Iterable[str]) -> Counter[int]:
    async def load() -> Counter[int]:
        async with upstream(vendor, _answer):
            return await _send_all(sites, users)

    statuses = run_load(load())
    time.sleep(SHARED_S)
    return statuses


def _report(site: Site, by: str) -> list[dict[str, Any]]:
    config = str(site.folder / "rawproxy.yaml")
    command = [sys.executable, "-m", "rawproxy", "usage", "--json", "--by", by, "-c", config]
    return list(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def _totals(rows: list[dict[str, Any]]) -> list[int]:
    return [sum(row[name] for row in rows) for name in ("requests", "input_tokens", "output_tokens")]


def _sums(on_redis: bool) -> Iterator[str]:
    """Yields a fault if users' quotas or totals come out wrong across processes and a restart.

    Every user asks once, and one in ten asks again, which spends their quota. Then the gateways are killed and
    restarted, and must still refuse those users.
    """
    everyone = [f"user-{number}" for number in range(USERS)]
    spenders = everyone[::10]
    clients = {"ui": {"users": {"header": "X-User", "quota": {"tokens_per_day": 2 * TOKENS}}}}
    with contextlib.ExitStack() as stack:
        sites = [stack.enter_context(scratch_site()) for _ in range(2 if on_redis else 1)]
        first = sites[0]
        more = {"store": stack.enter_context(redis_server(first))} if on_redis else {"store": "usage.db", "workers": 2}
        statuses: Counter[int] = Counter()
        for rounds in [everyone + spenders, spenders[::2]], [spenders[1::2], everyone[1::10]]:
            with contextlib.ExitStack() as running:
                for site in sites:
                    running.enter_context(rawproxy_at(site, config_for(site, first, clients, {}, **more)))
                for users in rounds:
                    statuses += _send(first, sites, users)
            time.sleep(SHARED_S)  # A worker that has just been killed may still hold the port.
        by_user = _report(first, "user")
        served = USERS + 2 * len(spenders)
        where = "on Redis" if on_redis else "with two workers"
        if statuses != {200: served, 429: len(spenders)}:
            yield f"{where}, the statuses were {dict(statuses)}"
        if len(by_user) != USERS or not _totals(by_user) == _totals(_report(first, "client")) == [
            served,
            served * 10,
            served * 20,
        ]:
            yield f"{where}, {len(by_user)} users spent {_totals(by_user)}, in {served} requests"


class Waits(NamedTuple):
    p99_ms: float
    longest_ms: float


def _wait_beside(site: Site, users: Iterable[str], pause_s: float = 0) -> Waits:
    """Sends a request for each user, and returns how long another client waited meanwhile."""

    async def load() -> list[float]:
        async with upstream(site, _answer):
            flooding = asyncio.create_task(_send_all([site], users, pause_s))
            connection = await connect(site)
            waits = []
            while not flooding.done():
                began = time.monotonic()
                await call(connection, "other")
                waits.append(time.monotonic() - began)
                await asyncio.sleep(PROBE_EVERY_S)
            connection.abort()
        if (statuses := flooding.result()).keys() != {200}:
            raise BenchError(f"the flood's statuses were {dict(statuses)}")
        return waits

    waits = run_load(load())
    return Waits(statistics.quantiles(waits, n=100)[-1] * 1000, max(waits) * 1000)


def _delay(many: Waits, one: Waits) -> tuple[str, list[str]]:
    summary = (
        f"another client's p99 {many.p99_ms:.1f} ms and longest wait {many.longest_ms:.0f},"
        f" against {one.p99_ms:.1f} and {one.longest_ms:.0f} beside one name"
    )
    return summary, ["many names slow another client"] if many.p99_ms > one.p99_ms + MOST_DELAY_MS else []


def _names(count: int) -> tuple[str, list[str]]:
    """Floods a gateway with requests that each name a new user, and returns a summary and any faults.

    Neither memory nor the store may keep growing. A flood from a single user is run first, for comparison.
    """

    def sizes_mib() -> tuple[float, float]:
        time.sleep(SHARED_S)
        return proxy.resident_kib() / 1024, sum(file.stat().st_size for file in site.folder.glob("usage.db*")) / 2**20

    warm = 2 * USERS
    clients = {"ui": {"users": {"header": "X-User", "quota": _USER_QUOTA}}, "other": {}}
    with scratch_site() as site, rawproxy_at(site, config_for(site, site, clients, {}, store="usage.db")) as proxy:
        beside_one = _wait_beside(site, ["one"] * warm)
        _wait_beside(site, (f"name-{number}" for number in range(warm)))
        before = sizes_mib()
        beside_many = _wait_beside(site, (f"name-{number}" for number in range(warm, count)))
        after = sizes_mib()
        rows = len(_report(site, "client,user"))
    delay, faults = _delay(beside_many, beside_one)
    summary = (
        f"from {warm:,} names to {count:,}, memory {before[0]:.1f} to {after[0]:.1f} MiB and the store"
        f" {before[1]:.1f} to {after[1]:.1f} MiB, with {rows:,} rows; {delay}"
    )
    if rows > USERS + 2 or any(now > then + MOST_GROWTH_MIB for then, now in zip(before, after, strict=True)):
        faults.append("memory or the store grew with the names")
    return summary, faults


def _active_users() -> tuple[str, list[str]]:
    """Measures how much another client is slowed while two workers share the last minute's counts of every user.

    Meanwhile the users ask about once a minute each. A flood would measure only the queue that it makes.
    """
    pause_s = CALLERS * 60 / USERS
    clients = {"ui": {"users": {"header": "X-User", "quota": _USER_QUOTA}}, "other": {}}
    everyone = [f"user-{number}" for number in range(USERS)]
    with scratch_site() as site, rawproxy_at(site, config_for(site, site, clients, {}, store="usage.db", workers=2)):
        beside_one = _wait_beside(site, ["one"] * (USERS // 6), pause_s)
        _wait_beside(site, everyone)
        delay, faults = _delay(_wait_beside(site, everyone[::6], pause_s), beside_one)
    return f"with {USERS:,} users active on two workers, {delay}", faults


def _added_cost() -> tuple[str, list[str]]:
    """Measures the CPU that rates, an expiry date, quotas and users add to a request.

    Two gateways get the same load at once. Both have a store, a price and a client, but only one has those settings.
    """
    price = {"price": {"input": 1.25, "output": 10}}
    rate = {"rate": {"requests_per_minute": _NEVER, "tokens_per_minute": _NEVER}}
    all_on = {
        "expires": "2999-01-01",
        "quota": {"tokens_per_minute": _NEVER},
        "users": {"header": "X-User", "quota": {"cost_per_day": 10**8}},
    }
    users = [f"person-{number % PEOPLE}@example.com" for number in range(REQUESTS_A_ROUND)]

    async def load(proxies: dict[Site, Meter]) -> list[list[float]]:
        rounds = []
        async with upstream(plain, _answer):
            for _ in range(COST_ROUNDS):
                before = [proxy.cpu_seconds() for proxy in proxies.values()]
                await asyncio.gather(*(_send_all([site], users) for site in proxies))
                used = [proxy.cpu_seconds() - then for proxy, then in zip(proxies.values(), before, strict=True)]
                rounds.append([seconds / len(users) * 1e6 for seconds in used])
        return rounds

    with (
        scratch_site() as plain,
        scratch_site() as full,
        rawproxy_at(plain, config_for(plain, plain, {"ui": {}}, price, store="usage.db")) as plain_proxy,
        rawproxy_at(full, config_for(full, plain, {"ui": all_on}, price | rate, store="usage.db")) as full_proxy,
    ):
        rounds = run_load(load({plain: plain_proxy, full: full_proxy}))
    without, with_all = map(statistics.median, zip(*rounds, strict=True))
    summary = (
        f"a request takes {without:.0f} µs of CPU, and {with_all:.0f} with users, their budgets and limits a minute"
    )
    return summary, [f"they add {with_all / without - 1:.0%} to a request"] if with_all > without * MOST_ADDED else []


def check(names: int, parts: Sequence[str] = ()) -> Finding:
    summaries = []
    faults = []
    if not parts or "sums" in parts:
        faults += [*_sums(on_redis=False), *_sums(on_redis=True)]
        summaries.append(f"{USERS:,} users with two workers and on Redis, through a restart: {len(faults)} faults")
    measures: dict[str, Callable[[], tuple[str, list[str]]]] = {
        "names": lambda: _names(max(names, 3 * USERS)),
        "active": _active_users,
        "cost": _added_cost,
    }
    for name, part in measures.items():
        if not parts or name in parts:
            summary, more = part()
            summaries.append(summary)
            faults += more
    return Finding("; ".join(summaries), faults)
