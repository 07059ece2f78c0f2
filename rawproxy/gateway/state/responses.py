"""One client's stored responses. These are the translated ones, which no vendor holds.

Every key starts with a digest of the client's name, so no request can reach another client's entries.
`llm/formats/responses/stored.py` says how a response is laid out.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rawproxy.config.schema import MIB, Config
from rawproxy.gateway.state.shared import SharedState
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.formats.responses import stored
from rawproxy.llm.formats.responses.stored import StoredResponse
from rawproxy.quota.store.base import StoreError
from rawproxy.quota.store.shelves import ENTRY_OVERHEAD_BYTES, Shelf

MAX_QUOTED_ID_CHARS = 80


class Loaded(NamedTuple):
    """A stored response, with its lists of keys written out."""

    key: str
    response: StoredResponse
    item_keys: list[str]  # The keys of all the conversation's items, in order.
    earlier_keys: list[str]

    @property
    def input_keys(self) -> list[str]:
        return self.item_keys[: len(self.item_keys) - self.response.output_count]

    @property
    def output_keys(self) -> list[str]:
        return self.item_keys[len(self.item_keys) - self.response.output_count :]

    @property
    def chain_keys(self) -> list[str]:
        """The keys, other than items', that a response which continues this one is to keep alive."""
        return list(dict.fromkeys([*self.earlier_keys, self.key, *self.response.own_keys]))

    @property
    def part_keys(self) -> list[str]:
        """The keys of the entries that were stored for this response, other than its main one."""
        pages = filter(stored.is_page, [*self.response.items, *self.response.earlier])
        return list(dict.fromkeys([*self.response.own_keys, *pages, *self.item_keys]))


def not_found(stored_id: str) -> str:
    """Returns the message for an unknown id. It is the same for another client's id, so that nothing leaks."""
    return f"{stored_id[:MAX_QUOTED_ID_CHARS]!r} was not found for this client"


def not_stored(config: Config, stored_id: str, field: str | None = None) -> Refused:
    """Returns the error for an id of ours, which names the settings that could have kept it."""
    if config.responses.keep is None:
        return Refused(Code.NOT_FOUND, f"{not_found(stored_id)}: responses.keep is off", field)
    message = (
        f"{not_found(stored_id)}. A response is stored for {config.responses.keep:g} s after its last use "
        f"(responses.keep), or until its room is needed (limits.responses, {config.limits.responses / MIB:g} MiB)"
    )
    if not config.responses.shared:
        message += ", and only by the running instance that made it (responses.shared)"
    return Refused(Code.NOT_FOUND, message, field)


class StoredResponses:
    """One client's stored responses. Its methods raise Refused if the store or the main process is not answering."""

    def __init__(self, state: SharedState, config: Config, client: str) -> None:
        self.is_shared = config.responses.shared
        self.shelves = state.widest if config.responses.shared else state.in_instance
        self._shelf = Shelf("responses", config.responses.keep or 0, config.limits.responses)
        self._config = config
        self.client = client
        self._prefix = hashlib.sha256(client.encode()).hexdigest()[:16]

    def key_of(self, response_id: str) -> str:
        """Returns a key that stands for this client and this id together."""
        return self._prefix + stored.response_key(response_id)

    async def has(self, response_id: str) -> bool:
        return bool(await self._get([stored.response_key(response_id)]))

    async def load(self, response_id: str, field: str | None = None) -> Loaded:
        """Finds a response, and restarts the expiry of its whole conversation. Raises Refused if it is not there."""
        key = stored.response_key(response_id)
        response = stored.decode_response((await self.need([key], response_id, field))[key])
        pages = await self.need(filter(stored.is_page, [*response.items, *response.earlier]), response_id, field)
        loaded = Loaded(key, response, stored.unpaged(response.items, pages), stored.unpaged(response.earlier, pages))
        await self.renew([*loaded.chain_keys, *loaded.item_keys])
        return loaded

    async def items_by_id(self, item_ids: Sequence[str]) -> dict[str, bytes]:
        """Finds the items that a request refers to, and restarts their expiry. Raises Refused if one is not there."""
        aliases = await self._get(stored.alias_key(item_id) for item_id in item_ids)
        keys = {
            item_id: stored.key_in_listed_id(item_id) or aliases.get(stored.alias_key(item_id), b"").decode()
            for item_id in item_ids
        }
        items = await self._get(filter(None, keys.values()))
        for item_id, key in keys.items():
            if key not in items:
                raise not_stored(self._config, item_id, "input")
        return {item_id: items[key] for item_id, key in keys.items()}

    async def need(self, keys: Iterable[str], response_id: str, field: str | None = None) -> dict[str, bytes]:
        """Returns parts of a response. Raises Refused if one is gone, since half a conversation would mislead."""
        wanted = dict.fromkeys(keys)
        found = await self._get(wanted)
        if len(found) < len(wanted):
            raise not_stored(self._config, response_id, field)
        return found

    async def put(self, entries: Mapping[str, bytes]) -> None:
        """Stores the entries, unless they exceed the whole limit. They would then only evict everything else."""
        if sum(len(value) + ENTRY_OVERHEAD_BYTES for value in entries.values()) <= self._shelf.max_bytes:
            with refusing():
                await self.shelves.put(
                    self._shelf, self.client, dict(zip(self._own(entries), entries.values(), strict=True))
                )

    async def renew(self, keys: Iterable[str]) -> None:
        with refusing():
            await self.shelves.renew(self._shelf, self._own(keys))

    async def delete(self, loaded: Loaded) -> None:
        """Deletes a response. If two requests do so at once, only one releases the entries that it shares."""
        if await self.release([loaded.key]):
            await self.release(loaded.part_keys)

    async def release(self, keys: Iterable[str]) -> int:
        """Deletes these entries, except those that another response holds too. Returns how many it deleted."""
        with refusing():
            return await self.shelves.release(self._shelf, self._own(keys))

    async def _get(self, keys: Iterable[str]) -> dict[str, bytes]:
        unique = list(dict.fromkeys(keys)) if self._shelf.keep_s else []
        with refusing():
            values = await self.shelves.get(self._shelf, self._own(unique), renew=True)
        return {key: value for key, value in zip(unique, values, strict=True) if value is not None}

    def _own(self, keys: Iterable[str]) -> list[str]:
        return [self._prefix + key for key in keys]


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turns a StoreError into a refusal for the client."""
    try:
        yield
    except StoreError as error:
        raise Refused(Code.OVERLOADED, f"stored responses cannot be reached: {error}", retry_after_s=1) from None
