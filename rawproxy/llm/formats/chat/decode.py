"""Turns a stream of chat completions into events, for a client of another API."""

from rawproxy.llm.events import Channel, Delta, End, Event, Frame, Search, Signature
from rawproxy.llm.formats.chat import whole
from rawproxy.llm.formats.chat.chunks import FINISHES, NO_REASON, TEXTS, ChunkDecoder, text_names
from rawproxy.llm.formats.common.decode import (
    Reading,
    RelayDecoder,
    count,
    ending,
    extras_of,
    is_done,
    logprobs,
    sources,
    string,
    url_citation,
)
from rawproxy.llm.formats.common.usage import chat_usage
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json
from rawproxy.llm.tags import tag_signature

REASONING_DETAIL = "detail"  # This kind of tagged signature holds one of OpenRouter's `reasoning_details`.


class ChatDecoder(ChunkDecoder):
    __slots__ = ("_awaits_search",)

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._awaits_search = reading.searches

    def _read_done(self) -> list[Event]:
        return [*(event for state in self._choices if state.calls for event in state.calls.finish()), End()]

    def _read_other(self, frame: Frame) -> list[Event]:
        return []

    def _read_chunk(self, frame: Frame, choices: list[Json], outcome: list[Event]) -> list[Event]:
        events: list[Event] = []
        if self._awaits_search and frame.json.get("search_results"):
            self._awaits_search = False  # The results are read only once, since Perplexity repeats them in every chunk.
            events.append(Search("", sources(frame.json["search_results"])))
        for choice in choices:
            events += self._read_choice(choice)
        if len(events) == 1 == len(choices) and isinstance(events[0], Delta) and not choices[0].get("finish_reason"):
            events[0].path = self._plain_path(choices[0])
        return events

    def _read_choice(self, choice: Json) -> list[Event]:
        state = self._state(choice)
        delta = choice["delta"]
        events: list[Event] = [Delta(delta[name], TEXTS[name]) for name in text_names(delta)]
        if details := delta.get("reasoning_details"):
            thoughts = sum(TEXTS[name] is Channel.REASONING for name in text_names(delta))
            events[thoughts:thoughts] = self._read_details(details, with_text=not thoughts)
        if events and state.calls is not None:
            events[:0] = state.calls.release()
        if choice.get("logprobs"):
            events += logprobs(dig(choice, ("logprobs", "content")))
        for annotation in delta.get("annotations") or ():
            events += url_citation(annotation.get("url_citation") or {})
        if delta.get("function_call") and not delta.get("tool_calls"):
            # `function_call` is the older form.
            delta["tool_calls"] = [{"index": 0, "function": delta["function_call"]}]
        return events + self._read_calls(state, choice)

    def _read_details(self, details: list[Json], with_text: bool) -> list[Event]:
        """Reads OpenRouter's `reasoning_details`. A signed or encrypted one becomes a Signature, for the next turn."""
        events: list[Event] = []
        for detail in details:
            if with_text and (text := string(detail.get("text") or detail.get("summary"))):
                events.append(Delta(text, Channel.REASONING))
            if detail.get("signature") or detail.get("data"):
                # The client keeps the text as reasoning, so the signature need not hold it too.
                state = {name: value for name, value in detail.items() if name != "text"}
                events.append(Signature(tag_signature(REASONING_DETAIL, dumps(state).decode(), self._vendor)))
        return events


class CompletionsDecoder(RelayDecoder):
    """Relays a stream of the older `/completions`, whose chunks have `text` where chat's have a delta.

    A whole completion has the form of one chunk, so it needs no conversion.
    """

    __slots__ = ("_unfinished", "_withhold_usage")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._unfinished = reading.choices
        self._withhold_usage = reading.withhold_usage

    def document_of(self, frames: list[Json]) -> Json:
        return whole.completion_of(frames)

    def decode(self, frame: Frame) -> list[Event]:
        if is_done(frame):
            return [End()]
        choices = frame.json.get("choices") or []
        usage = frame.json.get("usage")
        outcome: list[Event] = [chat_usage(frame.json, usage)] if usage else []
        if usage and not choices and self._withhold_usage:
            return outcome
        reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason") not in NO_REASON]
        self._unfinished -= len(reasons)
        self.finished = self._unfinished <= 0
        if len(choices) == 1 and string(choices[0].get("text")) and not extras_of(choices[0], ("index", "text")):
            return [Delta(choices[0]["text"], block=count(choices[0], "index"), path=("choices", 0, "text")), *outcome]
        frame.preamble = not any(choice.get("text") for choice in choices)
        return [frame, *outcome, *(ending(reason, FINISHES) for reason in reasons)]
