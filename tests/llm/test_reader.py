"""The reader gives the same events however its input is cut, and its fast path agrees with its plain one."""

import json
import random
import re
from functools import partial

import pytest

from rawproxy.credentials.redactor import without_key
from rawproxy.flush.flusher import merge_into
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Delta, End, Frame, ToolCall, Usage
from rawproxy.llm.profile import Profile
from rawproxy.llm.stream import framing, shape
from rawproxy.llm.stream.framing import LooseEventParser
from rawproxy.llm.stream.reader import Reader
from tests.llm.random_streams import in_reads, random_frame
from tests.support import captures
from tests.support.vendor import DONE, cut_up, finish, frame, role, text

OWN_ENDPOINT = {"openai": "/v1/chat/completions", "anthropic": "/v1/messages", "responses": "/v1/responses"}
REQUEST = {
    "model": "m",
    "stream": True,
    "max_tokens": 9,
    "input": "Hi",
    "messages": [{"role": "user", "content": "Hi"}],
}
FAST_WAYS = ["each", "runs"]


def new_reader(dialect="openai", same_dialect=False, max_event=1 << 20, key=""):
    endpoint = ENDPOINTS[OWN_ENDPOINT[dialect] if same_dialect else "/v1/stream"]
    call = endpoint.parse(json.dumps(REQUEST).encode(), {})
    outbound = call.prepare({dialect: Profile(ErrorTable())}, "m", frozenset(), False)
    return Reader(outbound.decoder, ErrorTable(), same_dialect, max_event, partial(without_key, key))


def meaning(events):
    """What a client could tell from these events, less the ids that are made up at random."""
    merged, usage = [], None
    for event in events:
        if isinstance(event, Usage):  # the fast path gives only the latest of a run
            usage = event
            continue
        merge_into(merged, event) if isinstance(event, Delta) else merged.append(event)
    told = [usage]
    for event in merged:
        if isinstance(event, Delta):
            envelope = json.loads(b'""'.join(event.envelope or (b"data:", b"")).partition(b"data:")[2])
            told.append((event.text, event.channel, event.block, envelope and envelope.get("choices")))
        else:
            told.append(
                event.json if isinstance(event, Frame) else event.name if isinstance(event, ToolCall) else event
            )
    return re.sub(r"(call|chatcmpl)[-_]\w+", "", repr(told))


def read(reader, way, pieces):
    ways = {
        "plain": reader.parse,
        "each": reader.feed,
        "runs": lambda data: reader.feed(data, max_frames=1000),
    }
    return [event for piece in pieces for event in ways[way](piece)] + reader.close()


@pytest.mark.parametrize("name", captures.names())
def test_recordings_read_the_same_on_either_path(name):
    capture = captures.load(name)
    frames = re.findall(rb".*?\n(?:\r?\n)?|.+", capture.body, re.DOTALL)
    for same_dialect in {False, capture.dialect in OWN_ENDPOINT}:
        expected = meaning(read(new_reader(capture.dialect, same_dialect), "plain", [capture.body]))
        for seed, way in enumerate(FAST_WAYS):
            for pieces in in_reads(frames, random.Random(seed)), cut_up(capture.body, seed, 40):
                assert meaning(read(new_reader(capture.dialect, same_dialect), way, pieces)) == expected


@pytest.mark.parametrize("same_dialect", [False, True])
@pytest.mark.parametrize("way", FAST_WAYS)
def test_the_fast_path_agrees_on_random_and_damaged_streams(way, same_dialect):
    fast_frames = 0
    for seed in range(200):
        rng = random.Random(seed)
        pieces = in_reads([role(), *[random_frame(rng) for _ in range(40)], finish(), DONE], rng)
        reader = new_reader(same_dialect=same_dialect)
        expected = meaning(read(new_reader(same_dialect=same_dialect), "plain", pieces))
        assert meaning(read(reader, way, pieces)) == expected, seed
        fast_frames += reader.fast_frames
    assert fast_frames > 1000


def test_merged_frames_keep_the_last_envelope():
    reader = new_reader(same_dialect=True)
    reader.feed(role() + frame({"content": "a"}, obfuscation="1") * 2)
    (delta,) = reader.feed(frame({"content": "b"}, obfuscation="22") + frame({"content": "c"}, obfuscation="333"), 2)
    assert b'"bc"'.join(delta.envelope) == frame({"content": delta.text}, obfuscation="333")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_reads_that_all_begin_inside_a_frame_still_take_the_fast_path(line_end):
    body = (role() + text("a") * 1000).replace(b"\n", line_end)
    reader = new_reader()
    reads = [body[at : at + 10_007] for at in range(0, len(body), 10_007)]
    assert "".join(event.text for event in read(reader, "runs", reads)[:-1]) == "a" * 1000
    assert reader.slow_frames <= len(reads) + 4


