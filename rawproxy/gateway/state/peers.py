"""Questions from one process to another, and their replies.

A browser may reconnect to a process that does not have its answer, which then asks the one that has. Within an
instance a message goes through the main process, and between instances through Redis. Messages can be lost, so every
question has a timeout.
"""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

MAIN_PROCESS = "main"

log = logging.getLogger("rawproxy")


class PeerGone(Exception):
    """No process listens at that address."""


class Message(Struct, array_like=True):
    kind: Literal["question", "reply", "undeliverable"]
    sender: str
    receiver: str
    number: int  # The asker chooses this number, and the reply repeats it.
    body: Any

    def reply(self, body: Any) -> "Message":
        return Message("reply", self.receiver, self.sender, self.number, body)

    def bounce(self) -> "Message":
        """Returns a message that tells the sender that the receiver does not exist."""
        return Message("undeliverable", self.receiver, self.sender, self.number, None)


class Link(Protocol):
    async def deliver(self, message: Message) -> bool:
        """Returns False if the receiver is known not to exist. Raises StoreError if the link itself is down."""


def address_of(instance: str, pid: int) -> str:
    return f"{instance}/{pid}"


class Peers:
    def __init__(self, instance: str) -> None:
        self.address = address_of(instance, os.getpid())
        self.workers_link: Link | None = None  # The link to other workers, if there are several.
        self.instances_link: Link | None = None  # The link to other instances, if the store is Redis.
        # A question begins with its topic. The replier for that topic is given the rest of it.
        self.repliers: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        self._instance = instance
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._replying: set[asyncio.Task[None]] = set()

    def is_in_this_instance(self, address: str) -> bool:
        return address.partition("/")[0] in (self._instance, MAIN_PROCESS)

    async def ask(self, receiver: str, question: Any, timeout_s: float) -> Any:
        """Returns the reply. Raises PeerGone, TimeoutError or StoreError."""
        number = next(self._numbers)
        reply = self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(timeout_s):
                await self._send(Message("question", self.address, receiver, number, question))
                return await reply
        finally:
            del self._awaited[number]

    def receive(self, message: Message) -> None:
        if message.kind == "question":
            task = asyncio.create_task(self._reply_to(message))
            self._replying.add(task)
            task.add_done_callback(self._replying.discard)
            return
        reply = self._awaited.get(message.number)
        if reply is None or reply.done():
            return
        if message.kind == "reply":
            reply.set_result(message.body)
        else:
            reply.set_exception(PeerGone())

    async def finish_replies(self, timeout_s: float) -> None:
        if self._replying:
            await asyncio.wait(self._replying, timeout=timeout_s)

    async def _reply_to(self, question: Message) -> None:
        try:
            topic, *rest = question.body
            reply = question.reply(await self.repliers[topic](rest))
        except Exception:
            log.exception("a question from another process could not be answered")
            return
        # The asker has a timeout, so nothing more need be done for a reply that cannot be sent.
        await asyncio.gather(self._send(reply), return_exceptions=True)

    async def _send(self, message: Message) -> None:
        link = self.workers_link if self.is_in_this_instance(message.receiver) else self.instances_link
        if link is None or not await link.deliver(message):
            raise PeerGone
