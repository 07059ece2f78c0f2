"""The pacing of `smooth`, on a fake clock."""

import itertools
import math
import random
import sys

import pytest

from rawproxy.flush.backlog import EVENT_SIZE
from rawproxy.flush.coalesce import Coalescer
from rawproxy.flush.graphemes import MAX_CLUSTER
from rawproxy.flush.smooth import MAX_HELD, Smoother
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, Delta, End, Finish, Frame, Signature, ToolCall

WAIT, LAG = 0.05, 1.0
LATE = 0.003  # an alarm rings a little after it is due
SEEDS = range(12)

# Each item is what a reader sees as one character.
SCRIPTS = {
    "english": list("The quick brown fox, it is said, jumps. "),
    "chinese": list("春眠不觉晓，处处闻啼鸟。"),
    "thai": ["ที่", "นี่", "น้ำ", "เก่", "ง", "ไม้", "กุ้", "ง", " "],
    "emoji": [
        "👨‍👩‍👧‍👦",
        "🇹🇭",
        "🇯🇵",
        "👍🏽",
        "❤️",
        "1️⃣",
        "🏳️‍🌈",
        "🧑🏿‍🚀",
        "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f",
    ],
    "flags": ["🇹🇭", "🇯🇵", "🇧🇷"],
    "indic": ["क्षि", "स्त्री", "न्द्र", "हिं", "ক্ষ্ম", "ಕ್ಷ", " "],
    "marks": ["e\u0301", "a\u0323\u0302", "\u1112\u1161\u11ab", "葛\U000e0100", "ｶﾞ", "بِّ", "\r\n"],
}
each_script = pytest.mark.parametrize("script", SCRIPTS)
each_seed = pytest.mark.parametrize("seed", SEEDS)


def smoother(ticking=False):
    flusher = Smoother(4, WAIT, LAG)
    flusher.ticking = ticking
    return flusher


def drive(flusher, reads, late=LATE):
    """Plays (time, events or text) as the gateway would, and returns (time, event) for all that comes out."""
    out = []
    for when, read in [*reads, (math.inf, None)]:
        while (now := flusher.due + late) < when:
            out += [(now, event) for event in flusher.poll(now)]
        if read is not None:
            events = [Delta(read)] if isinstance(read, str) else read
            out += [(when, event) for event in flusher.push(events, when)]
    return out


def pieces_of(flusher, reads, late=LATE):
    pieces = [(when, event.text) for when, event in drive(flusher, reads, late)]
    assert "".join(text for _, text in pieces) == "".join(text for _, text in reads)
    return pieces


def characters(script, seed):
    rng = random.Random(seed)
    while True:
        yield rng.choice(SCRIPTS[script])


def reads_of(script, timed_sizes, seed=0):
    """Cuts an endless text at these sizes, with no regard for where its characters end."""
    points = itertools.chain.from_iterable(characters(script, seed))
    return [(when, "".join(itertools.islice(points, size))) for when, size in timed_sizes]


def gaps(pieces):
    return [second[0] - first[0] for first, second in itertools.pairwise(pieces)]


def delays(reads, pieces):
    came, went = ([when for when, text in timed for _ in text] for timed in (reads, pieces))
    return [out - arrived for arrived, out in zip(came, went, strict=True)]


def sizes(pieces):
    return [len(text) for _, text in pieces]


# Lumps.


@each_script
@pytest.mark.parametrize("late", [0, LATE, 0.02])
def test_lumps_of_400_every_900_ms_come_out_even(script, late):
    reads = reads_of(script, [(0.9 * n, 400) for n in range(8)])
    pieces = pieces_of(smoother(), reads, late)
    assert pieces[0][0] == 0
    assert min(gaps(pieces)) >= WAIT - 1e-9 and max(gaps(pieces)) <= 0.15
    assert max(sizes(pieces)) <= 60
    assert max(delays(reads, pieces)) <= LAG


