"""The hub, in the main process, holds the shelves that the workers share and passes messages between workers.

Each worker has a separate socket to the hub, so that a large stored response never delays a report or an order.
"""

import asyncio
from collections.abc import Callable

from rawproxy.gateway.state.peers import MAIN_PROCESS, Message, address_of
from rawproxy.gateway.state.shelves import ShelfKeeper
from rawproxy.net.listener import Socket
from rawproxy.process.workers.channel import Channel
from rawproxy.quota.store.base import StoreError


class Hub:
    def __init__(self, instance: str) -> None:
        self._instance = instance
        self._keeper = ShelfKeeper()
        self._channels: dict[str, Channel] = {}  # The key is the worker's address.

    async def serve(self, pid: int, sock: Socket) -> None:
        """Handles one worker's messages, until that worker ends."""
        address = address_of(self._instance, pid)
        channel = self._channels[address] = await Channel.open(sock)
        try:
            async for message in channel.messages(Message):
                await self._handle(message, channel)
        finally:
            del self._channels[address]
            await channel.close(0)

    async def _handle(self, message: Message, sender: Channel) -> None:
        if message.receiver == MAIN_PROCESS:
            await sender.send_when_ready(message.reply(self._keeper.call(*message.body)))
        elif receiver := self._channels.get(message.receiver):
            # The message is dropped if the receiver is far behind, so that a stuck worker cannot hold up the sender.
            receiver.send(message)
        elif message.kind == "question":
            sender.send(message.bounce())


class HubLink:
    """A worker's end of its socket to the hub."""

    def __init__(self, channel: Channel, receive: Callable[[Message], None]) -> None:
        self._channel = channel
        self._reading = asyncio.create_task(self._read(receive))

    async def deliver(self, message: Message) -> bool:
        if not await self._channel.send_when_ready(message):
            raise StoreError("the main process has gone")
        return True

    async def _read(self, receive: Callable[[Message], None]) -> None:
        async for message in self._channel.messages(Message):
            receive(message)
