"""One mock that serves every vendor's embeddings, audio, images and reranking, and refuses what the vendor would.

The fields that a request may have are read from each vendor's SDK. Bedrock's bodies are opaque to its SDK, so those
follow its user guide.
"""

import base64
import email.parser
import email.policy
import json
import re
import struct
import typing
import zlib
from urllib.parse import unquote

from tests.support.vendor import DONE, Vendor, error, finish, sse, stream, text, usage, whole

KEY = "sk-vendor-key-0123456789"
AUDIO = [b"ID3\xff\xfb\xe4\xbd", bytes(range(256)) * 4, b"\n\ndata: \xf0\x9f"]  # None of these is whole UTF-8.
PICTURE = base64.b64encode(b"\x89PNG picture").decode()
TRANSCRIPT_USAGE = {
    "type": "tokens",
    "input_tokens": 100,
    "output_tokens": 20,
    "total_tokens": 120,
    "input_token_details": {"audio_tokens": 90, "text_tokens": 10},
}
IMAGE_USAGE = {
    "input_tokens": 50,
    "output_tokens": 1000,
    "total_tokens": 1050,
    "input_tokens_details": {"text_tokens": 10, "image_tokens": 40},
}


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


def only(members, *names):
    require(members.keys() <= set(names), f"unknown fields: {sorted(members.keys() - set(names))}")


def vector(words, size=None):
    """Each input has its own vector, with more digits than 32 bits can hold."""
    seed = zlib.crc32(ascii(words).encode())
    return [round((seed % (9973 + place)) / 9973.7 - 0.5, 12) for place in range(size or 8)]


def form_parts(body, content_type):
    """The name, file name and content of each part, as the standard library reads them."""
    head = f"Content-Type: {content_type}\r\n\r\n".encode()
    message = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + body)
    require(not message.defects, "malformed multipart body")
    return [
        (part.get_param("name", header="content-disposition"), part.get_filename(), part.get_payload(decode=True))
        for part in message.iter_parts()
    ]


def _openai_request(request, params, *required):
    """Returns the fields of a JSON or multipart request, having checked them against the SDK's type for it."""
    require(request.headers.get("authorization") == f"Bearer {KEY}", "wrong key")
    content_type = request.headers["content-type"]
    if content_type == "application/json":
        fields = request.json
    else:
        parts = form_parts(request.body, content_type)
        fields = {name.partition("[")[0]: data if file else data.decode() for name, file, data in parts}
        require([name for name, *_ in parts].count("model") == 1, "model must be given once")
    only(fields, "stream", *typing.get_type_hints(params))
    require(fields.keys() >= {"model", *required}, "a required field is missing")
    require(not fields["model"].startswith("our-"), "no such model")
    return fields


def _typed_events(*documents):
    return stream(*[b"event: %b\n%b" % (each["type"].encode(), sse(each)) for each in documents])


