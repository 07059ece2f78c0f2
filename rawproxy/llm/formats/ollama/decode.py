"""Turns an answer of Ollama's native API into events."""

from rawproxy.llm.events import Channel, Delta, End, Event, Frame, Usage
from rawproxy.llm.formats.common.decode import Reading, count, ending, logprobs, string, whole_call
from rawproxy.llm.stream.codec import Decoder

_TEXTS = {"thinking": Channel.REASONING, "content": Channel.TEXT}


class OllamaDecoder(Decoder):
    __slots__ = ("_calls",)
    ndjson = True

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._calls = 0

    def decode(self, frame: Frame) -> list[Event]:
        line = frame.json
        message = line.get("message") or {}
        names = [name for name in _TEXTS if string(message.get(name))]
        if len(names) == 1 and not (message.get("tool_calls") or line.get("done") or line.get("logprobs")):
            return [Delta(message[names[0]], _TEXTS[names[0]], path=("message", names[0]))]
        events: list[Event] = [Delta(message[name], _TEXTS[name]) for name in names]
        events += logprobs(line.get("logprobs"))
        for call in message.get("tool_calls") or ():
            self._calls += 1
            events += whole_call(self._calls, call | call["function"], call["function"].get("arguments"))
        if line.get("done"):
            if "eval_count" in line or "prompt_eval_count" in line:
                events.append(Usage(count(line, "prompt_eval_count"), count(line, "eval_count")))
            events += [ending(string(line.get("done_reason")), {"length": "length"}), End()]
        return events
