"""Measures the share of real vendors' deltas that take the fast path, when fed one frame at a time."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench.answers import APIS
from bench.results import Finding
from bench.script import request_body
from bench.tools import BenchError
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.events import Delta, Event
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream.reader import Reader

OWN_API = {"openai": "chat", "anthropic": "messages", "responses": "responses"}
MAX_EVENT = 1 << 24
# Each stream is read this often before it is counted, since a frame's pattern is compiled only when its shape is seen
# again.
WARM_UPS = 2


def _reader(api: str, dialect: str) -> Reader:
    call = ENDPOINTS[APIS[api].path].parse(request_body(api).encode(), {})
    outbound = call.prepare({dialect: Profile(ErrorTable())}, "m", frozenset(), False)
    assert outbound.decoder
    return Reader(outbound.decoder, ErrorTable(), outbound.same_dialect, MAX_EVENT)


def _streams(folder: Path) -> Iterator[tuple[str, str, list[bytes]]]:
    """Yields the name, dialect and frames of each recorded stream."""
    for body in sorted(folder.rglob("*.body")):
        about = json.loads(body.with_suffix(".json").read_bytes())
        if about["stream"] and about["status"] == 200:
            ending = rb"\n" if about["dialect"] == "ollama" else rb"\r?\n\r?\n"
            yield body.stem, about["dialect"], re.findall(rb"(?s).*?%b|.+" % ending, body.read_bytes())


def _deltas(events: list[Event]) -> list[Delta]:
    return [event for event in events if isinstance(event, Delta)]


def _text(events: list[Event]) -> str:
    return "".join(delta.text for delta in _deltas(events))


def _count(frames: list[bytes], dialect: str, api: str) -> Counter[str]:
    """Returns counts of a stream's frames that hold a delta.

    "all" counts every such frame, "opening" those that open a block, and "fast" those that the fast path read. "wrong"
    counts the frames on which the fast path and the full parse differ.
    """
    reader = _reader(api, dialect)
    plain = _reader(api, dialect)
    unified = _reader("stream", dialect)
    counts: Counter[str] = Counter()
    blocks = set()
    for frame in frames:
        before = reader.fast_frames
        counts["wrong"] += _text(reader.feed(frame)) != _text(plain.parse(frame))
        # A relaying reader may pass a frame's text unread, so we find the deltas with one that translates.
        if deltas := _deltas(unified.parse(frame)):
            block = deltas[-1].channel, deltas[-1].block
            counts.update(all=1, opening=block not in blocks, fast=reader.fast_frames > before)
            blocks.add(block)
    return counts


def check(folder: Path) -> Finding:
    totals: dict[str, Counter[str]] = {"translated": Counter(), "relayed": Counter()}
    streams = list(_streams(folder))
    faults = []
    for name, dialect, frames in streams:
        for way, api in zip(totals, filter(None, ("stream", OWN_API.get(dialect))), strict=False):
            *_, counts = (_count(frames, dialect, api) for _ in range(WARM_UPS + 1))
            totals[way] += counts
            print(
                f"{name:50} {way:10} {counts['fast']:5} of {counts['all']}, {counts['opening']} opening",
                file=sys.stderr,
            )
            if counts["wrong"]:
                faults.append(f"{name}, {way}: the fast path's text is not the plain path's")
    shares = [
        f"{way}, {counts['fast'] / counts['all']:.0%} of {counts['all']:,}, "
        f"or {counts['fast'] / (counts['all'] - counts['opening']):.0%} without each block's first"
        for way, counts in totals.items()
        if counts["all"] > counts["opening"]
    ]
    if not shares:
        raise BenchError(f"{folder} holds no recorded stream with text")
    what = f"Deltas of text, reasoning and arguments on the fast path, in {len(streams)} recorded streams"
    return Finding(f"{what}: {'; '.join(shares)}", faults)
