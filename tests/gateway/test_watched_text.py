"""Text that a decoder watches stays on the fast path, and gives the client what parsing every frame would."""

import json
import random

import pytest

from fuzz.pump import CLIENTS, PUMPS, Answer, agrees
from rawproxy.wire.body import chunk
from tests.llm.call_markup import MARKUP
from tests.llm.drive import documents
from tests.llm.random_streams import in_reads
from tests.support.vendor import DONE, finish, frame, role

PROSE = "Some ordinary words, 你好, which go on for a while."
PIECES = [
    *(PROSE, f"{PROSE}\n", f"{PROSE}\n\n{PROSE}\n", "\n", "\r\n", " ", "    ", "\t", "> ", "a < b", "c[0]"),
    *("\n```\n", "\n```py\n", "\n~~~\n", "`", "<think>", "</think>", "\n</think>", "<tool_call>\n", "</tool_call>"),
]
ENDINGS = [*MARKUP.values(), '{"name": "read", "arguments": {}}', 'functools[{"name": "read"}]', "[read()]"]


def reads_of(deltas, rng):
    """Some vendors tell the usage in every frame, and those written in Go escape `<`."""
    has_usage, is_go = rng.random() < 0.3, rng.random() < 0.3
    frames = [
        frame(delta, **({"usage": {"prompt_tokens": 1, "completion_tokens": at}} if has_usage else {}))
        for at, delta in enumerate(deltas)
    ]
    frames = [each.replace(b"<", rb"\u003c") if is_go else each for each in frames]
    return in_reads([*map(chunk, [role(), *frames, finish(), DONE])], rng)


def tokens(text, rng):
    while text:
        size = rng.randint(1, 7)
        yield text[:size]
        text = text[size:]


@pytest.mark.parametrize("client", CLIENTS)
def test_random_markdown_and_markup_read_the_same_on_every_path(client):
    calls = 0
    for seed in range(60):
        rng = random.Random(f"{client}{seed}")
        opening = rng.choice(["", PROSE, f"<think>{PROSE}"])
        text = "".join([opening, *rng.choices(PIECES, k=6), rng.choice(["\n", "</think>"]), rng.choice(ENDINGS)])
        reads = reads_of([{"content": token} for token in tokens(text, rng)], rng)
        traits = {"text_tool_calls": True, "think_tags": seed % 2 == 0}
        agrees(client, "openai", reads, rng.choice(["off", "coalesce"]), **traits)
        sent = b"".join(Answer(PUMPS[0], client, "openai", **traits).play(reads).writes)
        calls += b"call_rawproxy" in sent or b"functionCall" in sent
    assert 10 < calls < 50


@pytest.mark.parametrize("pump", PUMPS, ids=["default", "twin"])
@pytest.mark.parametrize("client", ["openai", "anthropic"])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_prose_and_code_are_pumped_and_little_of_them_is_kept(pump, client, opening):
    text = opening + f"{PROSE}\n\n```py\nprint(1)\n```\n" * 40
    reads = [chunk(frame({"content": token})) for token in tokens(text, random.Random(0))]
    answer = Answer(pump, client, "openai", text_tool_calls=True, think_tags=True).play(reads)
    assert answer.pumped > len(reads) - 15
    assert len(answer.reading.shape().unseen) < 1100


ARGUMENTS = {"path": 'a } {"b" {', "edits": [{"old": "}"}, {"new": {"deep": 1}}], "more": {"path": "x"}}


def pieces_of(texts):
    first = {"index": 0, "id": "c", "function": {"name": "read", "arguments": ""}}
    later = [{"index": 0, "function": {"arguments": text}} for text in texts]
    return [{"tool_calls": [piece]} for piece in (first, *later)]


def arguments_sent(reads):
    calls = {}
    for event in documents(b"".join(Answer(PUMPS[0], "openai", "openai").play(reads).writes)):
        for piece in event["choices"][0]["delta"].get("tool_calls", ()):
            calls[piece["index"]] = calls.get(piece["index"], "") + piece["function"]["arguments"]
    return [json.loads(text) for text in calls.values()]


@pytest.mark.parametrize("separators", [None, (",", ":")])
def test_arguments_that_come_again_whole_after_their_fragments_count_once(separators):
    for seed in range(20):
        rng = random.Random(seed)
        fragments = list(tokens(json.dumps(ARGUMENTS), rng))
        reads = reads_of(pieces_of([*fragments, json.dumps(ARGUMENTS, separators=separators)]), rng)
        assert arguments_sent(reads) == [ARGUMENTS]
        agrees("anthropic", "openai", reads)


def test_a_nested_object_in_one_piece_is_no_repeat_and_other_arguments_are_another_call():
    texts = ['{"', "a", '":', "[", "1", ",", '{"a":1}', ",", '{"a":2}', "]", "}", '{"b"', ":", "3}"]
    assert arguments_sent(reads_of(pieces_of(texts), random.Random(0))) == [{"a": [1, {"a": 1}, {"a": 2}]}, {"b": 3}]
