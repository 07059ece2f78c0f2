"""Checks `rate` and `tokens_per_minute` under a flood, with two workers and with two instances on Redis."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.checks.people import call, config_for, redis_server, status_of
from bench.checks.wire import LAST_CHUNK, OPENING, Connection, chunk, connect, frame, rawproxy_at, run_load, upstream
from bench.peers import Site
from bench.results import Finding
from bench.run import scratch_site

LIMITS = {"requests_per_minute": 240, "tokens_per_minute": 120_000}
FLOODERS = 12
TRICKLE_EVERY_S = 2
ANSWER_S = 0.5
PROMPT = "word " * 60
INPUT_TOKENS = 100

_REFUSAL = b"HTTP/1.1 429 Too Many Requests\r\nContent-Length: 2\r\nRetry-After: 1\r\n\r\n{}"


@dataclass
class Case:
    """A mock vendor, and the gateways in front of it. The vendor counts a call's whole usage as it arrives."""

    setting: str  # The kind of limit: a model's "rate", which the mock vendor also enforces, or a client's "quota".
    unit: str
    on_redis: bool
    sites: list[Site] = field(default_factory=list)
    last_minute: deque[tuple[float, int]] = field(default_factory=deque)
    used: int = 0
    calls: int = 0
    refused: int = 0
    trickle_waits: list[float] = field(default_factory=list)

    async def answer(self, connection: Connection, head: bytes) -> None:
        await connection.read_whole_body(head)
        now = time.monotonic()
        output = random.randrange(200, 600)
        amount = INPUT_TOKENS + output if self.unit == "tokens_per_minute" else 1
        while self.last_minute and self.last_minute[0][0] <= now - 60:
            self.last_minute.popleft()
        self.calls += 1
        if self.setting == "rate" and sum(each for _, each in self.last_minute) + amount > LIMITS[self.unit]:
            self.refused += 1
            await connection.send(_REFUSAL)
            return
        self.last_minute.append((now, amount))
        self.used += amount
        await connection.send(OPENING + chunk(frame({"content": "word" * (output // 2)})))
        await asyncio.sleep(ANSWER_S)
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": output}
        await connection.send(chunk(frame({}, "stop", usage=usage) + b"data: [DONE]\n\n") + LAST_CHUNK)

    def start(self, stack: contextlib.ExitStack) -> None:
        self.sites = [stack.enter_context(scratch_site()) for _ in range(2 if self.on_redis else 1)]
        first = self.sites[0]
        more: dict[str, Any] = {"store": stack.enter_context(redis_server(first))} if self.on_redis else {"workers": 2}
        limit = {self.setting: {self.unit: LIMITS[self.unit]}}
        clients = {"flood": {"priority": -1}, "trickle": {}} if self.setting == "rate" else {"flood": limit}
        model = limit if self.setting == "rate" else {}
        for site in self.sites:
            stack.enter_context(rawproxy_at(site, config_for(site, first, clients, model, **more)))

    async def run(self, seconds: float) -> None:
        async with upstream(self.sites[0], self.answer):
            callers = [self._flood(self.sites[number % len(self.sites)]) for number in range(FLOODERS)]
            if self.setting == "rate":
                callers.append(self._trickle())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*callers), seconds)

    async def _flood(self, site: Site) -> None:
        while True:
            if await _ask(site, "flood") != 200:
                await asyncio.sleep(0.25)

    async def _trickle(self) -> None:
        while True:
            await asyncio.sleep(TRICKLE_EVERY_S)
            began = time.monotonic()
            is_served = await _ask(self.sites[0], "trickle") == 200
            self.trickle_waits.append(time.monotonic() - began - ANSWER_S if is_served else float("inf"))

    def judge(self, minutes: int) -> tuple[str, Sequence[str]]:
        name = f"{self.setting}.{self.unit} {'on Redis' if self.on_redis else 'with two workers'}"
        share = self.used / (LIMITS[self.unit] * minutes)
        if self.setting == "quota":
            return f"{name}: {share:.0%} of it used", [] if 0.9 <= share <= 1.1 else [f"{name} is off by over 10%"]
        longest_s = max(self.trickle_waits)
        summary = (
            f"{name}: {share:.0%} used, {self.refused} of {self.calls} refused, the trickle waited {longest_s:.1f} s"
        )
        is_sound = share >= 0.85 and self.refused < 0.01 * self.calls and longest_s < 10
        return summary, [] if is_sound else [f"{name} missed its target"]


async def _ask(site: Site, client: str) -> int:
    connection = await connect(site)
    try:
        return status_of(await call(connection, client, prompt=PROMPT))
    finally:
        connection.abort()


def check(minutes: int) -> Finding:
    limits = ("rate", "requests_per_minute"), ("rate", "tokens_per_minute"), ("quota", "tokens_per_minute")
    cases = [Case(setting, unit, on_redis) for setting, unit in limits for on_redis in (False, True)]

    async def load() -> None:
        # The run ends just before another minute's allowance would open.
        await asyncio.gather(*(case.run(minutes * 60 - 2) for case in cases))

    with contextlib.ExitStack() as stack:
        for case in cases:
            case.start(stack)
        run_load(load())
    judged = [case.judge(minutes) for case in cases]
    return Finding("; ".join(summary for summary, _ in judged), [fault for _, faults in judged for fault in faults])
