"""Turns an answer of the custom dialect into events."""

from rawproxy.llm.events import Delta, End, Event, Frame, Usage
from rawproxy.llm.formats.common.decode import Reading, count, string
from rawproxy.llm.jsonio import dig
from rawproxy.llm.stream.codec import Decoder


class CustomDecoder(Decoder):
    __slots__ = ("_seen", "_spec", "_usage")

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        assert reading.profile.stream is not None
        self._spec = reading.profile.stream
        self._seen = 0  # The number of characters passed on so far, if each event repeats all the text.
        self._usage = Usage(0, 0)

    def decode(self, frame: Frame) -> list[Event]:
        spec = self._spec
        done = self._is_last(frame)
        if frame.json is None and not done and not frame.name:
            raise ValueError("not JSON")
        events: list[Event] = []
        text = string(dig(frame.json, spec.text))
        if spec.cumulative:
            text = text[self._seen :]
            self._seen += len(text)
        if text:
            events.append(Delta(text, path=None if spec.cumulative or done else spec.text))
        tokens_in, tokens_out = (
            count(frame.json, *path) if path else 0 for path in (spec.usage_input, spec.usage_output)
        )
        if tokens_in or tokens_out:
            self._usage = Usage(tokens_in or self._usage.input, tokens_out or self._usage.output)
            events.append(self._usage)
        return [*events, End()] if done else events

    def _is_last(self, frame: Frame) -> bool:
        spec = self._spec
        if frame.name == spec.done_event or frame.data.strip() == (spec.done_data or "[DONE]").encode():
            return True
        return bool(spec.done_field and dig(frame.json, spec.done_field) not in (None, False, "", "null", "false"))