def test_another_streams_shape_is_not_taken_for_a_frame_that_only_its_text_pattern_fits():
    read(new_reader(), "each", [text("a")] * 9)
    wider = [frame({"content": "b", "note": "c"})] * 9
    reader = new_reader()
    assert "".join(event.text for event in read(reader, "each", wider)[:-1]) == "b" * 9
    assert reader.fast_frames >= 4


@pytest.mark.parametrize("way", FAST_WAYS)
def test_the_limit_on_an_event_holds_on_the_fast_path(way):
    *_, last = read(new_reader(max_event=500), way, [text("a")] * 9 + [text("x" * 600), finish()])
    assert "limits.event" in last.message


def test_a_key_that_is_echoed_inside_a_longer_read_is_hidden():
    key = "sk-0123456789abcdefghijklmn"
    events = read(new_reader(key=key), "runs", [text("a") * 9 + text(key)])
    assert "".join(event.text for event in events[:-1]) == "a" * 9 + "[redacted]"


def test_a_providers_error_code_is_seen_in_a_field_that_a_template_would_skip():
    errors = ErrorTable(code=("request_id",), ok=("0",))
    call = ENDPOINTS["/v1/stream"].parse(json.dumps(REQUEST).encode(), {})
    reader = Reader(call.prepare({"openai": Profile(errors)}, "m", frozenset(), False).decoder, errors, False, 1 << 20)
    frames = [frame({"content": "a"}, request_id=code) for code in "00000001"]
    assert read(reader, "each", frames)[-1].vendor_code == "1"


def test_frames_that_never_repeat_stop_costing_tries():
    shape._templates.clear()
    read(new_reader(), "each", [frame({"content": "a"}, serial=number) for number in range(500)])
    assert 0 < len(shape._templates) < 20
    assert not any(shape._templates.values())


def test_an_event_over_the_limit_fails_after_those_before_it():
    delta, failure = read(new_reader(max_event=500), "each", [text("a") + text("x" * 600) + text("b")])
    assert (delta.text, failure.code) == ("a", Code.UPSTREAM_ERROR)
    assert "limits.event" in failure.message


def test_json_nested_too_deep_is_a_malformed_frame():
    (failure,) = read(new_reader(), "each", [b"data: " + b"[" * 100_000 + b"\n\n"])
    assert failure.code is Code.UPSTREAM_ERROR


@pytest.mark.parametrize("data", [b'{"a":}', b'{"choices":[]}{"a":}', b'[{"a":"\xff",}]'])
def test_a_malformed_object_is_not_split_again_and_again(monkeypatch, data):
    split, split_frames = [], framing.split_frames
    monkeypatch.setattr(framing, "split_frames", lambda data: split.append(data) or split_frames(data))
    (failure,) = read(new_reader(), "each", [b"data: %b\n\n" % data])
    assert (failure.code, failure.message) == (Code.UPSTREAM_ERROR, "sent a malformed frame")
    assert len(split) <= 2


@pytest.mark.parametrize(("last", "kind"), [(DONE, End), (b'data: {"error": "no"}\n\n', Failure)])
def test_nothing_follows_the_end(last, kind):
    events = read(new_reader(), "each", [text("a"), text("a"), last + text("b"), text("c"), DONE])
    assert [type(event) for event in events] == [Delta, Delta, kind]


@pytest.mark.parametrize("long_line", [0, 9, framing.LONG_LINE_BYTES])
def test_an_event_that_comes_whole_reads_the_same_as_one_that_comes_by_the_byte(monkeypatch, long_line):
    monkeypatch.setattr(framing, "LONG_LINE_BYTES", long_line)
    lines = [b"event: a", b"event: a b", b"event:", b'data: {"a":1}', b'data: {"a":', b"data: [DONE]", b"data: 1", b"}"]
    lines += [b": note", b"id: 1", b"\xef\xbb\xbfdata: {}", b'data: {"a":"%b"}' % (b"a" * 40)]
    rng = random.Random(0)
    for _ in range(2000):
        end = rng.choice((b"\n", b"\n", b"\r\n", b"\r"))
        reads = [end.join([*rng.choices(lines, k=rng.randint(1, 2)), *[b""] * rng.randint(1, 3)]) for _ in range(4)]
        whole, by_the_byte = LooseEventParser(50), LooseEventParser(50)
        for data in reads:
            expected = [
                event for byte in data if not by_the_byte.overflowed for event in by_the_byte.feed(bytes([byte]))
            ]
            assert (whole.feed(data), whole.overflowed) == (expected, by_the_byte.overflowed), reads
            if whole.overflowed:
                break
