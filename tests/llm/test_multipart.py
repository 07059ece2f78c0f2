"""The multipart reader, against the standard library's."""

import contextlib
import random

import pytest

from rawproxy.llm.endpoints.multipart import MAX_PARTS, read_form
from tests.gateway.endpoints.vendors import Refusal, form_parts

CONTENT_TYPE = "multipart/form-data; boundary=xyz"
# Files are made of these, so that they are full of things that nearly end a part or begin one.
PIECES = [
    b"\r\n",
    b"\r",
    b"\n",
    b"--",
    b"-",
    b"xy",
    b"\r\n--xy",
    b"\r\n--xyzz",
    b"\x00",
    b"\xff",
    b" ",
    b'name="model"',
]
DISPOSITIONS = [
    'Content-Disposition: form-data; name="{}"',
    "content-disposition:form-data;name={}",
    "Content-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name={}",  # As .NET writes it.
    'Content-Disposition: form-data; filename="a; name=\\"model\\".mp3"; name="{}"',
    "Content-Disposition: form-data; name={}; filename=a.mp3; filename*=utf-8''%E4%B8%80.mp3",
    'Content-Disposition: form-data; name="{}"; filename="录音.mp3"\r\nContent-Type: audio/mpeg',
]


def form(parts, rng=None):
    heads = [(rng.choice(DISPOSITIONS) if rng else DISPOSITIONS[0]).format(name).encode() for name, _ in parts]
    body = b"".join(b"--xyz\r\n%b\r\n\r\n%b\r\n" % (head, data) for head, (_, data) in zip(heads, parts, strict=True))
    if rng is None:
        return body + b"--xyz--\r\n"
    return rng.choice([b"", b"\r\n", b"preamble\r\n"]) + body + b"--xyz--" + rng.choice([b"", b"\r\n", b"\r\nepilogue"])


def random_parts(rng):
    files = [("file", b"".join(rng.choices(PIECES, k=rng.randrange(12)))) for _ in range(rng.randint(1, 3))]
    parts = [*files, *[("model", b"asked")] * rng.randint(0, 1)]
    rng.shuffle(parts)
    return parts


def as_the_standard_library_reads(body):
    return [(name, data) for name, _, data in form_parts(body, CONTENT_TYPE)]


def test_only_the_model_changes():
    rng = random.Random(1)
    for _ in range(200):
        parts = random_parts(rng)
        body = form(parts, rng)
        read = read_form(body, CONTENT_TYPE)
        assert [(part.name, body[part.start : part.end]) for part in read.parts] == parts

        changed = read.with_field("model", "模型")
        if ("model", b"asked") in parts:
            assert read.text("model", 100) == "asked"
            assert changed == body.replace(b"asked", "模型".encode())
            assert read.with_field("model", "asked") is body
        else:
            parts.append(("model", b"asked"))
        expected = [(name, "模型".encode() if name == "model" else data) for name, data in parts]
        assert as_the_standard_library_reads(changed) == expected


def test_a_damaged_form_is_refused_or_has_the_same_model_for_both_readers():
    rng = random.Random(2)
    accepted = 0
    for _ in range(1000):
        body = bytearray(form(random_parts(rng), rng))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(body))
            body[at : at + rng.randrange(3)] = rng.choice([b"", *PIECES, form([("model", b"other")])[:-9]])
        try:
            model = read_form(bytes(body), CONTENT_TYPE).text("model", 1000)
        except ValueError:
            continue
        accepted += 1
        with contextlib.suppress(Refusal):
            theirs = [data for name, data in as_the_standard_library_reads(bytes(body)) if name == "model"]
            assert [data.decode(errors="replace") for data in theirs] in ([], [model])
    assert accepted > 50


@pytest.mark.parametrize(
    "content_type",
    ['Multipart/Form-Data;BOUNDARY="xyz"', "multipart/form-data; charset=UTF-8; boundary=xyz;", f"{CONTENT_TYPE} "],
)
def test_the_ways_in_which_clients_write_the_content_type(content_type):
    assert read_form(form([("model", b"m")]), content_type).text("model", 10) == "m"


@pytest.mark.parametrize(
    "body",
    [b"", b"--xyz--", form([("a", b"")] * (MAX_PARTS + 1)), b"\n--xyz!" * 100_000, b"--xyz\r\n" + b"a" * 100_000],
    ids=["empty", "no parts", "many parts", "many false boundaries", "a head with no end"],
)
def test_bounds(body):
    with pytest.raises(ValueError):
        read_form(body, CONTENT_TYPE)
