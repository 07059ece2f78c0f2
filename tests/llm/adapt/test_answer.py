"""The way back gives the same result wherever the vendor cuts its text."""

import itertools
import pickle
import random

import pytest

from rawproxy.llm.adapt.answer import MAX_HELD_CHARS, RestoringDecoder
from rawproxy.llm.adapt.undo import Undo
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.events import Channel, Delta, Finish, Frame, ToolCall
from rawproxy.llm.stream.codec import Decoder


class Scripted(Decoder):
    def decode(self, frame):
        return [frame.json]


def restored(events, **undo):
    decoder = RestoringDecoder(Scripted(), Undo(**undo), [])
    return [out for event in events for out in decoder.decode(Frame("", b"", event))]


def cuts(text):
    """In one piece, by characters, and at each pair of places."""
    yield list(text)
    for first, second in itertools.combinations_with_replacement(range(len(text)), 2):
        yield [piece for piece in (text[:first], text[first:second], text[second:]) if piece]


def text_of(events, channel=Channel.TEXT):
    deltas = [event for event in events if isinstance(event, Delta)]
    assert all(delta.text for delta in deltas)
    return "".join(delta.text for delta in deltas if delta.channel is channel)


@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        ("<think>Two and two.</think>Four.", "Two and two.", "Four."),
        ("\n<think>a < b </th</think>\n\nc <think>", "a < b </th", "c <think>"),
        ("<think>cut short </thi", "cut short </thi", ""),
        ("Use <think>a</think>.", "", "Use <think>a</think>."),
        (" <thin", "", " <thin"),
    ],
)
def test_think_tags(text, thought, answer):
    for pieces in cuts(text):
        events = restored([*map(Delta, pieces), Finish("stop")], think_tags=True)
        assert (text_of(events, Channel.REASONING), text_of(events), events[-1]) == (thought, answer, Finish("stop"))


def test_the_fast_path_is_closed_only_while_a_step_must_see_the_text():
    def paths(**undo):
        return [event.path for event in restored([Delta(text, path=("a",)) for text in "ab"], **undo)]

    assert (paths(think_tags=True), paths(stops=["x"])) == ([None, ("a",)], [None, None])
    assert paths(names={"a": "b"}) == [("a",), ("a",)]


def test_stop_sequences_end_the_text_as_if_it_came_a_character_at_a_time():
    rng = random.Random(1)
    for _ in range(150):
        text, *stops = ("".join(rng.choices("abc", k=size)) for size in (9, 2, 3, 4))
        ends = ((end, stop) for end in range(10) for stop in stops[::-1] if text[:end].endswith(stop))
        end, stop = next(ends, (9, ""))
        for pieces in cuts(text):
            events = restored([*map(Delta, pieces), Finish("length")], stops=stops)
            assert text_of(events) == text[: end - len(stop)]
            (finish,) = [event for event in events if isinstance(event, Finish)]
            assert finish == (Finish("stop", stop) if stop else Finish("length"))


def test_a_stop_sequence_is_not_sought_in_reasoning_or_arguments():
    events = [Delta("HALT", Channel.REASONING), Delta("HA"), ToolCall(1, "c", "f"), Delta("HALT", Channel.ARGUMENTS, 1)]
    assert restored(events, stops=["HALT"]) == events


@pytest.mark.parametrize(
    ("sent", "got"),
    [
        ('{"input": {"n": 1.10}}', '{"n": 1.10}'),
        ('{"path": "a"}', '{"path": "a"}'),
        ('{"input": {"pa', '{"input": {"pa'),
    ],
)
def test_a_call_gets_its_name_back_and_loses_its_wrapper(sent, got):
    for pieces in cuts(sent):
        deltas = [Delta(piece, Channel.ARGUMENTS, 1) for piece in pieces]
        events = restored([ToolCall(1, "c", "a_b"), *deltas, Finish("stop")], names={"a_b": "a.b"}, wrapped={"a.b"})
        assert (events[0].name, text_of(events, Channel.ARGUMENTS)) == ("a.b", got)


def test_held_arguments_are_bounded():
    with pytest.raises(Refused):
        restored([ToolCall(1, "c", "f"), Delta("x" * (MAX_HELD_CHARS + 1), Channel.ARGUMENTS, 1)], wrapped={"f"})


def test_it_reports_to_the_same_list_after_a_trip_to_another_process():
    adapted = []
    decoder = RestoringDecoder(Scripted(), Undo(think_tags=True), adapted)
    decoder, adapted = pickle.loads(pickle.dumps((decoder, adapted)))
    decoder.decode(Frame("", b"", Delta("<think>a")))
    assert adapted == ["think_tags"]
