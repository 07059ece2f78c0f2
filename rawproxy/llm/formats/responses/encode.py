"""Writes an answer for a client of /v1/responses, streamed or whole."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Channel, CodeRun, Delta, Event, Finish, Frame, Search, Usage
from rawproxy.llm.formats.common.built_in_tools import OPENAI_ARGUMENTS
from rawproxy.llm.formats.common.decode import count
from rawproxy.llm.formats.common.encode import COMMENT, Asked, Block, BlockEncoder
from rawproxy.llm.formats.common.openai import error_object, url_citation
from rawproxy.llm.formats.responses.settings import echoed_settings
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.request import Json, present
from rawproxy.llm.stream.codec import ClientTemplate
from rawproxy.llm.tags import MARK, new_id, short_id, tag_signature
from rawproxy.pump import Counter
from rawproxy.wire import sse
from rawproxy.wire.template import Hole

# For each channel: the stem of its text events' types, the stem of its part events' types, its parts' type, and the
# member that holds its whole text.
_FORMS = {
    Channel.TEXT: ("output_text", "content_part", "output_text", "text"),
    Channel.REFUSAL: ("refusal", "content_part", "refusal", "refusal"),
    Channel.REASONING: ("reasoning_summary_text", "reasoning_summary_part", "summary_text", "text"),
    Channel.ARGUMENTS: ("function_call_arguments", "", "", "arguments"),
}
MAX_ID_CHARS = 64  # OpenAI refuses a longer `call_id` in a history.
_TIERS = ("flex", "scale", "priority")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# These failures are sent as `invalid_prompt`, since Codex retries five times unless it knows the code to be final.
_FINAL = (Code.BAD_REQUEST, Code.CONTENT_BLOCKED, Code.MODEL_NOT_FOUND)


class ResponsesEncoder(BlockEncoder):
    __slots__ = ("_before", "_created", "_first_item_id", "_own_id", "_response_id", "_sequence", "_stem", "_summary")
    kept_channels = tuple(Channel)  # The closing events repeat the whole answer.

    def __init__(self, asked: Asked, request_id: str, now: int) -> None:
        super().__init__(asked, request_id, now)
        self._response_id = new_id("resp")
        self._stem = self._response_id.partition(MARK)[2]
        self._created = False  # The client has been sent `response.created`.
        self._own_id = False  # We wrote `response.created` ourselves, so relayed events must be given our id.
        self._sequence = Counter()  # The next event's `sequence_number`. The pump takes numbers from it too.
        self._first_item_id: str | None = None  # The vendor's id for the first item, if we resume a relayed answer.
        self._before = b""  # Each delta of the open block begins with these bytes.
        self._summary = bytearray()

    def begin(self, target: str, same_dialect: bool) -> bytes:
        self._kept.value += len(self._asked.settings)
        return super().begin(target, same_dialect)

    def heartbeat(self) -> bytes:
        """Returns a `keepalive` event, since Codex does not count an SSE comment as a sign of life.

        No event may come before `response.created`. So we open the response ourselves, with an id of our own, which the
        SDKs then want throughout. A client that may come back with the id needs the vendor's, so it gets only a
        comment.
        """
        if not self._created and self._asked.stored:
            return COMMENT
        return self._opening() + self._event("keepalive")

    def delta(self, delta: Delta) -> bytes:
        if self._relaying or not self._asked.expects().summary:
            return super().delta(delta)
        if delta.channel is Channel.TEXT:
            self._count(len(delta.text))
            self._summary += delta.text.encode()
        return b""

    def event(self, event: Event) -> bytes:
        is_shown = self._relaying or not self._asked.expects().summary or isinstance(event, Usage | Finish)
        return super().event(event) if is_shown else b""

    def end(self) -> bytes:
        """Ends the answer.

        For a compaction it first adds the `compaction` item, which holds a summary that any target can read.
        """
        if self._relaying or not self._asked.expects().summary:
            return super().end()
        if not self._summary.strip():
            raise Refused(Code.UPSTREAM_ERROR, "the model wrote no summary of the conversation")
        item = {
            "type": "compaction",
            "id": new_id("cmp"),
            "encrypted_content": tag_signature("summary", self._summary.decode()),
        }
        return self._add_record(item) + super().end()

    def _fit_id(self, call_id: str) -> str:
        return short_id(call_id, MAX_ID_CHARS)

    def _records(self, run: Search | CodeRun) -> list[Json]:
        if isinstance(run, Search):
            action = {
                "type": "search",
                "query": run.query,
                "sources": [{"type": "url", "url": each.url} for each in run.sources],
            }
            return [{"type": "web_search_call", "id": new_id("ws"), "status": "completed", "action": action}]
        item = {"type": "code_interpreter_call", "id": new_id("ci"), "status": "failed" if run.failed else "completed"}
        return [
            item | {"container_id": new_id("cntr"), "code": run.code, "outputs": [{"type": "logs", "logs": run.output}]}
        ]

    def _relay(self, frame: Frame) -> bytes:
        event = frame.json
        self._sequence.value = max(self._sequence.value, count(event, "sequence_number") + 1)
        response_id = dig(event, ("response", "id"))
        if event.get("type") == "response.created":
            if self._created:
                return b""
            self._created = True
            self._response_id = response_id if isinstance(response_id, str) else self._response_id
        elif not self._created and event.get("type") in ("keepalive", "ping"):
            return COMMENT
        if self._own_id and response_id is not None:
            event["response"]["id"] = self._response_id
            frame.repaired = True
        return super()._relay(frame)

    def _adopt(self, frames: Sequence[Json]) -> bool:
        items = [each.get("item") for each in frames if each.get("type") == "response.output_item.added"]
        parts = [each for each in frames if each.get("type") == "response.content_part.added"]
        if [dig(item, ("type",)) for item in items] != ["message"] or len(parts) != 1:
            return False
        self._first_item_id = dig(items, (0, "id"))
        return True

    def _catch_up(self, frames: Sequence[Json]) -> None:
        if any(each.get("type") == "response.output_item.done" for each in frames):
            self._close()
        self._sequence.value = max(count(each, "sequence_number") for each in frames) + 1

    def _event(self, kind: str, **members: Any) -> bytes:
        self._sequence.value += 1
        return sse.event(dumps({"type": kind, **members, "sequence_number": self._sequence.value - 1}), kind)

    def _response(self, status: str, output: list[Json], **members: Any) -> Raw:
        response = {
            "id": self._response_id,
            "object": "response",
            "created_at": self._now,
            "completed_at": int(self._asked.clock() if self._asked.clock else self._now)
            if status == "completed"
            else None,
            "model": self._asked.model,
            "previous_response_id": self._asked.previous_id,
            "status": status,
            "output": output,
            "error": None,
            "incomplete_details": None,
            "service_tier": self._usage.tier if self._usage and self._usage.tier in _TIERS else "default",
            "usage": None,
        }
        settings = self._asked.settings or echoed_settings({"store": self._asked.stored})
        return Raw(b"%b,%b}" % (dumps(response | members)[:-1], settings))

    def _opening(self) -> bytes:
        if self._created:
            return b""
        self._created = self._own_id = True
        response = self._response("in_progress", [])
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def _item_id(self, block: Block) -> str:
        if self._first_item_id and block.index == 0:
            return self._first_item_id
        kind = "rs" if block.channel is Channel.REASONING else "fc" if block.call else "msg"
        return f"{kind}_{MARK}{self._stem}_{block.index}"

    def _item(self, block: Block, done: bool) -> Json:
        if block.record:
            return block.record
        item: Json = {"id": self._item_id(block), "status": self._status(block) if done else "in_progress"}
        parts = [_part(block, block.json())] if done and block.escaped else []
        if block.channel is Channel.REASONING:
            # Unsigned reasoning gets an empty tag, so that in the next turn we can tell that we made the item.
            state = (block.signature or tag_signature("unsigned", "")) if done else None
            return present(id=item["id"], type="reasoning", summary=parts, encrypted_content=state)
        if block.call is None:
            return item | {"type": "message", "role": "assistant", "content": parts}
        alias = self._alias(block)
        if alias.built_in:
            arguments = {OPENAI_ARGUMENTS[alias.name]: block.arguments() or {}}
            runner = {"execution": "client"} if alias.name == "tool_search" else {}
            return item | {"type": f"{alias.name}_call", "call_id": block.call.id} | arguments | runner
        call = item | present(call_id=block.call.id, name=alias.name, namespace=alias.namespace)
        if alias.secret:
            call["encrypted_function_args"] = []
        if alias.free_text:
            return call | {"type": "custom_tool_call", "input": block.free_text() if done else ""}
        return call | {"type": "function_call", "arguments": block.json() if done else ""}

    def _status(self, block: Block) -> str:
        return "incomplete" if self._finish in _INCOMPLETE and block is self._blocks[-1] else "completed"

    def _position_of(self, block: Block) -> Json:
        position: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.call is None:
            position["summary_index" if block.channel is Channel.REASONING else "content_index"] = 0
        return position

    def _start(self, block: Block) -> bytes:
        item = self._item(block, done=False)
        out = self._event("response.output_item.added", output_index=block.index, item=item)
        # Reasoning that is only a signature has no deltas. Nor do the calls whose input is known only at their end.
        if (block.signature and not block.escaped) or item["type"] not in ("message", "reasoning", "function_call"):
            self._before = b""
            return out
        family, part_family, _, _ = _FORMS[block.channel]
        kind = f"response.{family}.delta"
        members = {"type": kind} | self._position_of(block) | _logprobs(block, [])
        self._before = b'event: %b\ndata: %b,"delta":' % (kind.encode(), dumps(members)[:-1])
        if part_family:
            out += self._event(f"response.{part_family}.added", **self._position_of(block), part=_part(block, ""))
        return out

    def _piece(self, block: Block, text: bytes) -> bytes:
        if not self._before:
            return b""
        self._sequence.value += 1
        return b'%b%b,"sequence_number":%d}\n\n' % (self._before, text, self._sequence.value - 1)

    def _piece_template(self, block: Block) -> ClientTemplate:
        parts = self._before, Hole.TEXT, b',"sequence_number":', Hole.SEQUENCE, b"}\n\n"
        return ClientTemplate(parts if self._before else (), self._sequence)

    def _logprobs_event(self, block: Block, tokens: list[Raw]) -> bytes:
        return self._event("response.output_text.delta", **self._position_of(block), delta="", logprobs=tokens)

    def _stop(self, block: Block) -> bytes:
        position = self._position_of(block)
        item = self._item(block, done=True)
        out = b""
        if item["type"] == "custom_tool_call":
            out = self._event("response.custom_tool_call_input.delta", **position, delta=item["input"])
            out += self._event("response.custom_tool_call_input.done", **position, input=item["input"])
        elif self._before:
            family, part_family, _, member = _FORMS[block.channel]
            for at, each in enumerate(_annotations(block)):
                out += self._event(
                    "response.output_text.annotation.added", **position, annotation_index=at, annotation=each
                )
            whole = {member: block.json()} | _logprobs(block, block.logprobs) | present(name=item.get("name"))
            out += self._event(f"response.{family}.done", **position, **whole)
            if part_family:
                out += self._event(f"response.{part_family}.done", **position, part=_part(block, block.json()))
        return out + self._event("response.output_item.done", output_index=block.index, item=item)

    def _closing(self) -> bytes:
        if self._relaying:
            return b""  # The vendor's last event is the only ending that this API has.
        kind = "response.incomplete" if self._finish in _INCOMPLETE else "response.completed"
        return self._event(kind, response=self._document())

    def _document(self) -> Raw:
        if self._asked.compacts:
            return self._compaction()
        reason = _INCOMPLETE.get(self._finish)
        return self._response(
            "incomplete" if reason else "completed",
            [self._item(block, done=True) for block in self._blocks],
            incomplete_details=reason and {"reason": reason},
            usage=self._usage and _usage(self._usage),
        )

    @property
    def response_id(self) -> str:
        return self._response_id

    def so_far(self, status: str) -> bytes:
        """Returns the response as it stands now. A call whose arguments are not yet whole is left out."""
        blocks = [block for block in self._blocks if block.call is None or block.arguments() is not None]
        items = [self._item(block, done=True) for block in blocks]
        for block, item in zip(blocks, items, strict=True):
            if block is self._open and item["type"] == "message":
                item["status"] = "in_progress" if status == "in_progress" else "incomplete"
        return bytes(self._response(status, items))

    def cancel(self) -> bytes:
        """Returns the last event of a cancelled stream.

        The API has no event for a cancellation, so this is `response.incomplete` with the status `cancelled`.
        """
        return self._event("response.incomplete", response=Raw(self.so_far("cancelled")))

    def _compaction(self) -> Raw:
        compaction = {
            "id": self._response_id,
            "object": "response.compaction",
            "created_at": self._now,
            "output": [block.record for block in self._blocks],
            "usage": _usage(self._usage or Usage(0, 0)),
        }
        return Raw(dumps(compaction))

    def _error(self, failure: Failure) -> bytes:
        """Sends two events: the SDKs raise on `error`, and Codex acts on `response.failed`."""
        error = error_object(failure)
        if failure.advice_ignored and failure.code is Code.OVERLOADED:
            error["code"] = "server_error"  # Codex would give up on the usual code, though waiting may help.
        flat = {name: error[name] for name in ("code", "message", "param")}
        is_final = failure.code in _FINAL or (failure.advice_ignored and failure.code is Code.AUTH_FAILED)
        code = "invalid_prompt" if is_final else error["code"]
        out = self._opening() + self._event("error", **flat, error=error)
        return out + self._event("response.failed", response=self._response("failed", [], error=error | {"code": code}))


def _part(block: Block, text: Any) -> Json:
    _, _, kind, member = _FORMS[block.channel]
    if block.channel is not Channel.TEXT:
        return {"type": kind, member: text}
    if text == "":
        return {"type": kind, "text": "", "annotations": [], "logprobs": []}
    return {"type": kind, "text": text, "annotations": _annotations(block), "logprobs": block.logprobs}


def _annotations(block: Block) -> list[Json]:
    return [{"type": "url_citation"} | url_citation(citation) for citation in block.citations]


def _logprobs(block: Block, tokens: list[Raw]) -> Json:
    return {"logprobs": tokens} if block.channel is Channel.TEXT else {}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }
