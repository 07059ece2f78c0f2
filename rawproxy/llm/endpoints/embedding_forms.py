"""Each vendor's form of a request for embeddings: how it is written, how much it takes, and how its answer is read.

A writer raises Refused, naming the field, for an option that its vendor lacks. A reader leaves each vector as the JSON
that the vendor wrote.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from rawproxy.llm.endpoints.relayed import OPENAI_DIALECTS
from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.jsonio import dumps, split_array, split_object
from rawproxy.llm.node import bad_field
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json, present


class Options(Struct, frozen=True):
    """The options that a client set for one input's vector."""

    dimensions: int | None = None
    task: str | None = None  # One of Gemini's task types, such as RETRIEVAL_QUERY.
    title: str | None = None
    truncate: bool | None = None  # Whether a text that is too long may be cut. None leaves that to the vendor.
    # The client's own names for `dimensions`, `task` and `title`, so that a refusal names the field as the client wrote
    # it.
    names: tuple[str, str, str] = ("dimensions", "input_type", "title")

    def refuse_dimensions(self, reason: str) -> Refused:
        return bad_field(self.names[0], reason)


class Batch(NamedTuple):
    """The inputs of one request to a vendor, which all have the same options."""

    model: str
    texts: list[str]
    contents: list[Json]  # The same inputs in Google's form, which can hold media too.
    options: Options


class Vectors(NamedTuple):
    vectors: Sequence[Raw]  # The vectors are in the order of the inputs.
    usage: Any  # The usage in OpenAI's form. It is None or zero if the vendor did not count tokens.
    model: Any = None  # The model that answered, if the vendor says.
    was_reordered: bool = False  # True if the vendor listed the vectors in another order than the inputs.

    @classmethod
    def counted(cls, vectors: Sequence[Raw], tokens: int) -> "Vectors":
        return cls(vectors, {"prompt_tokens": tokens})


@dataclass(frozen=True, slots=True)
class EmbeddingForm:
    write: Callable[[Batch], tuple[str, Json]]  # Returns the request's path and body.
    read: Callable[[bytes], Vectors]  # Parses an answer. Raises ValueError if it is not a list of vectors.
    max_inputs: int
    max_bytes: int | None = None  # The most bytes of input in one request. It stands in for a vendor's limit on tokens.
    has_tasks: bool = False
    has_titles: bool = False
    has_media: bool = False
    takes_empty_text: bool = False
    beside: str = ""  # A suffix to remove from the base URL, if it is there, before the path is added.


# OpenAI, and all who copy it.


def _write_openai(batch: Batch) -> tuple[str, Json]:
    return "/embeddings", present(model=batch.model, input=batch.texts, dimensions=batch.options.dimensions)


class _OpenAiItem(Struct):
    embedding: Raw
    index: int | None = None


class _OpenAiAnswer(Struct):
    data: list[_OpenAiItem]
    usage: Any = None
    model: Any = None


def _read_openai(body: bytes) -> Vectors:
    answer = msgspec.json.decode(body, type=_OpenAiAnswer)
    items = sorted(answer.data, key=lambda item: item.index or 0)  # Google leaves out an index of 0.
    indexes = [item.index or 0 for item in items]
    if any(indexes) and indexes != list(range(len(items))):
        raise ValueError("its indexes do not count from 0")
    was_reordered = indexes != [item.index or 0 for item in answer.data]
    return Vectors([item.embedding for item in items], answer.usage, answer.model, was_reordered)


def with_items_in_order(body: bytes) -> bytes:
    """Sorts the items of an answer in OpenAI's form by `index`, since most clients go by an item's position."""
    answer = split_object(body)
    items = split_array(bytes(answer["data"]))
    items.sort(key=lambda item: msgspec.json.decode(item, type=_OpenAiItem).index or 0)
    return dumps(answer | {"data": items})


# Google. Its own API and Vertex share a form for Gemini's models. Vertex serves its older models at `:predict`.


def google_model(model: str) -> str:
    return model.removeprefix("publishers/").removeprefix("google/").removeprefix("models/")


def google_path(model: str, method: str) -> str:
    return f"/models/{quote(google_model(model), safe='')}:{method}"


def _google_config(options: Options) -> Json:
    return present(taskType=options.task, title=options.title, outputDimensionality=options.dimensions)


