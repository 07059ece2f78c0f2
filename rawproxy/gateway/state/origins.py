"""The origins of relayed responses: whose each one is, and which vendor's account holds it.

An origin is filed under the digest of a response's id, and of each of its items' ids. It holds no prompt and no key.
"""

import hashlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from rawproxy.config.schema import MIB
from rawproxy.gateway.state.shared import SharedState
from rawproxy.quota.store.shelves import Shelf
from rawproxy.routing.account import Account

KEEP_S = 30 * 86_400  # OpenAI keeps a response for this long.
# An origin takes about 400 bytes, so these sizes keep the latest 40,000 or so in memory, and 16 times as many in the
# store.
IN_INSTANCE = Shelf("origins", KEEP_S, 16 * MIB)
IN_STORE = Shelf("origins", KEEP_S, 256 * MIB)


class ResponseOrigin(Struct, frozen=True, array_like=True):
    """Whose a response is, and where it lies. The fields are stored by position, so add new ones only at the end."""

    client: str  # The name is empty where the gateway has no clients.
    account: Account


_decode = msgspec.msgpack.Decoder(ResponseOrigin).decode


async def note_origin(state: SharedState, ids: Sequence[str], origin: ResponseOrigin) -> None:
    """Records the origin of these ids. If it raises StoreError, the origin is still known within this instance."""
    entries = dict.fromkeys(map(_key, ids), msgspec.msgpack.encode(origin))
    await state.in_instance.put(IN_INSTANCE, origin.client, entries)
    if state.in_store is not None:
        await state.in_store.put(IN_STORE, origin.client, entries)


async def find_origins(state: SharedState, ids: Sequence[str]) -> dict[str, ResponseOrigin]:
    """Returns the origins of those ids that have one. Raises StoreError."""
    found: dict[str, ResponseOrigin] = {}
    for shelves, shelf in (state.in_instance, IN_INSTANCE), (state.in_store, IN_STORE):
        missing = [each for each in ids if each not in found]
        if shelves is not None and missing:
            values = await shelves.get(shelf, list(map(_key, missing)))
            found |= {each: _decode(value) for each, value in zip(missing, values, strict=True) if value}
    return found


def _key(vendor_id: str) -> str:
    return hashlib.sha256(vendor_id.encode(errors="replace")).hexdigest()[:24]
