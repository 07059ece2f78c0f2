"""However large answers interleave, they pass limits.bodies by about one answer at most, and they all finish."""

import random

import pytest
import uvloop

from rawproxy.gateway.memory import SMALL_PART, Memory, Share
from rawproxy.net.timers import Timers

MIB = 1024 * 1024
LIMIT = 32 * MIB
READ = 256 * 1024


class Answer:
    """A vendor's answer, which is read whole and then waits in the send buffer of its client."""

    def __init__(self, memory, size):
        self.memory = memory
        self.share = Share(memory).for_answer()
        self.size = size
        self.held = 0
        self.may_read = True
        self.unsent_bytes = 0

    def read(self):
        self.held = min(self.held + READ, self.size)
        if self.held < self.size:
            self.may_read = self.share.hold(self.held, True, self.resume)
            return
        self.share.close()
        self.may_read = False
        self.unsent_bytes = self.size
        self.memory.count_send_buffer(self)

    def resume(self):
        self.may_read = True


def read_until_all_wait(answers, choose):
    while readable := [answer for answer in answers if answer.may_read]:
        choose(readable).read()


@pytest.mark.parametrize("seed", range(30))
def test_clients_that_read_late_cost_one_answer_beyond_the_limit(seed):
    rng = random.Random(seed)
    largest = rng.choice([2, 4, 12, 30]) * MIB
    sizes = [rng.randint(largest // 2, largest) for _ in range(rng.choice([3, 10, 40]))]

    async def run():
        memory = Memory(Timers(), LIMIT)
        answers = [Answer(memory, size) for size in sizes]
        for _ in sizes:
            read_until_all_wait(answers, rng.choice)
            # An answer learns that it must pause only after a read.
            assert memory.used <= LIMIT * (1 + SMALL_PART) + largest + len(sizes) * READ
            rng.choice([answer for answer in answers if answer.unsent_bytes]).unsent_bytes = 0
            memory.on_alarm(0)
        return memory.used, [answer.held for answer in answers]

    assert uvloop.run(run()) == (0, sizes)


def test_a_client_that_does_not_read_holds_up_no_answer_while_the_rest_fits():
    async def run():
        memory = Memory(Timers(), LIMIT)
        unread, large = Answer(memory, 20 * MIB), Answer(memory, 30 * MIB)
        read_until_all_wait([unread, large], lambda readable: readable[0])
        return unread.unsent_bytes, large.unsent_bytes

    assert uvloop.run(run()) == (20 * MIB, 30 * MIB)


def test_one_small_unread_answer_holds_up_no_others_though_memory_is_full():
    async def run():
        memory = Memory(Timers(), LIMIT)
        unread, large = Answer(memory, MIB), Answer(memory, 30 * MIB)
        read_until_all_wait([unread], lambda readable: readable[0])
        Share(memory).for_answer().add(LIMIT)
        read_until_all_wait([large], lambda readable: readable[0])
        return large.unsent_bytes

    assert uvloop.run(run()) == 30 * MIB
