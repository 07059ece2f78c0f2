"""The compiled pump, its twin and the slow path give a client the same, however frames are made, cut or damaged."""

import os
import random
import re
import subprocess
import sys

import pytest

import rawproxy.pump
from fuzz.pump import CLIENTS, KEY, OTHER_CLIENTS, PUMPS, TEXT_FRAME, Answer, agrees, lines_agree
from rawproxy.config.schema import Limits
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.stream.codec import Encoder
from rawproxy.wire.body import LAST_CHUNK, chunk
from tests.llm.random_streams import chunks_of, in_reads, random_frame
from tests.support import captures, eventstream
from tests.support.vendor import DONE, cut_up, finish, frame, role, text

OPENING = [chunk(text("a"))] * 4  # After these, a lane is open.


@pytest.fixture(params=PUMPS, ids=["default", "twin"])
def pump(request):
    return request.param


def test_the_extension_is_used_unless_it_is_turned_off():
    def kind(setting):
        command = [sys.executable, "-c", "import rawproxy.pump as pump; print(pump.KIND)"]
        return subprocess.check_output(command, env=os.environ | {"RAWPROXY_NO_EXTENSIONS": setting}, text=True).strip()

    is_built = rawproxy.pump.rebuild.LIBRARY.exists()
    assert (kind("0"), kind("1")) == ("compiled" if is_built else "python", "python")


@pytest.mark.parametrize("client", CLIENTS)
def test_recordings_reach_every_client_the_same(client):
    writes = 0
    for seed, capture in enumerate(map(captures.load, captures.names())):
        chunks = [*map(chunk, re.findall(rb".*?\n\r?\n|.*?\n(?={)|.+", capture.body, re.DOTALL)), LAST_CHUNK]
        writes += agrees(client, capture.dialect, in_reads(chunks, random.Random(seed)))
    assert writes > 300


def random_reads(rng):
    payloads = in_reads([role(), *[random_frame(rng) for _ in range(40)], finish(), DONE], rng)
    reads = [b"".join(map(chunk, chunks_of(payload))) for payload in payloads]
    if rng.random() < 0.3:  # The chunk framing is damaged too.
        at, digit = rng.randrange(len(reads)), rng.choice([b"1", b"f", b"x", b""])
        reads[at] = reads[at][:1] + digit + reads[at][2:]
    return [piece for read in reads for piece in (cut_up(read, len(read), 2) if rng.random() < 0.1 else [read])]


@pytest.mark.parametrize("mode", ["coalesce", "off"])
@pytest.mark.parametrize("client", CLIENTS)
def test_random_and_damaged_streams(client, mode):
    assert sum(agrees(client, "openai", random_reads(random.Random(seed)), mode) for seed in range(60)) > 100


@pytest.mark.parametrize("client", OTHER_CLIENTS)
def test_random_and_damaged_streams_for_clients_that_are_never_relayed(client):
    assert sum(agrees(client, "openai", random_reads(random.Random(seed))) for seed in range(20)) > 30


def test_random_and_damaged_streams_on_a_path_route():
    assert sum(lines_agree(random_reads(random.Random(seed))) for seed in range(60)) > 100
    assert lines_agree([chunk(b"data: a\r\n\r\n") * 2, b"00B\r\ndata: b\r\n\r\n\r\n", chunk(b"x" * 3000 + b"\n")]) == 3