def speech(request):
    from openai.types.audio import SpeechCreateParams

    fields = _openai_request(request, SpeechCreateParams, "input", "voice")
    if fields.get("stream_format") != "sse":
        return stream(*AUDIO, content_type="audio/mpeg")
    deltas = [sse({"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()}) for piece in AUDIO]
    counts = {"input_tokens": 10, "output_tokens": 200, "total_tokens": 210}
    return stream(*deltas, sse({"type": "speech.audio.done", "usage": counts}), DONE)


def transcribe(request):
    from openai.types.audio.transcription_create_params import TranscriptionCreateParamsBase

    fields = _openai_request(request, TranscriptionCreateParamsBase, "file")
    if fields.get("stream") == "true":
        deltas = [sse({"type": "transcript.text.delta", "delta": piece}) for piece in ("你好", " there")]
        done = {"type": "transcript.text.done", "text": "你好 there", "usage": TRANSCRIPT_USAGE}
        return stream(*deltas, sse(done), DONE)
    if fields.get("response_format") in ("text", "srt", "vtt"):
        return whole("[music] 你好\n".encode(), content_type="text/plain; charset=utf-8")
    counts = {"type": "duration", "seconds": 90} if fields["model"] == "whisper-1" else TRANSCRIPT_USAGE
    return whole({"text": "你好 there", "usage": counts})


def translate(request):
    from openai.types.audio import TranslationCreateParams

    _openai_request(request, TranslationCreateParams, "file")
    return whole({"text": "Hello there"})


def draw(request):
    from openai.types.image_edit_params import ImageEditParamsBase
    from openai.types.image_generate_params import ImageGenerateParamsBase

    is_edit = request.target.endswith("edits")
    fields = _openai_request(request, ImageEditParamsBase if is_edit else ImageGenerateParamsBase, "prompt")
    if fields.get("stream"):
        kind = "image_edit" if is_edit else "image_generation"
        return _typed_events(
            {"type": f"{kind}.partial_image", "b64_json": PICTURE, "partial_image_index": 0},
            {"type": f"{kind}.completed", "b64_json": PICTURE, "usage": IMAGE_USAGE},
        )
    answer = {"created": 1, "data": [{"b64_json": PICTURE}] * int(fields.get("n", 1))}
    return whole(answer | ({"usage": IMAGE_USAGE} if fields["model"].startswith("gpt-") else {}))


def moderate(request):
    from openai.types import ModerationCreateParams

    fields = _openai_request(request, ModerationCreateParams, "input")
    return whole({"id": "modr-1", "model": fields["model"], "results": [{"flagged": False, "categories": {}}]})


def fill_in(request):
    require(request.json.keys() >= {"model", "prompt"}, "a required field is missing")
    if request.json.get("stream"):
        return stream(text("return "), text("a + b"), finish(), usage(7, 3), DONE)
    choice = {"index": 0, "message": {"role": "assistant", "content": "return a + b"}, "finish_reason": "stop"}
    return whole({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def rerank(request):
    fields = request.json
    only(fields, "model", "query", "documents", "top_n", "max_tokens_per_doc", "priority")
    results = [{"index": place, "relevance_score": 1 / (place + 1)} for place in range(len(fields["documents"]))]
    searches = (len(results) + 99) // 100
    return whole(
        {"id": "r1", "results": results[: fields.get("top_n")], "meta": {"billed_units": {"search_units": searches}}}
    )


def embed_openai(request):
    from openai.types import EmbeddingCreateParams

    fields = _openai_request(request, EmbeddingCreateParams, "input")
    inputs = fields["input"]
    inputs = [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
    require(len(inputs) <= 2048, "'$.input' is invalid: array length must be 2048 or less")
    data = []
    for index, each in enumerate(inputs):
        numbers = vector(each, None if "fixed" in fields["model"] else fields.get("dimensions"))
        if fields.get("encoding_format") == "base64":
            numbers = base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
        data.append({"object": "embedding", "index": index, "embedding": numbers})
    counts = {"prompt_tokens": 2 * len(inputs), "total_tokens": 2 * len(inputs)}
    return whole({"object": "list", "data": data, "model": fields["model"], "usage": counts})


def _google_vector(content, config):
    from google.genai import types

    parts = types.Content.model_validate(content).parts
    types.EmbedContentConfig.model_validate(config)
    require(parts and all(part.text or part.inline_data for part in parts), "content is empty")
    return {"values": vector("\n".join(part.text or "media" for part in parts), config.get("outputDimensionality"))}


def embed_google(request, model, method):
    at_vertex = "/projects/" in request.target
    requests = request.json["requests"] if method == "batchEmbedContents" else [request.json]
    require(len(requests) <= 100, "at most 100 requests can be in one batch")
    require("gemini" in model or not at_vertex, "this model is served at :predict")
    vectors = []
    for each in requests:
        if at_vertex:
            only(each, "content", "embedContentConfig")
            config = each.get("embedContentConfig", {})
        else:
            require(request.headers.get("x-goog-api-key") == KEY, "wrong key")
            only(each, "model", "content", "taskType", "title", "outputDimensionality", "embedContentConfig")
            require(each.get("model") == f"models/{model}", "the model must be the one in the path")
            config = {name: value for name, value in each.items() if name not in ("model", "content")}
            config |= config.pop("embedContentConfig", {})
        is_too_long = len(str(each["content"])) > 4000
        require(not is_too_long or config.get("autoTruncate") is not False, "the input token count exceeds the limit")
        vectors.append(_google_vector(each["content"], config))
    answer = {"embeddings": vectors} if method == "batchEmbedContents" else {"embedding": vectors[0]}
    if "001" not in model:  # The older model does not count tokens.
        answer["usageMetadata"] = {"promptTokenCount": 2 * len(vectors)}
    return whole(json.dumps(answer, indent=2).encode())


def embed_predict(request):
    only(request.json, "instances", "parameters")
    parameters = request.json.get("parameters", {})
    only(parameters, "outputDimensionality", "autoTruncate")
    require(len(request.json["instances"]) <= 250, "250 instance(s) is allowed per prediction")
    predictions = []
    for each in request.json["instances"]:
        only(each, "content", "task_type", "title")
        values = vector(each["content"], parameters.get("outputDimensionality"))
        predictions.append({"embeddings": {"values": values, "statistics": {"token_count": 2, "truncated": False}}})
    return whole({"predictions": predictions, "metadata": {"billableCharacterCount": 9}})


def embed_bedrock(request, model):
    fields = request.json
    if "titan" in model:
        only(fields, "inputText", *(("dimensions", "normalize") if "v2" in model else ()))
        require(isinstance(fields["inputText"], str) and fields["inputText"], "expected minLength: 1")
        require(fields.get("dimensions", 1024) in (256, 512, 1024), "only 1 subschema matches out of 2")
        return whole({"embedding": vector(fields["inputText"], fields.get("dimensions")), "inputTextTokenCount": 2})
    is_v4 = "v4" in model
    only(fields, "texts", "input_type", "truncate", *(("output_dimension",) if is_v4 else ()))
    require(len(fields["texts"]) <= 96, "expected maximum item count: 96")
    require(fields["input_type"] in ("search_document", "search_query", "classification", "clustering"), "input_type")
    require(fields.get("truncate", "NONE") in ("NONE", *(("LEFT", "RIGHT") if is_v4 else ("START", "END"))), "truncate")
    vectors = [vector(each, fields.get("output_dimension")) for each in fields["texts"]]
    answer = {"id": "e1", "embeddings": {"float": vectors} if is_v4 else vectors, "texts": fields["texts"]}
    return whole(answer, headers={"X-Amzn-Bedrock-Input-Token-Count": 2 * len(vectors)})


def embed_ollama(request):
    from ollama._types import EmbedRequest

    only(request.json, *EmbedRequest.model_fields)
    fields = EmbedRequest.model_validate(request.json)
    is_too_long = any(len(each) > 1000 for each in fields.input)
    require(not is_too_long or fields.truncate is not False, "the input length exceeds the context length")
    vectors = [vector(each, fields.dimensions) for each in fields.input]
    return whole({"model": fields.model, "embeddings": vectors, "prompt_eval_count": 2 * len(vectors)})


_VERTEX = "/v1/projects/p1/locations/global/publishers/google"
_HANDLERS = {
    "/v1/audio/speech": speech,
    "/v1/audio/transcriptions": transcribe,
    "/v1/audio/translations": translate,
    "/v1/images/(?:generations|edits)": draw,
    "/v1/moderations": moderate,
    "/v1/fim/completions": fill_in,
    "/v2/rerank": rerank,
    "/v1/embeddings": embed_openai,
    f"(?:/v1beta|{_VERTEX})/models/([^/]+):(embedContent|batchEmbedContents)": embed_google,
    f"{_VERTEX}/models/[^/]+:predict": embed_predict,
    "/model/([^/]+)/invoke": embed_bedrock,
    "/api/embed": embed_ollama,
}


class StrictVendor(Vendor):
    """`override` may return a script to play for a request, in place of the vendor's usual answer."""

    def __init__(self):
        self.override = lambda request: None
        super().__init__()

    def _play(self, peer, request):
        self.requests.append(request)
        for step in self.override(request) or self._answer(request):
            step(peer) if callable(step) else peer.send(step)

    def _answer(self, request):
        for path, handler in _HANDLERS.items():
            if found := re.fullmatch(path, request.target):
                try:
                    return handler(request, *map(unquote, found.groups()))
                except (Refusal, KeyError, ValueError) as refusal:
                    return error(400, str(refusal))
        return error(404, "no such path")