@each_script
@pytest.mark.parametrize("spacing", [0, 0.00005, 0.0002])
def test_a_lump_that_comes_as_many_small_reads_is_still_a_lump(script, spacing):
    reads = reads_of(script, [(0.9 * n + spacing * k, 4) for n in range(6) for k in range(100)])
    pieces = pieces_of(smoother(), reads)
    assert pieces[0][0] == 0
    assert max(gaps(pieces)) <= 0.15 and max(sizes(pieces)) <= 60
    assert max(delays(reads, pieces)) <= LAG


def test_lumps_that_trickle_in_are_smoothed_from_the_second_on():
    reads = reads_of("english", [(0.9 * n + 0.001 * k, 4) for n in range(6) for k in range(100)])
    pieces = [piece for piece in pieces_of(smoother(), reads) if piece[0] >= 0.9]
    assert max(gaps(pieces)) <= 0.15 and max(sizes(pieces)) <= 60


@pytest.mark.parametrize("before", [[], [(-0.9, 3)], [(-0.02 * n, 4) for n in range(50, 0, -1)]])
def test_the_first_lump_is_spread_whatever_came_before_it(before):
    pieces = pieces_of(smoother(), reads_of("english", [*before, (0, 400)]))
    assert max(sizes(pieces)) <= 30
    assert 0.8 <= pieces[-1][0] <= LAG


@each_seed
@pytest.mark.parametrize("script", ["english", "chinese"])
def test_a_steady_vendor_behind_an_erratic_buffer_comes_out_steady(script, seed):
    rng, pace = random.Random(seed), 440
    waits = [0.9] + [rng.uniform(0.15, 0.9) for _ in range(30)]
    reads = reads_of(script, zip(itertools.accumulate(waits), [round(pace * wait) for wait in waits], strict=True))
    pieces = pieces_of(smoother(), reads)
    assert max(gaps(pieces)) <= WAIT + LATE + 1e-9
    assert all(abs(size - pace * (WAIT + LATE)) <= 4 for size in sizes(pieces)[:-1])


@each_seed
def test_the_pace_does_not_lurch_when_sizes_and_intervals_vary_apart(seed):
    rng = random.Random(seed)
    times = itertools.accumulate(rng.uniform(0.5, 0.9) for _ in range(30))
    reads = reads_of("english", [(when, rng.randint(250, 500)) for when in times])
    pieces = pieces_of(smoother(), reads)
    assert max(gaps(pieces)) <= 0.15 and max(sizes(pieces)) <= 60
    assert all(0.7 <= after / before <= 1.5 for before, after in itertools.pairwise(sizes(pieces)[:-1]))


def test_the_pace_follows_a_vendor_that_speeds_up_and_slows_down():
    lumps = [200] * 4 + [600] * 4 + [200] * 4
    pieces = pieces_of(smoother(), reads_of("english", [(0.9 * n, size) for n, size in enumerate(lumps)]))
    for n in (3, 7, 10):
        assert sum(len(text) for when, text in pieces if 0.9 * n <= when < 0.9 * (n + 1)) == pytest.approx(
            lumps[n], rel=0.1
        )


def test_after_a_lump_an_even_stream_catches_up_gently():
    reads = reads_of("english", [(0, 400)] + [(0.02 * n, 4) for n in range(1, 500)])
    pieces = pieces_of(smoother(), reads)
    assert max(sizes(pieces)) <= 30
    assert max(delays(reads, pieces)[-800:]) <= WAIT + LATE


def test_a_short_hiccup_costs_a_short_lag():
    flow = [(0.02 * n, 8) for n in range(400)]
    reads = reads_of("english", [*flow[:200], (4.2, 88), *flow[211:]])
    assert max(delays(reads, pieces_of(smoother(), reads))) <= 0.5


