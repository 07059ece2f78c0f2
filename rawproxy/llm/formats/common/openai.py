"""What OpenAI's two APIs have in common: errors, citations, sound, and the ways to ask for JSON."""

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Citation
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.media import Media
from rawproxy.llm.node import JsonNode
from rawproxy.llm.request import Json, JsonOutput

# OpenAI's `type` and `code` for each of ours. Codex uses the code to decide whether to wait, compact, retry or give up.
_ERRORS = {
    Code.RATE_LIMIT: ("rate_limit_error", "rate_limit_exceeded"),
    Code.CLIENT_LIMIT: ("rate_limit_error", "rate_limit_exceeded"),
    Code.QUOTA_EXCEEDED: ("insufficient_quota", "insufficient_quota"),
    Code.OVERLOADED: ("server_error", "server_is_overloaded"),
    Code.MODEL_NOT_FOUND: ("invalid_request_error", "model_not_found"),
    Code.BAD_REQUEST: ("invalid_request_error", "invalid_request"),
    Code.CONTEXT_TOO_LONG: ("invalid_request_error", "context_length_exceeded"),
    Code.CONTENT_BLOCKED: ("invalid_request_error", "content_filter"),
    Code.UNAUTHORIZED: ("invalid_request_error", "invalid_api_key"),
    Code.FORBIDDEN: ("invalid_request_error", "permission_denied"),
    Code.NOT_FOUND: ("invalid_request_error", "not_found"),
    Code.TOO_LARGE: ("invalid_request_error", "request_too_large"),
}


def error_object(failure: Failure) -> Json:
    kind, code = _ERRORS.get(failure.code, ("server_error", "server_error"))
    return {
        "message": failure.message,
        "type": kind,
        "param": failure.field,
        "code": code,
        "gateway_code": failure.code,
    }


def error_body(failure: Failure) -> tuple[str, bytes]:
    return "application/json", dumps({"error": error_object(failure)})


def url_citation(citation: Citation, offset: int = 0) -> Json:
    span = {"start_index": offset + citation.start, "end_index": offset + citation.end}
    return {"url": citation.source.url, "title": citation.source.title} | span


def read_audio(spec: JsonNode) -> Media:
    if isinstance(spec.value, str):  # Mistral names no type. A WAV file starts with "RIFF", or "UklGR" in base64.
        return Media(
            "audio", spec.path, "", "audio/wav" if spec.value.startswith("UklGR") else "audio/mpeg", spec.value
        )
    data = spec["data"]
    if ":" in data.need(str)[:8]:  # DashScope's clients may put a URL in `data`.
        return Media.at(data, "audio")
    form = spec["format"].need(str)
    return Media("audio", data.path, "", "audio/mpeg" if form == "mp3" else f"audio/{form}", data.value)


def read_output(form: JsonNode, spec: JsonNode) -> JsonOutput | None:
    """Reads a demand for JSON. `spec` holds the schema, which chat nests inside `form` and Responses does not."""
    kind = "text" if form.value is None else form["type"].one_of(("text", "json_object", "json_schema"))
    if kind != "json_schema":
        return JsonOutput() if kind == "json_object" else None
    name = spec["name"].get(str) or "answer"
    return JsonOutput(spec["schema"].get(dict), name, spec["description"].get(str), spec["strict"].get(bool))
