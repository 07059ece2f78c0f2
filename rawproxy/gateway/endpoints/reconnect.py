"""What follows a ticket's first GET on a route with `reconnect`: further readers, the stop button and the transcript.

Each of them works at any process. One that does not own the answer asks the one that does.
"""

import asyncio
import contextlib
import os
import time
from urllib.parse import parse_qs

from rawproxy.gateway.endpoints.ticket_exchange import TicketExchange
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.state.kept_answer import POLL_S, KeptAnswer, Portion, TicketNote
from rawproxy.gateway.state.kept_answers import AnswerGone, KeptAnswers
from rawproxy.gateway.state.reader import FINAL_ID, BrowserReader
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.observe.record import OK
from rawproxy.wire.heads import Request

NO_STORE = ("Cache-Control", "no-store")

MAX_ID_DIGITS = 18
# We wait this long for a taken ticket's note to name its owner. If it does not, that process is assumed dead.
OWNER_NOTE_WAIT_S = 2.0
FIRST_LOOK_S = 0.02
LATEST_LOOK_S = 0.25
READ_EVERY_S = 0.02  # Each read from another process costs two messages, so text is gathered for this long.


def last_id_of(request: Request) -> int | None:
    """Returns the id of the last event that the reader has, 0 if it has none, and None if it has been told to stop.

    The header wins, since an EventSource that reconnects by itself repeats the `after` that it was opened with.
    """
    in_query = parse_qs(request.target.partition("?")[2]).get("after", [""])[-1]
    text = request.headers.get("last-event-id") or in_query or "0"
    if text == FINAL_ID:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= MAX_ID_DIGITS):
        raise Refused(Code.BAD_REQUEST, "Last-Event-ID or `after` is not the id of an event")
    return int(text)


def nothing_to_read(exchange: Exchange, code: str = Code.NOT_FOUND) -> None:
    """Answers with a 204, which is the only way to stop an EventSource from reconnecting."""
    if code == Code.NOT_FOUND:
        exchange.record.reason = "the ticket is unknown, used or expired, or its answer is no longer kept"
    exchange.respond(204, [NO_STORE], code=code)


async def find_owner(answers: KeptAnswers, digest: str, patience_s: float = OWNER_NOTE_WAIT_S) -> TicketNote | None:
    """Returns the ticket's note once it names an owner, or None if the ticket is unknown or over. Raises Refused."""
    give_up_at = time.monotonic() + patience_s
    wait_s = FIRST_LOOK_S
    while (note := await answers.find(digest)) and not note.owner:
        if time.monotonic() > give_up_at:
            raise Refused(Code.TRUNCATED, "the ticket was taken by a process that has since ended")
        await asyncio.sleep(wait_s)
        wait_s = min(2 * wait_s, LATEST_LOOK_S)
    return note


async def read_again(exchange: TicketExchange, digest: str, note: TicketNote, after: int) -> None:
    """Makes this request the answer's reader. Raises Refused."""
    answer = exchange.gateway.kept_answers.get(digest)
    if answer is not None:
        _read_here(exchange, answer, after)
        return
    try:
        await _read_from_owner(exchange, digest, note, after)
    except AnswerGone:
        if exchange.reader is not None:
            raise Refused(Code.TRUNCATED, "the answer expired before it had been read to its end") from None
        nothing_to_read(exchange)


def _read_here(exchange: TicketExchange, answer: KeptAnswer, after: int) -> None:
    answer.log.check_id(after)
    if answer.is_acknowledged_by(after):
        nothing_to_read(exchange, OK)
    else:
        exchange.gateway.memory.check_room_for_answer(answer.log.end - after)
        answer.attach(_open_reader(exchange, answer.note), after)


def _open_reader(exchange: TicketExchange, note: TicketNote) -> BrowserReader:
    reader = exchange.reader = exchange.open_reader(note.heartbeat_s)
    reader.on_closed = exchange.finish
    return reader


async def _read_from_owner(exchange: TicketExchange, digest: str, note: TicketNote, after: int) -> None:
    answers = exchange.gateway.kept_answers
    state = exchange.gateway.state
    reader_id = os.urandom(8).hex()
    portion = Portion(b"", after, is_last=False)
    try:
        portion = Portion(*await answers.ask(note, digest, "begin", reader_id, after))
        if portion.is_last and not portion.events:
            nothing_to_read(exchange, OK)
            return
        exchange.gateway.memory.check_room_for_answer(len(portion.events))
        exchange.owner_outlives_us = not state.peers.is_in_this_instance(note.owner)
        reader = _open_reader(exchange, note)
        while not portion.is_last:
            reader.send(portion.events)
            await asyncio.sleep(READ_EVERY_S)
            while reader.downstream.connection.blocked:
                await answers.ask(note, digest, "stay", reader_id, portion.last_id)
                await asyncio.sleep(POLL_S / 4)
            portion = Portion(*await answers.ask(note, digest, "read", reader_id, portion.last_id))
        reader.end(portion.events)
    finally:
        if not portion.is_last:
            state.start(_leave(answers, digest, note, reader_id))


async def _leave(answers: KeptAnswers, digest: str, note: TicketNote, reader_id: str) -> None:
    """Tells the owning process that its reader has left. If that fails, the owner notices within seconds anyway."""
    with contextlib.suppress(Refused, AnswerGone):
        await answers.ask(note, digest, "leave", reader_id)


async def stop(answers: KeptAnswers, digest: str, note: TicketNote) -> None:
    """Closes the vendor's call. Raises Refused if the owner cannot be reached because the store is down."""
    try:
        await answers.ask(note, digest, "stop")
    except AnswerGone:
        pass
    except Refused as refusal:
        if refusal.failure.code is not Code.TRUNCATED:  # An owner that has died has no call left to close.
            raise


async def wait_for_transcript(answers: KeptAnswers, digest: str, note: TicketNote) -> bytes | None:
    """Waits for the answer to end, and returns it whole. Returns None if it has expired. Raises Refused."""
    transcript: bytes | None = None
    with contextlib.suppress(AnswerGone):
        while transcript is None:
            transcript = await answers.ask(note, digest, "transcript")
    return transcript
