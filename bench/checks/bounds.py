"""Checks that the largest legal requests, answers and reloads neither use too much memory nor delay streams."""

import asyncio
import contextlib
import json
import os
import resource
import signal
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from bench.checks import wire
from bench.checks.wire import Connection
from bench.peers import TOKEN, Site, rawproxy_config
from bench.processes import Meter
from bench.results import Finding, Run
from bench.run import drive, scratch_site
from bench.scenarios import Scenario

MIB = 1024 * 1024
ALLOWED_MIB = 768
ALLOWED_MS = 50
ADDRESS_SPACE = 3 * 1000**3
VENDOR_DELAY_S = 2.0
# These streams are too slow for their tokens to be merged, so any delay is due to the case.
PACED = Scenario("paced", "", streams=10, rate=10, seconds=5)
SHORT_ANSWER = wire.OPENING + wire.chunk(wire.frame({"content": "Hi"})) + wire.ENDING


def _json(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False).encode(errors="backslashreplace")


def _messages(contents: list[str], **more: Any) -> bytes:
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return _json({"model": "large", "max_tokens": 9, "stream": True, "messages": messages, **more})


def _tools() -> bytes:
    schema = {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(100)}}
    return _messages(["Hi"], tools=[{"name": f"t{at}", "input_schema": schema} for at in range(500)])


