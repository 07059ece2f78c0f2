"""Turns an answer of DashScope's native API into events."""

from rawproxy.llm.events import Channel, Delta, Event, Frame, Search
from rawproxy.llm.formats.chat.chunks import FINISHES
from rawproxy.llm.formats.chat.tool_calls import OBJECT_START, Calls
from rawproxy.llm.formats.common.decode import Reading, ending, is_done, logprobs, sources, string
from rawproxy.llm.formats.common.usage import dashscope_usage
from rawproxy.llm.jsonio import dig
from rawproxy.llm.stream.codec import Decoder

_MEMBERS = {Channel.TEXT: "content", Channel.REASONING: "reasoning_content", Channel.ARGUMENTS: "arguments"}


class DashScopeDecoder(Decoder):
    __slots__ = ("_awaits_search", "_calls")

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._calls = Calls()
        self._awaits_search = reading.searches

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        return (OBJECT_START,) if delta.channel is Channel.ARGUMENTS else ()

    def catch_up(self, delta: Delta) -> None:
        if delta.channel is Channel.ARGUMENTS:
            self._calls.catch_up(delta.text)

    def decode(self, frame: Frame) -> list[Event]:
        if is_done(frame):
            return []
        output = frame.json.get("output") or {}
        choice = (output.get("choices") or [output])[0]
        message = choice.get("message") or {"content": output.get("text")}
        content = message.get("content")
        if isinstance(content, list):
            content = "".join(string(part.get("text")) for part in content)
        texts = (message.get("reasoning_content"), Channel.REASONING), (content, Channel.TEXT)
        events: list[Event] = [Delta(string(text), channel) for text, channel in texts if text]
        events += logprobs(dig(choice, ("logprobs", "content")))
        if self._awaits_search and (pages := dig(output, ("search_info", "search_results"))):
            self._awaits_search = False
            events.insert(0, Search("", sources(pages)))
        if events:
            events[:0] = self._calls.release()
        events += self._calls.add(message.get("tool_calls") or [])
        if len(events) == 1 and isinstance(events[0], Delta) and not self._calls.must_see_all:
            events[0].path = ("output", "choices", 0, "message", _MEMBERS[events[0].channel])
        if usage := frame.json.get("usage"):
            events.append(dashscope_usage(usage))
        if (reason := string(choice.get("finish_reason"))) not in ("", "null"):
            self.finished = True
            events += [*self._calls.finish(), ending(reason, FINISHES)]
        return events