def _write_gemini(batch: Batch) -> tuple[str, Json]:
    shared = {"model": f"models/{google_model(batch.model)}", **_google_config(batch.options)}
    if batch.options.truncate is not None:
        # The other options stay outside this object, since `gemini-embedding-001` is reported to ignore them in it.
        shared["embedContentConfig"] = {"autoTruncate": batch.options.truncate}
    requests = [{"content": content, **shared} for content in batch.contents]
    return google_path(batch.model, "batchEmbedContents"), {"requests": requests}


def _write_vertex(batch: Batch) -> tuple[str, Json]:
    config = _google_config(batch.options) | present(autoTruncate=batch.options.truncate)
    shared = {"embedContentConfig": config} if config else {}
    requests = [{"content": content, **shared} for content in batch.contents]
    if len(requests) == 1:
        return google_path(batch.model, "embedContent"), requests[0]
    return google_path(batch.model, "batchEmbedContents"), {"requests": requests}


def _write_predict(batch: Batch) -> tuple[str, Json]:
    options = batch.options
    instances = [present(content=text, task_type=options.task, title=options.title) for text in batch.texts]
    parameters = present(outputDimensionality=options.dimensions, autoTruncate=options.truncate)
    return google_path(batch.model, "predict"), {"instances": instances, "parameters": parameters}


class _GoogleStatistics(Struct):
    token_count: float = 0


class _GoogleEmbedding(Struct):
    values: Raw
    statistics: _GoogleStatistics | None = None


class _Prediction(Struct):
    embeddings: _GoogleEmbedding


class _GoogleUsage(Struct, rename="camel"):
    prompt_token_count: int = 0


class _GoogleAnswer(Struct, rename="camel"):
    embedding: _GoogleEmbedding | None = None
    embeddings: list[_GoogleEmbedding] = []
    predictions: list[_Prediction] = []
    usage_metadata: _GoogleUsage | None = None


def _read_google(body: bytes) -> Vectors:
    answer = msgspec.json.decode(body, type=_GoogleAnswer)
    items = [answer.embedding] if answer.embedding else answer.embeddings
    items = items or [prediction.embeddings for prediction in answer.predictions]
    tokens = answer.usage_metadata.prompt_token_count if answer.usage_metadata else 0
    tokens = tokens or int(sum(item.statistics.token_count for item in items if item.statistics))
    return Vectors.counted([item.values for item in items], tokens)


# Bedrock. Each maker's models take a body of their own at `invoke`.

COHERE_INPUT_TYPES = {
    "RETRIEVAL_DOCUMENT": "search_document",
    "RETRIEVAL_QUERY": "search_query",
    "CLASSIFICATION": "classification",
    "CLUSTERING": "clustering",
    "SEMANTIC_SIMILARITY": "clustering",
    **dict.fromkeys(("QUESTION_ANSWERING", "FACT_VERIFICATION", "CODE_RETRIEVAL_QUERY"), "search_query"),
}


def _invoke(model: str) -> str:
    return f"/model/{quote(model, safe='')}/invoke"


def _dimensions(options: Options, fixed: int, choices: Sequence[int] = ()) -> int | None:
    """Returns the size to ask a model for, or None to leave it at its usual size, which is `fixed`."""
    if options.dimensions in (None, fixed):
        return None
    if options.dimensions not in choices:
        sizes = ", ".join(map(str, (*choices, fixed)))
        raise options.refuse_dimensions(f"this model has vectors of these sizes only: {sizes}")
    return options.dimensions


def _write_titan(batch: Batch) -> tuple[str, Json]:
    body: Json = {"inputText": batch.texts[0]}
    if "titan-embed-image" in batch.model:
        if size := _dimensions(batch.options, 1024, (256, 384)):
            body["embeddingConfig"] = {"outputEmbeddingLength": size}
    elif "titan-embed-text-v1" in batch.model or "titan-embed-g1" in batch.model:
        _dimensions(batch.options, 1536)
    else:
        body |= present(dimensions=_dimensions(batch.options, 1024, (256, 512)))
    return _invoke(batch.model), body


class _TitanAnswer(Struct, rename="camel"):
    embedding: Raw
    input_text_token_count: int = 0


def _read_titan(body: bytes) -> Vectors:
    answer = msgspec.json.decode(body, type=_TitanAnswer)
    return Vectors.counted([answer.embedding], answer.input_text_token_count)