@each_seed
def test_no_text_is_later_than_max_lag_whatever_the_rhythm_and_settings(seed):
    rng = random.Random(seed)
    wait, lag = rng.choice([0.01, 0.05, 0.2]), rng.choice([0.03, 0.3, 1, 3])
    times = itertools.accumulate(rng.choice([0, 0.001, 0.03, 0.1, 0.6, 4]) * rng.random() for _ in range(200))
    reads = reads_of(rng.choice(list(SCRIPTS)), [(when, rng.choice([1, 3, 9, 80, 700])) for when in times])
    pieces = pieces_of(Smoother(rng.choice([1, 4, 50]), wait, lag), reads, late=0)
    assert max(delays(reads, pieces)) <= lag + 1e-9


# Even streams.


@each_script
@pytest.mark.parametrize("interval", [0.0125, 0.03, 0.05, 0.1, 0.4])
def test_an_even_stream_is_treated_exactly_as_coalesce_treats_it(script, interval):
    rng = random.Random(interval)
    reads = reads_of(script, [(interval * (n + rng.uniform(-0.2, 0.2)), rng.randint(1, 2)) for n in range(300)])
    assert pieces_of(smoother(), reads) == pieces_of(Coalescer(4, WAIT), reads)


@each_script
@pytest.mark.parametrize("tokens_per_s", [200, 500, 3000])
def test_a_fast_stream_waits_no_longer_than_max_wait(script, tokens_per_s):
    reads = reads_of(script, [(n / tokens_per_s, 4) for n in range(tokens_per_s)])
    assert max(delays(reads, pieces_of(smoother(), reads))) <= WAIT + LATE


@each_script
@pytest.mark.parametrize("per_tick", [3, 10, 40, 300])
def test_on_the_tick_an_even_stream_goes_out_as_it_is_read(script, per_tick):
    rng = random.Random(per_tick)
    ticks = [(WAIT * n + rng.uniform(0, 0.004), round(per_tick * rng.uniform(0.8, 1.2))) for n in range(60)]
    reads = reads_of(script, ticks)
    pieces = pieces_of(smoother(ticking=True), reads)
    assert pieces[-58:] == reads[-58:]
    assert max(delays(reads, pieces)) <= WAIT + 0.004  # a big first read cannot be told from a lump until the second