def test_every_way_of_writing_a_character():
    valid = [chr(code).encode() for code in (0x20, 0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x10FFFF)]
    valid += [rb"\u%04x" % code for code in (*range(0x24), 0x2F, 0x5C, 0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000)]
    valid += [rb"\uFFFF", rb"\ud800\udc00", rb"\uDBFF\uDFFF", *(b"\\%c" % letter for letter in b'"\\/bfnrt')]
    assert agrees("responses", "openai", [chunk(TEXT_FRAME % each) for each in [b"a"] * 4 + valid]) >= len(valid)

    invalid = [b"", b"\t", b"\0", b"\x80", b"\xc1\xbf", b"\xc2", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf0\x8f\xbf\xbf"]
    invalid += [b"\xf4\x90\x80\x80", b"\xf5\x80\x80\x80", b"\\", b"\\\0", rb"\x", rb"\u12", rb"\u12g4", rb"\ud800"]
    invalid += [rb"\udc00", rb"\ud800\ud800", rb"\ud800\n", rb"\udc00\udc00", b'a","b']
    opening = [chunk(TEXT_FRAME % b"a")] * 4
    pumped = agrees("responses", "openai", opening)
    for each in invalid:
        assert agrees("responses", "openai", [*opening, chunk(TEXT_FRAME % each)]) == pumped, each


def test_any_change_to_one_byte_of_a_read():
    rng = random.Random(1)
    opening = [chunk(TEXT_FRAME % b"a")] * 4
    read = chunk(TEXT_FRAME % "你\\n".encode()) * 2
    for at in range(len(read)):
        changed = read[:at] + rng.choice([b"", b"0", b" ", b'"', b"\\", b"\r", b"\n", b"\xff"]) + read[at + 1 :]
        for last in changed, read[:at]:
            agrees(
                rng.choice(["openai", "anthropic"]),
                "openai",
                [*opening, last, opening[0]],
                rng.choice(["off", "coalesce"]),
            )


def test_a_read_that_ends_inside_a_chunk_is_left_to_the_decoder():
    wire = chunk(text("b")) * 2 + chunk(text("c") * 2)
    for cut in [cut for cut in range(1, len(wire)) if b"\n" in wire[max(cut - 5, 0) : cut + 5]]:
        agrees("openai", "openai", [*OPENING, wire[:cut], wire[cut:], chunk(text("d"))])


def test_two_wrong_chunk_sizes_do_not_make_a_right_one():
    size = len(text("b"))
    read = b"%x\r\n%b\r\n%x\r\n%b\r\n" % (size + 1, text("b"), size - 1, text("b"))
    assert agrees("anthropic", "openai", [*OPENING, read]) == agrees("anthropic", "openai", OPENING)


def test_merged_frames_keep_the_last_envelope_and_a_lone_one_is_untouched(pump):
    reads = [chunk(frame({"content": word}, obfuscation=word * 2)) for word in "aaaabcd"]
    answer = Answer(pump, "openai", "openai").play([*reads[:4], reads[4] + reads[5], reads[6]])
    assert answer.writes[-2:] == [frame({"content": "bc"}, obfuscation="cc"), frame({"content": "d"}, obfuscation="dd")]
    assert answer.pumped >= 2


def test_off_merges_nothing(pump):
    answer = Answer(pump, "openai", "openai", "off").play([*OPENING, chunk(text("b")) + chunk(text("c"))])
    assert answer.writes[-1] == text("b") + text("c")


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_a_stream_that_is_given_up_has_the_usage_of_its_last_frame(pump, client):
    reads = [chunk(frame({"content": "a"}, usage={"prompt_tokens": 7, "completion_tokens": n})) for n in range(1, 21)]
    answer = Answer(pump, client, "openai").play(reads)
    answer.reading.stop()
    assert (answer.reading.usage.input, answer.reading.usage.output) == (7, 20)
    assert answer.pumped > 15


@pytest.mark.parametrize("client", CLIENTS)
def test_a_key_is_redacted_and_the_stream_returns_to_the_pump(pump, client):
    answer = Answer(pump, client, "openai").play([*OPENING, chunk(text("b")) + chunk(text(KEY)), *OPENING * 3])
    assert (KEY.encode() in b"".join(answer.writes), b"[redacted]" in b"".join(answer.writes)) == (False, True)
    assert answer.pumped >= 12


def test_the_limit_on_an_event_holds():
    reads = [*OPENING, chunk(text("b") * 9), chunk(text("c" * 600)), chunk(text("d"))]
    assert agrees("openai", "openai", reads, limits=Limits(event=500))


def test_text_that_an_encoder_keeps_is_counted_the_same():
    assert agrees("responses", "openai", [*OPENING, *[chunk(text("你" * 500))] * 60, chunk(finish() + DONE)]) > 50


class Picky:
    """An encoder with no template, which refuses some text."""

    sends_envelopes = False
    template = Encoder.template

    def __init__(self, encoder):
        self._encoder = encoder

    def __getattr__(self, name):
        return getattr(self._encoder, name)

    def delta(self, delta):
        if "!" in delta.text:
            raise Refused(Code.UPSTREAM_ERROR, "too loud")
        return self._encoder.delta(delta)


@pytest.mark.parametrize("mode", ["coalesce", "off"])
@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_an_encoder_with_no_template_is_called_and_may_refuse(client, mode):
    reads = [*OPENING, chunk(text("b")) * 2, chunk(text("c")) + chunk(text("!")) + chunk(text("d")), chunk(text("e"))]
    assert agrees(client, "openai", reads, mode, wrap=Picky) >= 2


def binary_text(dialect, words):
    if dialect == "bedrock":
        return eventstream.event("contentBlockDelta", contentBlockIndex=0, delta={"text": words}, p=words[:1])
    return eventstream.chunk(
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": words}}
    )


@pytest.mark.parametrize("dialect", ["bedrock", "bedrock-anthropic"])
@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_binary_streams_however_they_are_chunked_cut_or_damaged(client, dialect):
    writes = 0
    for seed in range(40):
        rng = random.Random(seed)
        messages = [binary_text(dialect, rng.choice(["a", "b 你好", 'c"\r\n'])) for _ in range(30)]
        if rng.random() < 0.3:
            messages[20] = rng.choice([messages[20][:-1] + b"?", eventstream.exception("throttlingException", "No")])
        payloads = [part for each in messages for part in (cut_up(each, seed, 2) if rng.random() < 0.1 else [each])]
        reads = in_reads([*map(chunk, payloads), LAST_CHUNK], rng)
        reads = [piece for read in reads for piece in (cut_up(read, seed, 2) if rng.random() < 0.1 else [read])]
        writes += agrees(client, dialect, reads)
    assert writes > 100