def _write_cohere(batch: Batch) -> tuple[str, Json]:
    options = batch.options
    is_v3 = "-v3" in batch.model
    input_type = COHERE_INPUT_TYPES.get(options.task or "RETRIEVAL_DOCUMENT")
    if input_type is None:
        raise bad_field(options.names[1], "Cohere's models have no such type of input")
    body = present(
        texts=batch.texts,
        input_type=input_type,
        output_dimension=_dimensions(options, 1024) if is_v3 else _dimensions(options, 1536, (256, 512, 1024)),
        truncate={None: None, False: "NONE", True: "END" if is_v3 else "RIGHT"}[options.truncate],
    )
    return _invoke(batch.model), body


class _CohereAnswer(Struct):
    embeddings: list[Raw] | dict[str, list[Raw]]  # Cohere's v4 may key the vectors by number type, such as "float".


def _read_cohere(body: bytes) -> Vectors:
    """Reads Cohere's vectors. The usage is None, since Bedrock gives the tokens in a header and not in the body."""
    # Surrogate escapes are replaced, since the answer repeats the inputs and msgspec refuses a lone surrogate.
    body = body.replace(rb"\ud", rb"\u0")
    embeddings = msgspec.json.decode(body, type=_CohereAnswer).embeddings
    return Vectors(embeddings if isinstance(embeddings, list) else embeddings.get("float", []), None)


# Ollama.


def _write_ollama(batch: Batch) -> tuple[str, Json]:
    options = batch.options
    body: dict[str, Any] = {"model": batch.model, "input": batch.texts}
    return "/api/embed", body | present(dimensions=options.dimensions, truncate=options.truncate)


class _OllamaAnswer(Struct):
    embeddings: list[Raw]
    prompt_eval_count: int = 0


def _read_ollama(body: bytes) -> Vectors:
    answer = msgspec.json.decode(body, type=_OllamaAnswer)
    return Vectors.counted(answer.embeddings, answer.prompt_eval_count)


# Vertex takes 20,000 tokens in one request. Two bytes to a token allows for Chinese, and for code.
_VERTEX_BYTES = 40_000
_BEDROCK_CHAT = "/openai/v1"  # Bedrock has no embeddings under this path, so it is removed from a base URL.
_GOOGLES: dict[str, Any] = {"has_tasks": True, "has_titles": True}
FORMS = {
    "openai": EmbeddingForm(_write_openai, _read_openai, 2048),
    "gemini": EmbeddingForm(_write_gemini, _read_google, 100, **_GOOGLES, has_media=True),
    "vertex": EmbeddingForm(_write_vertex, _read_google, 100, _VERTEX_BYTES, **_GOOGLES, has_media=True),
    "vertex-single": EmbeddingForm(_write_vertex, _read_google, 1, **_GOOGLES),
    "predict": EmbeddingForm(_write_predict, _read_google, 250, _VERTEX_BYTES, **_GOOGLES),
    "titan": EmbeddingForm(_write_titan, _read_titan, 1, beside=_BEDROCK_CHAT),
    "cohere": EmbeddingForm(_write_cohere, _read_cohere, 96, has_tasks=True, beside=_BEDROCK_CHAT),
    "ollama": EmbeddingForm(_write_ollama, _read_ollama, 2048, takes_empty_text=True),
}


def choose_form(profiles: Mapping[str, Profile], model: str, client_form: str) -> tuple[str, str]:
    """Returns the dialect whose address is used, and the form to write. Raises Refused if the target has none."""
    name = model.lower()
    at_bedrock = next(
        (each for each in profiles if each.startswith("bedrock") or profiles[each].vendor == "bedrock"), None
    )
    like_openai = next((dialect for dialect in profiles if dialect in OPENAI_DIALECTS), None)
    if at_bedrock and "titan-embed" in name:
        return at_bedrock, "titan"
    if at_bedrock and "cohere.embed" in name:
        return at_bedrock, "cohere"
    if "ollama" in profiles:  # Ollama's own API is preferred, since its OpenAI endpoint silently cuts a long text.
        return "ollama", "ollama"
    if "gemini" in profiles and profiles["gemini"].vendor == "vertex":
        # Vertex has three forms. Google's own SDK chooses among them by these same words in the model's name.
        return "gemini", "vertex-single" if "maas" in name else "vertex" if "gemini" in name else "predict"
    if "gemini" in profiles and (client_form == "gemini" or like_openai is None):
        return "gemini", "gemini"
    if like_openai:
        return like_openai, "openai"
    if at_bedrock:
        raise bad_field("model", "of Bedrock's models, only Titan's and Cohere's can give embeddings here")
    raise bad_field("model", "this endpoint needs a target that speaks openai, responses, gemini, bedrock or ollama")