@pytest.mark.parametrize("per_read", [4, 200])
def test_a_fast_stream_that_pauses_is_not_held_back_when_it_resumes(per_read):
    flow = [n * per_read / 4000 for n in range(8000 // per_read)]
    reads = reads_of("english", [(start + when, per_read) for start in (0, 5, 10) for when in flow])
    assert max(delays(reads, pieces_of(smoother(), reads))) <= WAIT + LATE


def test_on_the_tick_lumps_are_paid_out_the_same():
    reads = reads_of("chinese", [(0.9 * n, 400) for n in range(4)])
    assert pieces_of(smoother(ticking=True), reads) == pieces_of(smoother(), reads)


# Whole characters.


@each_script
@each_seed
def test_no_piece_ends_inside_a_character(script, seed):
    rng = random.Random(seed)
    clusters = list(itertools.islice(characters(script, seed), 600))
    text, boundaries = "".join(clusters), set(itertools.accumulate(map(len, clusters)))
    cuts = [0, *range(rng.randint(60, 99), len(text), rng.randint(60, 200)), len(text)]
    reads = [(0.3 * n, text[start:end]) for n, (start, end) in enumerate(itertools.pairwise(cuts))]
    ends = set(itertools.accumulate(sizes(pieces_of(smoother(), reads))))
    assert ends <= boundaries and len(ends) > 15


def test_flags_stay_paired_after_the_vendor_has_split_one():
    text = "🇹🇭🇯🇵" * 50
    pieces = pieces_of(smoother(), [(0, text[:1]), (0.5, text[1:])])
    assert all(end % 2 == 0 for end in list(itertools.accumulate(sizes(pieces)))[1:])


def test_an_endless_run_of_marks_is_cut_anyway():
    assert max(sizes(pieces_of(smoother(), [(0, "e" + "\u0301" * 399)]))) <= 22 + MAX_CLUSTER


# Order and bounds.


def flatten(events):
    """Each character with its place, and the other events as they are."""
    return [
        item
        for event in events
        for item in (
            [(char, event.channel, event.block) for char in event.text] if isinstance(event, Delta) else [event]
        )
    ]


@each_seed
@pytest.mark.parametrize("last", [End(), Failure(Code.TRUNCATED, "cut")])
def test_everything_keeps_its_order_and_comes_once(seed, last):
    rng = random.Random(seed)

    def event(n):
        if rng.random() < 0.25:
            return rng.choice([ToolCall(n, "id", "f"), Signature(str(n)), Finish("stop"), Frame("", b"%d" % n, n)])
        return Delta(f"<{n}>" * rng.choice([1, 2, 90]), rng.choice(list(Channel)), rng.randint(0, 1))

    times = list(itertools.accumulate(rng.choice([0, 0.01, 0.4, 1.5]) for _ in range(80)))
    reads = [(when, [event(n) for _ in range(rng.randint(0, 3))]) for n, when in enumerate(times)]
    reads.append((times[-1], [last]))
    expected = flatten(event for _, events in reads for event in events)
    out = drive(smoother(), reads)
    assert flatten(event for _, event in out) == expected
    assert all(event.text for _, event in out if isinstance(event, Delta))
    assert out[-1][0] <= times[-1] + LAG


def test_the_end_waits_for_the_pay_out_and_goes_with_its_last_piece():
    out = drive(smoother(), [(0, [Delta("x" * 400), End()])])
    assert len(out) > 15 and out[-1] == (out[-2][0], End())


def test_a_tools_arguments_are_not_paced():
    events = [ToolCall(1, "id", "f"), Delta("x" * 400, Channel.ARGUMENTS, 1)]
    assert smoother().push(list(events), 0) == events


def test_each_piece_is_wrapped_like_its_lump():
    out = drive(smoother(), [(0, [Delta("x" * 400, Channel.REASONING, 2, ("a",), (b"{", b"}"))])])
    assert {(e.channel, e.block, e.path, e.envelope) for _, e in out} == {(Channel.REASONING, 2, ("a",), (b"{", b"}"))}


def test_drain_gives_all_that_is_held():
    flusher = smoother()
    first = flusher.push([Delta("x" * 400), Finish("stop")], 0)
    assert flatten(first + flusher.drain(0.01)) == flatten([Delta("x" * 400), Finish("stop")])
    assert flusher.due == math.inf and flusher.drain(0.02) == []


FLOODS = {
    "text": lambda n: Delta("x" * 100),
    "one huge lump": lambda n: Delta("x" * (3_000_000 if n == 5 else 1)),
    "flags": lambda n: Delta("🇹🇭" * 50),
    "blocks": lambda n: Delta("x", block=n),
    "frames": lambda n: Frame("", b"x" * 1000, None),
    "arguments": lambda n: Delta("x" * 100, Channel.ARGUMENTS),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_what_is_held_is_bounded(flood):
    def size(events):
        return sum(len(e.text) if isinstance(e, Delta) else EVENT_SIZE + len(e.data) for e in events)

    flusher, held = smoother(), 0
    for events in itertools.chain([[Delta("x" * 400)]], ([FLOODS[flood](n)] for n in range(6000))):
        held += size(events)
        held -= size(flusher.push(events, 0))
        assert held <= MAX_HELD
    assert len(flusher.drain(0)) <= MAX_HELD // EVENT_SIZE


@pytest.mark.parametrize("flood", FLOODS)
def test_the_work_for_a_flood_is_linear(flood):
    """Counts calls and the characters copied into held text, where a timer would be at the machine's mercy."""

    def work(count):
        flusher, done = smoother(), itertools.count()
        first = Delta("x" * 400)
        flusher.push([first], 0)
        copied, seen = 0, first.text
        sys.setprofile(lambda *_: next(done))
        try:
            for n in range(count):
                flusher.push([FLOODS[flood](n)], 0)
                if first.text is not seen:
                    copied, seen = copied + len(first.text), first.text
        finally:
            sys.setprofile(None)
        return next(done) + copied // 1000

    assert work(9000) <= 4 * work(3000)
