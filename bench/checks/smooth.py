"""Measures what a reader sees when a vendor sends its text in lumps, with `flush.mode` at `off` and `smooth`."""

import asyncio
import itertools
import json
import time
from typing import NamedTuple

from bench.answers import APIS, read_answer
from bench.checks import wire
from bench.peers import Site, rawproxy_config
from bench.results import Finding
from bench.run import scratch_site

LUMPS = 5
LUMP_CHARS = 400
PAUSE_S = 0.9
SAMPLES = ("The quick brown fox. ", "敏捷的狐狸跳过懒狗，", "ภาษาไทยไม่เว้นวรรค", "😀🎉🚀")


class Seen(NamedTuple):
    first_ms: float  # The time from the vendor's first lump to the client's first text.
    longest_gap_ms: float
    largest_piece: int
    late_ms: float  # The time from the vendor's last lump to the client's last text.
    broken: bool


def _lump(sample: str) -> str:
    return (sample * LUMP_CHARS)[:LUMP_CHARS]


async def _watch(site: Site, sample: str, sent_at: list[float]) -> Seen:
    connection = await wire.connect(site)
    await connection.send(wire.chat_request(APIS["stream"].path, sample))
    times = []
    texts = []
    async for piece in connection.read_body(await connection.read_head()):
        if text := read_answer(piece, APIS["stream"])[0]:
            times.append(time.monotonic())
            texts.append(text)
    connection.abort()
    gap = max(later - earlier for earlier, later in itertools.pairwise(times))
    first = times[0] - sent_at[0]
    late = times[-1] - sent_at[-1]
    broken = "".join(texts) != _lump(sample) * LUMPS
    return Seen(first * 1000, gap * 1000, max(map(len, texts)), late * 1000, broken)


async def _worst_of_samples(site: Site) -> Seen:
    sent_at: dict[str, list[float]] = {sample: [] for sample in SAMPLES}

    async def answer(connection: wire.Connection, head: bytes) -> None:
        sample = json.loads(await connection.read_whole_body(head))["messages"][0]["content"]
        await connection.send(wire.OPENING)
        for _ in range(LUMPS):
            await asyncio.sleep(PAUSE_S)
            sent_at[sample].append(time.monotonic())
            await connection.send(wire.chunk(wire.frame({"content": _lump(sample)})))
        await connection.send(wire.ENDING)

    async with wire.upstream(site, answer):
        seen = await asyncio.gather(*(_watch(site, sample, sent_at[sample]) for sample in SAMPLES))
    return Seen(*map(max, zip(*seen, strict=True)))


def check() -> Finding:
    figures = []
    faults = []
    for mode in ("off", "smooth"):
        with (
            scratch_site() as site,
            wire.rawproxy_at(site, rawproxy_config(site) | {"defaults": {"flush": {"mode": mode}}}),
        ):
            seen = wire.run_load(_worst_of_samples(site))
        figures.append(
            f"With `{mode}`: first text after {seen.first_ms:.0f} ms, longest gap {seen.longest_gap_ms:.0f} ms, "
            f"largest piece {seen.largest_piece} characters, last text {seen.late_ms:.0f} ms late"
        )
        if seen.broken:
            faults.append(f"{mode}: the text is not what was sent")
    lumps = (
        f"{LUMPS} lumps of {LUMP_CHARS} characters, {PAUSE_S} s apart; the worst of English, Chinese, Thai and emoji"
    )
    return Finding(". ".join([lumps, *figures]), faults)
