"""Carries messages between instances, through Redis's publish and subscribe. Redis stores none of them."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rawproxy.gateway.state.peers import Message
from rawproxy.quota.store.base import StoreError
from rawproxy.quota.store.redis import TIMEOUT_S
from rawproxy.quota.store.redis_hashes import errors
from rawproxy.quota.store.redis_shelves import V3

RESUBSCRIBE_S = 0.25
PING_S = 5
MAX_PUBLISHING = 8  # The most messages that are published at once, since each takes a connection.

_INBOX = V3 + "inbox:"
_decode = msgspec.msgpack.Decoder(Message).decode


class RedisLink:
    """A link to other instances. It connects only once `listen` is called, so it costs nothing if unused."""

    def __init__(self, url: str, address: str, receive: Callable[[Message], None]) -> None:
        self._redis: Any = redis.asyncio.Redis.from_url(
            url, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S, retry=Retry(NoBackoff(), 0)
        )
        self._inbox = _INBOX + address
        self._receive = receive
        self._subscribed = asyncio.Event()
        self._publishing = asyncio.Semaphore(MAX_PUBLISHING)
        self._listener: asyncio.Task[None] | None = None

    def listen(self) -> None:
        if self._listener is None:
            self._listener = asyncio.create_task(self._stay_subscribed())

    async def deliver(self, message: Message) -> bool:
        self.listen()
        try:
            # We wait until we are subscribed, since a reply that came before then would be lost.
            await asyncio.wait_for(self._subscribed.wait(), TIMEOUT_S)
        except TimeoutError:
            raise StoreError("Redis: no subscription") from None
        async with self._publishing:
            with errors():
                return bool(await self._redis.publish(_INBOX + message.receiver, msgspec.msgpack.encode(message)))

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.wait([self._listener], timeout=TIMEOUT_S)
        await self._redis.connection_pool.disconnect()

    async def _stay_subscribed(self) -> None:
        while True:
            with contextlib.suppress(StoreError), errors():
                async with self._redis.pubsub() as subscription:
                    await subscription.subscribe(self._inbox)
                    await self._read(subscription)
            self._subscribed.clear()
            await asyncio.sleep(RESUBSCRIBE_S)

    async def _read(self, subscription: Any) -> None:
        """Passes on each message that comes, until the connection fails to answer a ping."""
        was_pinged = False
        while True:
            received = await subscription.get_message(timeout=PING_S)
            if received is None and was_pinged:
                return
            was_pinged = received is None
            if received is None:
                await subscription.ping()
            elif received["type"] == "subscribe":
                self._subscribed.set()
            elif received["type"] == "message":
                self._receive(_decode(received["data"]))
