"""Random frames, some of them damaged, and random ways to group frames into chunks and reads."""

import random
import re

from tests.support.vendor import cut_up, frame

WORDS = ["字", "word ", '"', "\\", "\n", "😀", "\u2028", 'x"},"y":"', "data: ", "\n\ndata: ", ""]


def chunks_of(data):
    """Mostly a frame each, but at times all in one, or cut anywhere."""
    by_frame = re.findall(rb".*?\n\n|.+", data, re.DOTALL)
    return random.Random(data).choice([by_frame, by_frame, [data], cut_up(data, data, 3)])


def in_reads(frames, rng):
    reads = []
    for each in frames:
        if reads and rng.random() < 0.5:
            reads[-1] += each
        else:
            reads.append(each)
    return reads


def random_frame(rng):
    word = "".join(rng.choices(WORDS, k=rng.randint(1, 2)))
    delta = {"reasoning_content" if rng.random() < 0.03 else "content": word}
    data = frame(delta, index=int(rng.random() < 0.02), obfuscation="p" * rng.randint(0, 9))
    if rng.random() < 0.1:
        data = data.replace("😀".encode(), rng.choice([rb"\ud83d\ude00", rb"\ud83d", rb"\ude00", b"\xf0\x9f"]))
    if rng.random() < 0.03:
        at = rng.randrange(len(data))
        data = data[:at] + rng.choice([b"", b'"', b"\\", b"\n", b"\r", b"0", b" ", b"\xff", b"\0"]) + data[at + 1 :]
    return data
