"""A relayed frame's images stay in its bytes, and the frame still means what a full parse would make of it."""

import json

import pytest
from msgspec import Raw

from rawproxy.llm.events import Frame
from rawproxy.llm.jsonio import dig, dumps, loads_clean
from rawproxy.llm.stream.media import parse_around_media
from tests.llm.test_reader import new_reader

IMAGE = b"QUJD" * 100_000


def test_each_file_is_left_unparsed():
    data = b'{"a":[{"data":"%b"},{"url": "data:image\\/png;base64,%b"}],"n":1.5,"text":"\xe5\xad\x97"}' % (IMAGE, IMAGE)
    document = parse_around_media(data)
    assert [type(value) for each in document["a"] for value in each.values()] == [Raw, Raw]
    assert json.loads(dumps(document)) == json.loads(data)


@pytest.mark.parametrize(
    "layout",
    [
        b'{"content":"%b"}',
        b'{"arguments":"{\\"data\\":\\"%b\\"}"}',
        b'{"data":"%b\\" and more"}',
        b'{"data":"%b\xe5\xad\x97"}',
        b'{"data":"%b","rest":"' + b"word " * 20_000 + b'"}',
    ],
    ids=["text", "inside a string", "a quotation mark", "not ASCII", "a large rest"],
)
def test_anything_else_is_parsed_in_full(layout):
    assert parse_around_media(layout % IMAGE) == loads_clean(layout % IMAGE)


@pytest.mark.parametrize("tail", [b'\x01"}', b'\xff"}', b'\\x"}', b'\\ud83d"}', b'"', b'",}', b""])
def test_what_a_full_parse_refuses_is_refused(tail):
    with pytest.raises(ValueError):
        parse_around_media(b'{"data":"' + IMAGE + tail)


@pytest.mark.parametrize(
    ("dialect", "layout", "path"),
    [
        ("openai", b'{"choices":[{"delta":{"audio":{"data":"%b"}}}]}', ("choices", 0, "delta", "audio", "data")),
        (
            "responses",
            b'{"type":"response.output_item.done","output_index":0,'
            b'"item":{"type":"image_generation_call","id":"i","result":"%b"}}',
            ("item", "result"),
        ),
        (
            "anthropic",
            b'{"type":"content_block_start","index":0,"content_block":{"type":"redacted_thinking","data":"%b"}}',
            ("content_block", "data"),
        ),
    ],
)
def test_a_relay_passes_the_file_on(dialect, layout, path):
    events = new_reader(dialect, same_dialect=True, max_event=1 << 24).feed(b"data: %b\n\n" % (layout % IMAGE))
    frame = [event for event in events if isinstance(event, Frame)][-1]
    assert isinstance(dig(frame.json, path), Raw)
    assert dig(json.loads(dumps(frame.json)), path) == IMAGE.decode()
