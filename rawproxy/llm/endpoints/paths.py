"""The paths that lead to an endpoint unless a path route takes them, and the well-known paths that we do not serve.

They are Gemini's paths, Azure's, those of a base URL that was typed without `/v1`, and those of endpoints that an
existing config may already serve by a path route.
"""

import re
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from rawproxy.llm.endpoints.table import (
    ENDPOINTS,
    GEMINI_ENDPOINTS,
    INPUT_TOKENS,
    REALTIME,
    RELAYED_ENDPOINTS,
    Endpoint,
)

OPENAI = ENDPOINTS["/v1/chat/completions"]
GEMINI = GEMINI_ENDPOINTS["generateContent"]
COHERE_RERANK = "/v2/rerank"

_FIXED_UNDER_V1 = ("/chat/completions", "/completions", "/embeddings", "/responses", "/responses/compact", "/rerank")
_YIELDING = {INPUT_TOKENS.path: INPUT_TOKENS, **RELAYED_ENDPOINTS, REALTIME.path: REALTIME}
_OPENAI_ENDPOINTS = {path: ENDPOINTS[f"/v1{path}"] for path in _FIXED_UNDER_V1} | _YIELDING
_OPENAI_BASES = ("/openai/v1", "/openai", "")
_GEMINI_METHODS = [method for method in GEMINI_ENDPOINTS if "?" not in method]

_OPENAI_CALL = re.compile(f"(?:/openai/v1|/openai|/v1||/openai/deployments/(.+?))({'|'.join(_OPENAI_ENDPOINTS)})")
# Matches a Gemini call. The method must have a capital letter, so that a model's tag, as in qwen:7b, is not taken for
# one.
_GEMINI_CALL = re.compile(r"/v1(?:beta|alpha)?/models/(.+)(?::|%3A)([a-z]{3,}(?:[A-Z][a-z]+)+)")
_MODELS = re.compile(r"(?:(/v1beta|/v1alpha)|/openai/v1|/openai|/v1|)/models(?:/(.+))?")
# The paths that this module matches, as `rawproxy check` shows them.
_SHOWN_PATHS = (
    *(f"/{version}/models/MODEL:{method}" for version in ("v1beta", "v1") for method in _GEMINI_METHODS),
    "/v1beta/models",
    "/openai/deployments/MODEL/...",
    *(base + path for base in _OPENAI_BASES for path in (*_OPENAI_ENDPOINTS, "/models")),
    "/v1/models/MODEL",
    "/v1/responses/ID",
    *(f"/v1{path}" for path in _YIELDING),
    COHERE_RERANK,
)
# A response's id goes into the vendor's URL, so it may hold no character that could lead to another path there.
_RESPONSE_ID = "[A-Za-z0-9][-A-Za-z0-9_.:=]{0,511}"
STORED_RESPONSE = re.compile(
    f"(?:/openai/v1|/openai|/v1|)/responses/(?P<id>{_RESPONSE_ID})(?P<action>/input_items|/cancel|)/?"
)

_UNDER_OPENAI = "(?:/openai/v1|/openai|/v1)"
_UNDER_GEMINI = "(?:/upload)?/v1(?:beta|alpha)"
# The well-known paths that we do not serve. Each key is the name that our 404 message uses, and each value matches the
# start of the paths.
_UNSERVED = {
    "files and uploads": rf"(?:{_UNDER_OPENAI}|{_UNDER_GEMINI})/(?:files|uploads|containers|skills)",
    "batches": rf"(?:{_UNDER_OPENAI}|{_UNDER_GEMINI}|/v1/messages)/batches",
    "assistants and vector stores": rf"{_UNDER_OPENAI}/(?:assistants|threads|vector_stores|conversations)",
    "fine-tuning and evals": rf"{_UNDER_OPENAI}/(?:fine_tuning|evals)|{_UNDER_GEMINI}/tunedModels",
    "videos": rf"{_UNDER_OPENAI}/videos",
    "image variations": rf"{_UNDER_OPENAI}/images/variations",
    "a vendor's voices": rf"{_UNDER_OPENAI}/audio/(?:voices|voice_consents|models)",
    "Realtime over WebRTC or SIP": rf"{_UNDER_OPENAI}/realtime/\w+",
    "a vendor's administration": rf"{_UNDER_OPENAI}/organizations?",
    "OCR": r"/v1/ocr",
    "this part of Gemini's API": rf"{_UNDER_GEMINI}/\w+|/v1/models/.+:\w+|/ws/google\.[\w.]+",
    "Vertex's own paths": r"/v1(?:beta1)?/(?:projects|publishers)",
    "Cohere's API, except for rerank": r"/v[12]/(?:chat|embed|classify|tokenize)",
    "Ollama's own API": r"/api/(?:chat|generate|embed|embeddings|tags|show|ps|version)",
    "Bedrock's own API": r"/model/.+/(?:invoke|converse)[a-z-]*",
}
_UNSERVED_PATTERNS = {what: re.compile(f"(?:{start})(?:/|$)") for what, start in _UNSERVED.items()}


class PathMatch(NamedTuple):
    endpoint: Endpoint  # Its `model` is set if the path names one.
    # True if the request lists or describes models. `endpoint` then only says which API to answer in.
    lists: bool = False


def match_path(target: str) -> PathMatch | None:
    """Returns the endpoint that a request's path and query (`target`) lead to, or None if there is none."""
    path, _, query = target.partition("?")
    path = path.removesuffix("/")
    if found := _GEMINI_CALL.fullmatch(path):
        method = found[2]
        if method == "streamGenerateContent" and "sse" in parse_qs(query).get("alt", ()):
            method += "?alt=sse"
        endpoint = GEMINI_ENDPOINTS.get(method)
        return PathMatch(_for_model(endpoint, found[1])) if endpoint else None
    if found := _MODELS.fullmatch(path):
        return PathMatch(_for_model(GEMINI if found[1] else OPENAI, found[2]), lists=True)
    if found := _OPENAI_CALL.fullmatch(path):
        return PathMatch(_for_model(_OPENAI_ENDPOINTS[found[2]], found[1]))
    return PathMatch(_OPENAI_ENDPOINTS["/rerank"]) if path == COHERE_RERANK else None


def _for_model(endpoint: Endpoint, model: str | None) -> Endpoint:
    return endpoint if model is None else replace(endpoint, model=unquote(model))


def unserved_at(path: str) -> str | None:
    """Returns what a well-known path that we do not serve is for, or None for any other path."""
    return next((what for what, pattern in _UNSERVED_PATTERNS.items() if pattern.match(path)), None)


def is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def hidden_by(prefix: str) -> list[str]:
    """Returns the model endpoints' paths that a path route with this prefix would take over, wholly or in part."""
    return [
        path
        for path in _SHOWN_PATHS
        if is_under(path, prefix) or ("/MODEL" in path and is_under(prefix, path.partition("/MODEL")[0]))
    ]
