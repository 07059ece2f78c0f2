"""However a kept answer's readers come and go while memory is short, each gets the true text or is told it is lost."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest
import uvloop

from rawproxy.gateway.memory import Memory, Share
from rawproxy.gateway.state import kept_answer
from rawproxy.gateway.state.kept_answer import TicketNote
from rawproxy.gateway.state.kept_answers import KeptAnswers
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.formats.unified.answer_log import TEXT
from rawproxy.net.timers import Timers

LIMIT = 1024 * 1024
STEPS = (
    *("write_little", "write_much", "pump"),
    *("connect_here", "leave_here", "connect_elsewhere", "stay_elsewhere", "read_elsewhere"),
    *("fill_memory", "free_memory", "drop_all_that_is_spare"),
)


def nothing(*_):
    pass


class Page:
    """A browser, which checks each event against what the vendor said. It stands for a reader in this process too."""

    def __init__(self, call):
        self.call = call
        self.text = ""
        self.last_id = 0
        self.on_gone = None

    def send(self, events):
        for event in filter(None, events.split(b"\n\n")):
            event_id, data = event.removeprefix(b"id: ").split(b"\ndata: ")
            self.last_id = int(event_id)
            if (parsed := json.loads(data))["type"] == "delta":
                self.text += parsed["content"]
        assert self.call.said.startswith(self.text)

    def end(self, events):
        self.on_gone = None
        self.send(events)
        assert self.text == self.call.said

    def give_way(self):
        on_gone, self.on_gone = self.on_gone, None
        if on_gone:
            on_gone()


class Call:
    """The exchange that writes an answer. Each of STEPS is a method that makes one thing happen to that answer."""

    def __init__(self):
        timers = Timers()
        state = SimpleNamespace(peers=SimpleNamespace(address="here", repliers={}), in_store=None, store_mishaps=0)
        state.expect_questions = nothing
        state.start = lambda work: work.close()
        self.memory = Memory(timers, LIMIT)
        self.answers = KeptAnswers(timers, self.memory, state)
        self.answer = self.answers.own("digest", TicketNote("", "id", 30, 1), None, self)
        self.request = Share(self.memory)
        self.said = ""
        self.local = Page(self)
        self.remote = None

    written_at = on_reader_gone = on_client_blocked = nothing

    def fail(self, failure):
        assert self.local.on_gone is None, "the answer was failed though its page is connected"
        self.finish(failure.code)

    def finish(self, code):
        self.answer.finish(code)

    def _say(self, repeats):
        words = f"word {len(self.said)}. " * repeats
        self.said += words
        return self.answer.log.add_text(TEXT, b'"%b"' % words.encode())

    def write_little(self):
        if not self.answer.has_ended:
            self.answer.send(self._say(1))

    def write_much(self):
        if not self.answer.has_ended:
            self.answer.send(self._say(10_000))

    def pump(self):
        """Writes as the pump does: to the log and the connection, without telling the answer."""
        if self.local.on_gone:
            self.local.send(self._say(1))

    def connect_here(self):
        page = Page(self)
        page.text, page.last_id = self.local.text, self.local.last_id
        self.answer.log.check_id(page.last_id)
        self.answer.attach(page, page.last_id)
        self.local = page

    def leave_here(self):
        self.local.give_way()

    def connect_elsewhere(self):
        portion = self.answer.begin_remote("remote", 0)
        self.remote = Page(self)
        self.remote.send(portion.events)
        assert self.remote.text == self.said

    def stay_elsewhere(self):
        if self.remote:
            self.answer.stay_remote("remote", self.remote.last_id)

    async def read_elsewhere(self):
        if self.remote:
            portion = await self.answer.read_remote("remote", self.remote.last_id)
            self.remote.send(portion.events)
            assert self.remote.text == self.said or not portion.events

    def fill_memory(self):
        self.request.take(LIMIT - self.request.size)

    def free_memory(self):
        self.request.close()

    def drop_all_that_is_spare(self):
        self.memory.make_room(LIMIT + 1, self.memory.anonymous)


async def play(*orders):
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context["exception"]))
    for order in orders:
        call = Call()
        for step in order:
            try:
                if waiting := getattr(call, step)():
                    await waiting
            except Refused as refusal:
                assert refusal.failure.code == "OVERLOADED"
            await asyncio.sleep(0)
        call.answer.stop()
        call.answer.on_alarm(0)
        call.free_memory()
        assert (errors, call.memory.used, call.memory.droppable, len(call.answers)) == ([], 0, 0, 0), order


@pytest.fixture(autouse=True)
def no_polling(monkeypatch):
    monkeypatch.setattr(kept_answer, "POLL_S", 0)


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_events_loses_or_repeats_text(seed):
    rng = random.Random(seed)

    def order():
        # Each order has its own mix of steps, so that some of them repeat a rare sequence many times.
        weights = [rng.random() ** 2 for _ in STEPS]
        return [rng.choice(["connect_here", "connect_elsewhere"]), *rng.choices(STEPS, weights, k=30)]

    uvloop.run(play(*(order() for _ in range(100))))


@pytest.mark.parametrize("connect", ["connect_here", "connect_elsewhere"])
def test_a_reader_is_replaced_while_memory_is_full(connect):
    uvloop.run(play(["connect_here", "fill_memory", "pump", connect, "pump", "read_elsewhere"]))


def test_a_remote_reader_that_is_behind_what_was_forgotten_does_not_bring_it_back():
    falls_behind = ["connect_elsewhere", "write_much", "read_elsewhere", "write_little", "drop_all_that_is_spare"]
    uvloop.run(play([*falls_behind, "stay_elsewhere", "drop_all_that_is_spare", "read_elsewhere"]))
