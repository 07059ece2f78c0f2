"""Corrects what a background response was charged, once its usage is seen.

Such a response is charged its reservation when it is created, since the client may never fetch it through us. That
charge is filed under the response's id, where any process that later relays the finished response can find it.
"""

import asyncio
import contextlib
import hashlib

import msgspec

from rawproxy.config.schema import MIB
from rawproxy.gateway.gateway import Gateway
from rawproxy.llm.endpoints.answers import usage_of
from rawproxy.llm.events import Usage
from rawproxy.llm.jsonio import dig, outline
from rawproxy.quota.accounts import LATE_DAYS
from rawproxy.quota.bill import Provisional
from rawproxy.quota.spent import DAY_S
from rawproxy.quota.store.base import StoreError
from rawproxy.quota.store.shelves import Shelf

CHARGES = Shelf("charges", LATE_DAYS * DAY_S, 16 * MIB)
MAX_VALUES = 250_000  # If a response has more JSON values than this, only its small members are parsed.

_decode = msgspec.msgpack.Decoder(Provisional).decode


def note_charge(gateway: Gateway, response_id: str, charge: Provisional) -> None:
    entries = {_key(response_id): msgspec.msgpack.encode(charge)}
    gateway.state.start(gateway.state.widest.put(CHARGES, charge.client, entries))


async def correct_charge(gateway: Gateway, response_id: str, document: bytes) -> None:
    """Corrects a background response's charge from `document`, which is the response or an event that holds it.

    If the store is down, nothing is done, and a later fetch of the response can make the correction.
    """
    if b'"input_tokens"' not in document:
        return
    shelves = gateway.state.widest
    keys = [_key(response_id)]
    with contextlib.suppress(StoreError):
        (noted,) = await shelves.get(CHARGES, keys)
        if noted and (usage := await gateway.work.run(len(document), _final_usage, document)):
            # The correction is shielded from the client's leaving, which could otherwise remove the note and correct
            # nothing.
            await asyncio.shield(gateway.state.start(_correct_once(gateway, keys, _decode(noted), usage)))


async def _correct_once(gateway: Gateway, keys: list[str], charge: Provisional, usage: Usage) -> None:
    """Corrects the charge if this process is the one that removes its note, so that no two processes do."""
    if await gateway.state.widest.release(CHARGES, keys):
        gateway.ledger.correct(charge, usage)


def _final_usage(document: bytes) -> Usage | None:
    try:
        parsed = outline(document, MAX_VALUES)
    except ValueError:
        return None
    response = dig(parsed, ("response",)) or parsed
    usage = usage_of(response)
    return usage if usage and usage.input and dig(response, ("status",)) not in ("queued", "in_progress") else None


def _key(response_id: str) -> str:
    return hashlib.sha256(response_id.encode(errors="replace")).hexdigest()[:24]
