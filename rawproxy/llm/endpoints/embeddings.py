"""A request for embeddings, in OpenAI's API or Gemini's, and how it is written for any vendor that has them.

A vendor takes only so many inputs at once. So a request is written with as many of the first inputs as the target
takes, and `Sent` says how the rest divide into parts. The gateway sends those as further calls, and joins the answers.
"""

import base64
import copy
import itertools
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.call import Call, Operation
from rawproxy.llm.endpoints.embedding_forms import (
    COHERE_INPUT_TYPES,
    FORMS,
    Batch,
    EmbeddingForm,
    Options,
    choose_form,
    google_model,
    google_path,
)
from rawproxy.llm.endpoints.relayed import Size, estimate_input
from rawproxy.llm.errors.failure import Code, Refused, Repair
from rawproxy.llm.events import Usage
from rawproxy.llm.formats.gemini.proto import ProtoNode
from rawproxy.llm.jsonio import dumps, split_array
from rawproxy.llm.node import JsonNode, Members, bad_field, need_array, peek
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json

MAX_INPUTS = 20_000
OPENAI_MAX_BYTES = 600_000  # OpenAI takes 300,000 tokens in one request, and a token is seldom under two bytes.

# Matches the start of a list of inputs. A list of numbers does not match, since it is the tokens of a single input.
_LIST_OF_INPUTS = re.compile(rb'\[\s*["\[{]')
# These fields do not affect the vectors, so a translation may leave them out.
_USER_FIELDS = ("user", "safety_identifier", "metadata")
_OPENAI_FIELDS = (
    *("model", "input", "dimensions", "encoding_format", "input_type", "task_type", "truncate"),
    *_USER_FIELDS,
)
_GEMINI_OPTIONS = ("outputDimensionality", "taskType", "title")
_GEMINI_FIELDS = {name.lower() for name in ("model", "content", "embedContentConfig", "autoTruncate", *_GEMINI_OPTIONS)}
_TASK_OF_INPUT_TYPE = {
    **{input_type: task for task, input_type in reversed(COHERE_INPUT_TYPES.items())},
    "query": "RETRIEVAL_QUERY",
    "document": "RETRIEVAL_DOCUMENT",
    "passage": "RETRIEVAL_DOCUMENT",
}
# Google's client libraries may send a task type's number, which is its position here, instead of its name.
_TASKS = (
    *("TASK_TYPE_UNSPECIFIED", "RETRIEVAL_QUERY", "RETRIEVAL_DOCUMENT", "SEMANTIC_SIMILARITY", "CLASSIFICATION"),
    *("CLUSTERING", "QUESTION_ANSWERING", "FACT_VERIFICATION", "CODE_RETRIEVAL_QUERY"),
)
_NO_TOKEN_ARRAYS = "this target takes text, not arrays of tokens; in LangChain, set check_embedding_ctx_length=False"
_decode_floats = msgspec.json.Decoder(list[float]).decode


class Sent(Struct):
    """What one request to a vendor asked for, which is all that is needed to read its answer."""

    form: str  # The vendor's form, as a key of FORMS.
    client_form: str
    first: int  # The position of its first input in the client's list.
    count: int
    # The start and end index of each batch of this call's inputs that is still to be sent.
    later_parts: list[tuple[int, int]]
    estimate: Usage
    options: Options
    as_base64: bool = False  # True if the vendor's floats must be encoded as base64 for the client.

    @property
    def is_relayed(self) -> bool:
        return self.form == self.client_form


class EmbeddingRequest(Outbound, kw_only=True):
    sent: Sent


class _Inputs(NamedTuple):
    """A call's inputs, once parsed. Each list has an item for each input."""

    texts: list[str]
    options: list[Options]
    # The inputs in Google's form, which can hold media. None unless the client used that form.
    contents: list[Json] | None = None