def _document(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def _repeated(item: bytes, mib: int) -> bytes:
    return b"[%b]" % b",".join([item] * (mib * MIB // (len(item) + 1)))


def _event(data: bytes) -> bytes:
    return wire.OPENING + wire.chunk(wire.frame({"content": "Hi"}) + data) + wire.ENDING


def _whole() -> bytes:
    return _messages(["Hi"], stream=False)


@dataclass(frozen=True)
class Case:
    count: int = 1
    path: str = "/v1/messages"  # The mock vendor speaks chat, so a request to this default path is translated.
    body: Callable[[], bytes] = lambda: _messages(["Hi"])
    answer: Callable[[], bytes] = lambda: SHORT_ANSWER
    reads: bool = True  # Whether the clients read the response.
    clients: int = 0  # The number of clients in a config that is reloaded.


CHAT = "/v1/chat/completions"
LOGPROB = b'{"token":"a","logprob":-0.25,"bytes":[97],"top_logprobs":[]}'
CASES = {
    "1 MiB prompts": Case(200, body=lambda: _messages(["😀" + "a" * MIB])),
    "10 MiB prompts": Case(200, body=lambda: _messages(["😀" + "a" * 10 * MIB])),
    "10 MiB prompts, relayed": Case(200, CHAT, lambda: _messages(["😀" + "a" * 10 * MIB])),
    "a 31 MiB prompt": Case(body=lambda: _messages(["😀" + "a" * 31 * MIB])),
    "tool schemas": Case(200, body=_tools),
    "unread embeddings": Case(
        200,
        "/v1/embeddings",
        lambda: b'{"model":"large","input":"Hi"}',
        lambda: _document(b'{"data":%b}' % _repeated(b"-0.0123456789", 10)),
        reads=False,
    ),
    "5,000 messages": Case(body=lambda: _messages(["Hi"] * 5_000)),
    "50,000 messages": Case(body=lambda: _messages(["Hi"] * 50_000)),
    "80,000 messages": Case(body=lambda: _messages(["Hi"] * 79_999 + ["\ud83d"])),
    "200 x 2,000 messages": Case(200, body=lambda: _messages(["Hi"] * 2_000)),
    "200 x 500 messages": Case(200, body=lambda: _messages(["Hi"] * 500)),
    "16 x 50,000 messages": Case(16, body=lambda: _messages(["Hi"] * 50_000)),
    "an answer of []": Case(1, CHAT, _whole, lambda: _document(b'{"choices":%b}' % _repeated(b"[]", 30))),
    "logprobs": Case(1, CHAT, _whole, lambda: _document(b'{"choices":[{"logprobs":%b}]}' % _repeated(LOGPROB, 30))),
    "an event of text": Case(answer=lambda: _event(wire.frame({"content": "😀" + "a" * 15 * MIB}))),
    "an event of an image": Case(1, CHAT, answer=lambda: _event(wire.frame({"images": ["a" * 15 * MIB]}))),
    "an event of []": Case(1, CHAT, answer=lambda: _event(b'data: {"x":%b}\n\n' % _repeated(b"[]", 15))),
    "unread events": Case(200, CHAT, answer=lambda: _event(wire.frame({"images": ["a" * 10 * MIB]})), reads=False),
    "a reload of 1,000 clients": Case(0, clients=1_000),
    "a reload of 5,000 clients": Case(0, clients=5_000),
}


async def _pour(connection: Connection, data: bytes) -> None:
    """Sends the data in slices, so that 200 connections share one copy of it."""
    for at in range(0, len(data), wire.READ_BYTES):
        await connection.send(data[at : at + wire.READ_BYTES])


async def _load(site: Site, vendor: Site, proxy: Meter, case: Case) -> tuple[Run, Counter[str]]:
    body = case.body()
    answer = case.answer()
    statuses = Counter[str]()

    async def respond(connection: Connection, head: bytes) -> None:
        async for _ in connection.read_body(head):
            pass
        await asyncio.sleep(VENDOR_DELAY_S if case.count > 1 and case.reads else 0)
        await _pour(connection, answer)

    async def ask() -> None:
        client = await wire.connect(site)
        try:
            with contextlib.suppress(*wire.GONE):  # A refusal may come in mid-upload.
                await client.send(wire.request_head("POST", case.path, len(body), f"x-api-key: {TOKEN}\r\n"))
                await _pour(client, body)
            if not case.reads:
                await asyncio.sleep(PACED.seconds)
                return
            head = await client.read_head()
            async for _ in client.read_body(head):
                pass
            statuses[head[9:12].decode()] += 1
        except wire.GONE:
            statuses["cut"] += 1
        finally:
            client.abort()

    async with wire.upstream(vendor, respond):
        paced = asyncio.create_task(asyncio.to_thread(drive, PACED, site, proxy))
        await asyncio.sleep(1.5)  # The rig starts to measure after 1 s.
        if case.clients:
            os.kill(proxy.root, signal.SIGHUP)
        async with asyncio.timeout(120):
            await asyncio.gather(*(ask() for _ in range(case.count)))
        return await paced, statuses


def _config(site: Site, vendor: Site, clients: int) -> dict[str, Any]:
    config = rawproxy_config(site)
    config["providers"]["large"] = rawproxy_config(vendor)["providers"]["rig"]
    config["routes"].append({"model": "large", "to": "large"})
    others = {f"c{at}": {"token": os.urandom(16).hex(), "quota": {"streams": 9}} for at in range(clients)}
    return config | {"clients": {"rig": {"token": TOKEN}} | others, "admin": f"127.0.0.1:{site.admin_port}"}


def _measure(case: Case) -> tuple[float, float, Counter[str], bool]:
    """Runs one case beside some paced streams.

    Returns those streams' longest delay, the peak MiB of the proxy and its children, the statuses, and whether every
    stream was whole.
    """
    with (
        scratch_site() as site,
        scratch_site() as vendor,
        wire.rawproxy_at(site, _config(site, vendor, case.clients)) as proxy,
    ):
        resource.prlimit(proxy.root, resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
        run, statuses = wire.run_load(_load(site, vendor, proxy, case))
        return run.figures.get("delay_max_ms", float("inf")), proxy.peak_kib() / 1024, statuses, run.sound


def check(only: Collection[str] = ()) -> Finding:
    alone = _measure(Case(0))[0]
    rows = []
    faults = []
    for name, case in CASES.items():
        if only and not any(word in name for word in only):
            continue
        delay, mib, statuses, sound = _measure(case)
        rows.append((delay - alone, mib, name))
        print(f"{name}: {delay - alone:+.0f} ms, {mib:.0f} MiB, {dict(statuses)}", flush=True)
        if not sound or statuses.keys() - {"200", "503"} or (statuses and not statuses["200"]):
            faults.append(f"{name}: a paced stream was cut, or the answers were {dict(statuses)}")
        if mib > ALLOWED_MIB or delay - alone > ALLOWED_MS:
            faults.append(f"{name}: {mib:.0f} MiB, and paced streams waited {delay - alone:.0f} ms longer")
    slowest = max(rows)
    largest = max(rows, key=lambda row: row[1])
    return Finding(
        f"In {len(rows)} cases, paced streams waited at most {slowest[0]:.0f} ms longer ({slowest[2]}), "
        f"and memory peaked at {largest[1]:.0f} MiB ({largest[2]})",
        faults,
    )
