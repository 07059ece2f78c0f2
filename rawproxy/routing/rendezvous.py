"""Rendezvous hashing, by which a key ranks a set of names in the same order in every process.

A name's score depends only on the key and that name. So removing a name moves only the keys that ranked it first.
"""

import math
from collections.abc import Iterator, Sequence
from hashlib import blake2b, shake_128


def digest(*parts: bytes) -> int:
    """Returns a 64-bit hash that, unlike Python's own, is the same in every process."""
    return int.from_bytes(blake2b(b"\0".join(parts), digest_size=8).digest())


def score(key: int, name: str, weight: float = 1) -> float:
    """Returns a name's score for a key. The share of keys for which a name wins is in proportion to its weight."""
    fraction = (digest(key.to_bytes(8), name.encode()) % 2**52 + 0.5) / 2**52
    return -weight / math.log(fraction)


class Ranking:
    """Ranks many names of equal weight, where hashing each name for each request would take too long.

    A name's score is one byte: the XOR of three of the name's own random bytes, which the key's low bytes choose
    (tabulation hashing). All names' bytes lie side by side in long integers, so two XORs score them all.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._seeds = [digest(name.encode()) for name in names]
        tables = b"".join(shake_128(name.encode()).digest(768) for name in names)
        self._rows = [int.from_bytes(tables[entry::768]) for entry in range(768)]

    def order(self, key: int) -> Iterator[int]:
        """Yields the names' positions, the best first."""
        rows = self._rows
        seeds = self._seeds
        scores = (rows[key & 255] ^ rows[256 + (key >> 8 & 255)] ^ rows[512 + (key >> 16 & 255)]).to_bytes(len(seeds))
        for best in range(256) if len(scores) > 256 else sorted(set(scores)):
            tied = []
            at = -1
            while (at := scores.find(best, at + 1)) >= 0:
                tied.append((seeds[at] * (key | 1) % 2**64, at))
            for _, at in sorted(tied):
                yield at
