"""Compares balancers on conversations that share one long system prompt, over simulated replicas."""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.peers import PEERS, Site, rawproxy_command, router_command
from bench.processes import Command, serving
from bench.replicas import CHARS_PER_TOKEN, FIRST_WORD, Replica
from bench.results import Finding
from bench.tools import BenchError, program

REPLICAS = 8
CONVERSATIONS = 400
TURNS = 5
PAUSE_S = 2.0  # The mean pause before each turn.
SYSTEM_TOKENS, OPENING_TOKENS, MESSAGE_TOKENS = 2000, 600, 150
PATIENCE_S = 60

Launch = Callable[[Site, Sequence[str]], Command]


@dataclass(frozen=True)
class Outcome:
    stayed: float  # The share of later turns that went to the same replica as the turn before.
    busiest: float  # The busiest replica's requests, divided by the mean.
    cached: float  # The share of all prompts' tokens that were cached.
    first_token_s: list[float]

    def __str__(self) -> str:
        mean = statistics.mean(self.first_token_s)
        tail = statistics.quantiles(self.first_token_s, n=100)[-1]
        return (
            f"{self.stayed:.1%} of turns stayed, busiest replica {self.busiest:.2f} of the mean, "
            f"{self.cached:.1%} of tokens cached, first token {mean * 1000:.0f} ms (p99 {tail * 1000:.0f})"
        )


def _nginx(site: Site, urls: Sequence[str]) -> Command:
    temporary = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in urls)
    config = f"""
    daemon off;
    pid nginx.pid;
    events {{ worker_connections 2048; }}
    http {{
        access_log off;
        {temporary}
        upstream fleet {{ least_conn; {servers} keepalive 64; }}
        server {{
            listen 127.0.0.1:{site.port};
            location / {{
                proxy_pass http://fleet;
                proxy_http_version 1.1;
                proxy_set_header Connection "";
                proxy_buffering off;
                client_body_buffer_size 256k;
            }}
        }}
    }}
    """
    return Command([program("nginx"), "-p", str(site.folder), "-e", "stderr", "-c", site.write("nginx.conf", config)])


def _rawproxy(site: Site, urls: Sequence[str]) -> Command:
    config = {
        "listen": f"127.0.0.1:{site.port}",
        "providers": {"rig": {"vendor": "vllm", "base_url": [f"{url}/v1" for url in urls]}},
        "routes": [{"model": "rig", "to": "rig", "balance": "affinity"}],
    }
    return rawproxy_command(config, site)


# For each router: its name among the peers, how it is started, and in how many processes.
BALANCERS: dict[str, tuple[str, Launch, int]] = {
    "nginx, least_conn": ("nginx", _nginx, 1),
    "vllm-router, cache_aware": ("vllm-router", partial(router_command, "vllm-router", policy="cache_aware"), 1),
    "smg, cache_aware": ("smg", partial(router_command, "smg", policy="cache_aware"), 1),
    "rawproxy, affinity": ("rawproxy", _rawproxy, 1),
    "two rawproxy processes": ("rawproxy", _rawproxy, 2),
}


def _text(start: str, tokens: int, rng: random.Random) -> str:
    return f"{start} {rng.randbytes(tokens * CHARS_PER_TOKEN // 2).hex()}"


async def _first_token_s(port: int, messages: list[dict[str, str]]) -> float:
    body = json.dumps({"model": "rig", "stream": True, "messages": messages}).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    started = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        await reader.readuntil(FIRST_WORD)
        waited_s = time.monotonic() - started
        await reader.readuntil(b"[DONE]")
    return waited_s


async def _converse(number: int, system: str, ports: Sequence[int]) -> list[float]:
    """Plays one conversation. It sends no session header, and each turn may go to any of the ports."""
    rng = random.Random(number)
    waits = []
    messages = [{"role": "system", "content": system}]
    for turn in range(TURNS):
        await asyncio.sleep(rng.uniform(0, 2 * PAUSE_S))
        question = _text(str(number), MESSAGE_TOKENS if turn else OPENING_TOKENS, rng)
        messages.append({"role": "user", "content": question})
        waits.append(await _first_token_s(ports[int(rng.random() * len(ports))], messages))
        messages.append({"role": "assistant", "content": _text("Certainly", MESSAGE_TOKENS, rng)})
    return waits


async def _measure(launch: Launch, processes: int) -> Outcome:
    replicas = [Replica() for _ in range(REPLICAS)]
    async with contextlib.AsyncExitStack() as stack:
        servers = [await asyncio.start_server(replica.serve, "127.0.0.1", 0) for replica in replicas]
        for server in servers:
            stack.callback(server.close)
        urls = [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]
        ports = []
        for _ in range(processes):
            site = Site.prepare(Path(stack.enter_context(tempfile.TemporaryDirectory())), tls=False)
            # The router is started from a thread, since it is not ready until the replicas on this loop have answered
            # it.
            await asyncio.to_thread(stack.enter_context, serving(launch(site, urls), site.port, site.folder / "log"))
            ports.append(site.port)
        system = _text("Be helpful.", SYSTEM_TOKENS, random.Random(-1))
        async with asyncio.timeout(PATIENCE_S):
            waits = await asyncio.gather(*(_converse(number, system, ports) for number in range(CONVERSATIONS)))
    where = {request: replica for replica in replicas for request in replica.served}
    stays = [where[number, size - 2] is replica for (number, size), replica in where.items() if size > 2]
    loads = [len(replica.served) for replica in replicas]
    cached = sum(each.cached_tokens for each in replicas) / sum(each.prompt_tokens for each in replicas)
    first_tokens = [wait for each in waits for wait in each]
    return Outcome(statistics.mean(stays), max(loads) / statistics.mean(loads), cached, first_tokens)


def check() -> Finding:
    lines: list[str] = []
    faults: list[str] = []
    for title, (peer, launch, processes) in BALANCERS.items():
        try:
            PEERS[peer].version()
            lines.append(f"{title}: {asyncio.run(_measure(launch, processes))}")
        except (BenchError, OSError, asyncio.IncompleteReadError) as error:
            (faults if peer == "rawproxy" else lines).append(f"{title}: not measured ({error!r})")
    setting = f"{CONVERSATIONS} conversations of {TURNS} turns over {REPLICAS} replicas"
    return Finding(f"{setting}. {'; '.join(lines)}", faults)
