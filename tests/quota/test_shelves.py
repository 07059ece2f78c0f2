"""Shelves behave the same in memory, in SQLite and in Redis."""

import contextlib
import random
import time

import pytest

from rawproxy.quota.store import open_store
from rawproxy.quota.store.shelves import ENTRY_OVERHEAD_BYTES, MemoryShelves, Shelf

VALUE = b"x" * 100
ROOM_FOR_FOUR = Shelf("things", 60, 4 * (len(VALUE) + ENTRY_OVERHEAD_BYTES))
NOW = time.time()

pytestmark = pytest.mark.parametrize("store", ["memory", "sqlite", "redis"], indirect=True)


@pytest.fixture
def shelves(store, cleanup):
    return MemoryShelves() if store == "off" else cleanup.enter_context(contextlib.closing(open_store(store))).shelves


def present(shelves, now, keys):
    return "".join(key for key, value in zip(keys, shelves.get(ROOM_FOR_FOUR, now, keys, False), strict=True) if value)


def test_an_entry_lasts_from_its_last_renewal(shelves):
    shelves.put(ROOM_FOR_FOUR, NOW, "web", dict.fromkeys("abc", VALUE))
    shelves.renew(ROOM_FOR_FOUR, NOW + 50, ["a"])
    assert shelves.get(ROOM_FOR_FOUR, NOW + 50, ["z", "b"], True) == [None, VALUE]
    assert [present(shelves, NOW + later, "abc") for later in (59, 61, 111)] == ["abc", "ab", ""]


def test_the_client_that_holds_most_loses_its_oldest(shelves):
    shelves.put(ROOM_FOR_FOUR, NOW, "small", {"a": VALUE})
    shelves.put(ROOM_FOR_FOUR, NOW + 1, "big", dict.fromkeys("dcb", VALUE))
    shelves.put(ROOM_FOR_FOUR, NOW + 2, "big", {"e": VALUE})
    assert present(shelves, NOW + 3, "abcde") == "abce"


def test_an_entry_goes_with_its_last_holder(shelves):
    shelves.put(ROOM_FOR_FOUR, NOW, "", dict.fromkeys("ab", VALUE))
    shelves.put(ROOM_FOR_FOUR, NOW, "", {"a": VALUE})
    assert [shelves.release(ROOM_FOR_FOUR, NOW, ["a", "b"]) for _ in range(3)] == [1, 1, 0]


def test_random_calls_agree_with_memory(shelves):
    model, rng, now = MemoryShelves(), random.Random(7), NOW
    for _ in range(300):
        now += rng.choice([1.01, 1.01, 25.01])
        keys = rng.sample("abcdefgh", rng.randint(1, 3))
        call = rng.choice(
            [
                ("put", "web", {key: b"y" * rng.randint(1, 200) for key in keys}),
                ("get", keys, rng.random() < 0.5),
                ("release", keys),
            ]
        )
        expected, got = (getattr(each, call[0])(ROOM_FOR_FOUR, now, *call[1:]) for each in (model, shelves))
        assert got == expected
