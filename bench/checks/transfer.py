"""Checks the memory that a large download and upload take on a path route, when the receiver reads slowly."""

import asyncio
import random
import time
import zlib

from bench.checks import wire
from bench.checks.wire import Connection
from bench.peers import Site
from bench.processes import Meter
from bench.results import Finding
from bench.run import scratch_site

MIB = 1 << 20
ALLOWED_MIB = 8
READ_MIB_PER_SECOND = 100
PAUSE_SECONDS = 1  # The wait before the first read. It lets a sender fill any buffer that has no bound.
BLOCK = random.Random(0).randbytes(MIB - 8)


async def _pour(connection: Connection, mib: int) -> int:
    """Sends numbered blocks as fast as they are taken, and returns their checksum."""
    checksum = 0
    for index in range(mib):
        block = index.to_bytes(8) + BLOCK
        checksum = zlib.crc32(block, checksum)
        await connection.send(block)
    return checksum


async def _sip(connection: Connection, head: bytes) -> int:
    await asyncio.sleep(PAUSE_SECONDS)
    began = time.monotonic()
    length = 0
    checksum = 0
    async for piece in connection.read_body(head):
        length += len(piece)
        checksum = zlib.crc32(piece, checksum)
        await asyncio.sleep(began + length / MIB / READ_MIB_PER_SECOND - time.monotonic())
    return checksum


async def _transfer(site: Site, mib: int, upload: bool) -> bool:
    """Uploads or downloads `mib` MiB through the proxy, and returns whether it arrived intact."""
    upstream_checksum = asyncio.get_running_loop().create_future()

    async def answer(connection: Connection, head: bytes) -> None:
        if upload:
            upstream_checksum.set_result(await _sip(connection, head))
            await connection.send(b"HTTP/1.1 204 No Content\r\n\r\n")
        else:
            await connection.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (mib * MIB))
            upstream_checksum.set_result(await _pour(connection, mib))

    async with wire.upstream(site, answer):
        client = await wire.connect(site)
        try:
            async with asyncio.timeout(30 + mib / 5):
                await client.send(wire.request_head("POST", "/app/file", mib * MIB if upload else 0))
                sent = await _pour(client, mib) if upload else None
                if not (head := await client.read_head()).startswith(b"HTTP/1.1 2"):
                    return False
                return bool((sent if upload else await _sip(client, head)) == await upstream_checksum)
        except wire.GONE:
            return False
        finally:
            client.abort()


def _added_mib(site: Site, proxy: Meter, mib: int, upload: bool) -> tuple[float, bool]:
    proxy.reset_peak()
    before = proxy.resident_kib()
    intact = wire.run_load(_transfer(site, mib, upload))
    return max(proxy.peak_kib() - before, 0) / 1024, intact


def check(mib: int) -> Finding:
    figures = []
    faults = []
    for tls in (False, True):
        for upload in (False, True):
            name = ("upload" if upload else "download") + (" over TLS" if tls else "")
            with scratch_site(tls) as site, wire.rawproxy_at(site) as proxy:
                added, intact = _added_mib(site, proxy, mib, upload)
            figures.append(f"{added:.1f} ({name})")
            if not intact:
                faults.append(f"the {name} did not arrive intact")
            if added >= ALLOWED_MIB:
                faults.append(f"the {name} added {added:.1f} MiB")
    return Finding(f"MiB added by {mib:,} MiB through a slow peer: {', '.join(figures)}", faults)