class EmbeddingCall(Call):
    __slots__ = ("_first", "_inputs", "_list_name", "estimate", "sent")

    def __init__(self, operation: Operation, fields: Members, headers: Mapping[str, str], marked: bool) -> None:
        super().__init__(operation, fields, headers, marked)
        self._first = 0
        self._list_name: str | None = None  # The field that lists the inputs. It is None if there is only one input.
        self._inputs = self._take_inputs()
        self.estimate = _estimate(self._inputs)
        self.sent: Sent | None = None  # Describes the request that `prepare` wrote last.

    def _take_inputs(self) -> list[Raw]:
        """Returns the inputs, unparsed. A list of them is removed from the fields, so that it is not held twice."""
        if self._operation.path == ":embedContent":
            return [Raw(dumps(self._fields))]
        if self.form == "gemini":
            name = "requests"
            need_array(self._fields, name)
        else:
            name = "input"
            written = self._fields.get(name, Raw(b"null"))
            if not _LIST_OF_INPUTS.match(memoryview(written)):
                return [written]
        inputs = split_array(bytes(self._fields.pop(name)))
        if len(inputs) > MAX_INPUTS:
            raise Refused(Code.TOO_LARGE, f"{name}: may have {MAX_INPUTS} items at most", name)
        self._list_name = name
        return inputs

    @property
    def count(self) -> int:
        return len(self._inputs)

    @property
    def size(self) -> int:
        """The total size of the call's inputs, in bytes."""
        return sum(map(len, self._inputs))

    def part(self, start: int, end: int) -> "EmbeddingCall":
        """Returns a call for some of this call's inputs."""
        part = copy.copy(self)
        part._first = self._first + start
        part._inputs = self._inputs[start:end]
        part.estimate = _estimate(part._inputs)
        return part

    def expect(self, outbound: Outbound) -> Outbound:
        assert isinstance(outbound, EmbeddingRequest)
        self.sent = outbound.sent
        return outbound

    # Writing the request.

    def prepare(
        self,
        profiles: Mapping[str, Profile],
        model: str,
        drop: frozenset[str],
        smooth: bool,
        served: frozenset[str] = frozenset(),
        cache: bool = True,
        repairs: Sequence[Repair] = (),
        adapts: bool = True,
    ) -> Outbound:
        dialect, form_name = choose_form(profiles, model, self.form)
        form = FORMS[form_name]
        profile = profiles[dialect]
        max_inputs = repaired(profile.models.traits(model), repairs).max_inputs or form.max_inputs
        max_bytes = OPENAI_MAX_BYTES if profile.vendor in ("openai", "azure") else form.max_bytes
        if form_name == self.form:
            return self._relay_inputs(dialect, model, self._divide(max_inputs, max_bytes))
        # All the inputs are checked now, and not just the first part's, so that a bad one is refused before any part is
        # paid for.
        inputs = self._read_gemini_inputs(form) if self.form == "gemini" else self._read_openai_inputs(form)
        parts = self._divide(max_inputs, max_bytes, inputs.options)
        return self._translate_inputs(dialect, form_name, model, inputs, parts)

    def _divide(self, max_inputs: int, max_bytes: int | None, options: Sequence[Options] = ()) -> list[tuple[int, int]]:
        """Splits the inputs into parts that each fit one request, and returns the start and end index of each.

        A new part also starts where `options` change, since most vendors take one set of options for a whole request.
        """
        starts = [0]
        size = 0
        for position, each in enumerate(self._inputs):
            size += len(each)
            is_full = position - starts[-1] == max_inputs or (max_bytes is not None and size > max_bytes)
            if position and (is_full or (options and options[position] != options[position - 1])):
                starts.append(position)
                size = len(each)
        return list(itertools.pairwise([*starts, self.count]))

    def _relay_inputs(self, dialect: str, model: str, parts: list[tuple[int, int]]) -> Outbound:
        """Writes the first part in the client's own form, with every field that the client sent."""
        count = parts[0][1]
        inputs = self._inputs[:count]
        options = Options()
        if self.form == "gemini":
            # Gemini wants the model named in each request of a batch, as well as in the path.
            requests = [node.need(dict) | {"model": f"models/{google_model(model)}"} for node in self._nodes(count)]
            path = google_path(model, self._operation.path.removeprefix(":"))
            body = self._fields | {"requests": requests} if self._list_name else requests[0]
            inputs = [Raw(dumps(request.get("content"))) for request in requests]
        else:
            path = "/embeddings"
            body = self._fields | {"model": model} | ({"input": inputs} if self._list_name else {})
            # The answer's vectors are checked against `dimensions` only if we know all the request's fields. A vendor's
            # own field may pack several numbers into one, which changes a vector's length.
            if self._fields.keys() <= set(_OPENAI_FIELDS):
                dimensions = peek(self._fields, "dimensions").value
                is_packed = peek(self._fields, "encoding_format").value not in (None, "float", "base64")
                options = Options(dimensions if type(dimensions) is int and dimensions > 0 and not is_packed else None)
        sent = Sent(self.form, self.form, self._first, count, parts[1:], _estimate(inputs), options)
        return EmbeddingRequest(dialect, path, list(self._headers), dumps(body), True, None, sent=sent)

    def _translate_inputs(
        self, dialect: str, form_name: str, model: str, inputs: _Inputs, parts: list[tuple[int, int]]
    ) -> Outbound:
        """Writes the first part in the vendor's form."""
        form = FORMS[form_name]
        count = parts[0][1]
        texts = inputs.texts[:count]
        contents = inputs.contents[:count] if inputs.contents else [{"parts": [{"text": text}]} for text in texts]
        options = inputs.options[0]
        path, body = form.write(Batch(model, texts, contents, options))
        encoding = peek(self._fields, "encoding_format")
        as_base64 = bool(encoding.value) and encoding.one_of(("float", "base64")) == "base64"
        estimate = _estimate([Raw(dumps(inputs.contents[:count]))] if inputs.contents else self._inputs[:count])
        sent = Sent(form_name, self.form, self._first, count, parts[1:], estimate, options, as_base64)
        # The task type is dropped, and not refused, if the model has none. Such a model's vectors serve every purpose.
        adapted = ["task_type"] if options.task and not form.has_tasks else []
        return EmbeddingRequest(
            dialect, path, [], dumps(body), False, None, adapted=adapted, beside=form.beside, sent=sent
        )

    # Reading the client's inputs.

    def _parsed(self, count: int) -> list[Any]:
        name = self._list_name or "input"
        return peek({name: Raw(dumps(self._inputs[:count]))}, name).need(list)

    def _nodes(self, count: int) -> list[ProtoNode]:
        if self._list_name is None:
            return [ProtoNode(self._parsed(1)[0])]
        return [
            ProtoNode(each, f"requests[{position}]") for position, each in enumerate(self._parsed(count), self._first)
        ]

    def _read_openai_inputs(self, form: EmbeddingForm) -> _Inputs:
        request = JsonNode({name: peek(self._fields, name).value for name in self._fields if name != "input"})
        request.refuse(*(name for name in self._fields if name not in _OPENAI_FIELDS))
        task_name = "task_type" if request.has("task_type") else "input_type"
        task = request[task_name].get(str)
        options = Options(
            dimensions=_positive(request["dimensions"], request["dimensions"].get(int)),
            task=_TASK_OF_INPUT_TYPE.get(task.lower(), task.upper()) if task else None,
            # `truncate` defaults to False, since OpenAI refuses a text that is too long and never cuts it.
            truncate=bool(request["truncate"].get(bool)),
            names=("dimensions", task_name, "title"),
        )
        texts = self._parsed(self.count)
        for text in texts:
            if text and isinstance(text, list):
                raise bad_field("input", _NO_TOKEN_ARRAYS)
            if not isinstance(text, str) or not (text or form.takes_empty_text):
                raise bad_field("input", "must be a string that is not empty, or an array of such strings")
        return _Inputs(texts, [options] * len(texts))

    def _read_gemini_inputs(self, form: EmbeddingForm) -> _Inputs:
        texts = []
        options = []
        contents = []
        for request in self._nodes(self.count):
            options.append(_gemini_options(request, form))
            parts = request["content"]["parts"].each()
            if not parts:
                raise request["content"].bad("must have parts")
            for part in parts:
                if part["text"].value is None and not form.has_media:
                    raise part.bad("this target's model takes text only")
            texts.append("\n".join(filter(None, (part["text"].get(str) for part in parts))))
            contents.append(request["content"].value)
        return _Inputs(texts, options, contents)

    # Writing the answer.

    def answer_around(self, tokens: int) -> tuple[bytes, bytes]:
        """Returns the bytes of the client's answer that go before and after the items that `write_items` writes."""
        if self.form != "gemini":
            rest = dumps({"model": self.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
            return b'{"object":"list","data":[', b"]," + rest[1:]
        usage = b',"usageMetadata":{"promptTokenCount":%d}}' % tokens
        return (b'{"embeddings":[', b"]" + usage) if self._list_name else (b'{"embedding":', usage)


def _estimate(inputs: list[Raw]) -> Usage:
    return estimate_input({}, Size.of_json(b"".join(inputs)))


def _gemini_options(request: ProtoNode, form: EmbeddingForm) -> Options:
    """Reads the options of one Gemini request. Each may be in the request itself, or in its `embedContentConfig`."""
    config = request["embedContentConfig"]
    for holder in request, config:
        holder.refuse(*(name for name in holder.get(dict) or () if name.replace("_", "").lower() not in _GEMINI_FIELDS))
    size, task, title, truncate = (
        config[name] if config[name].value is not None else request[name] for name in (*_GEMINI_OPTIONS, "autoTruncate")
    )
    if title.get(str) and not form.has_titles:
        raise title.bad("this target's model takes no title")
    dimensions = _positive(size, size.whole_number())
    return Options(dimensions, _task(task), title.get(str), truncate.get(bool), _GEMINI_OPTIONS)


def _positive(node: JsonNode, number: int | None) -> int | None:
    if number is not None and number < 1:
        raise node.bad("must be at least 1")
    return number


def _task(node: ProtoNode) -> str | None:
    is_number = type(node.value) is int and 0 <= node.value < len(_TASKS)
    task = _TASKS[node.value] if is_number else (node.get(str) or _TASKS[0]).upper()
    return None if task == _TASKS[0] else task


# Reading the vendor's answer.


def write_items(sent: Sent, vectors: Sequence[Raw]) -> bytes:
    """Returns a vendor's vectors as items of the client's list.

    Raises ValueError unless there is one vector for each input, and Refused if the vendor ignored the size asked for.
    """
    if len(vectors) != sent.count:
        raise ValueError(f"it has {len(vectors)} vectors for {sent.count} inputs")
    check_dimensions(sent, vectors[0])
    items = []
    for position, vector in enumerate(vectors, sent.first):
        written = bytes(vector) if sent.is_relayed else _in_clients_encoding(vector, sent.as_base64)
        # Whitespace is removed, since Google and OpenAI put each number on an indented line of its own.
        written = written.translate(None, b" \n")
        if sent.client_form == "gemini":
            items.append(b'{"values":%b}' % written)
        else:
            items.append(b'{"object":"embedding","index":%d,"embedding":%b}' % (position, written))
    return b",".join(items)


def check_dimensions(sent: Sent, vector: Raw) -> None:
    """Raises Refused if the vendor ignored the size that was asked for, as many self-hosted servers do."""
    if sent.options.dimensions is None:
        return
    numbers = msgspec.json.decode(vector, type=list[float] | bytes)
    size = len(numbers) // 4 if isinstance(numbers, bytes) else len(numbers)
    if size != sent.options.dimensions:
        raise sent.options.refuse_dimensions(f"this target's model ignores it, and gave vectors of {size} numbers")


def _in_clients_encoding(vector: Raw, as_base64: bool) -> bytes:
    """Returns a vector as JSON for the client. Raises ValueError if it is not a valid vector.

    Floats keep the digits that the vendor wrote. Base64 packs them as OpenAI does, in 32 bits and little-endian.
    """
    numbers = _decode_floats(vector)
    if not numbers:
        raise ValueError("a vector is empty")
    if not as_base64:
        return bytes(vector)
    try:
        return b'"%b"' % base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers))
    except OverflowError:
        raise ValueError("a number does not fit in 32 bits") from None
