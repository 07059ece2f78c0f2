"""The other ways to an endpoint: Gemini's paths, Azure's, and those of a base URL that was typed without `/v1`.

Each of them yields to a path route that matches it.
"""

import re
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from rawproxy.llm.endpoints.table import ENDPOINTS, GEMINI_ENDPOINTS, INPUT_TOKENS, Endpoint

OPENAI = ENDPOINTS["/v1/chat/completions"]
GEMINI = GEMINI_ENDPOINTS["generateContent"]

_SHARED = ("/chat/completions", "/completions", "/embeddings", "/responses", "/responses/compact")
_OPENAI_ENDPOINTS = {path: ENDPOINTS[f"/v1{path}"] for path in _SHARED} | {INPUT_TOKENS.path: INPUT_TOKENS}
_OPENAI_BASES = ("/openai/v1", "/openai", "")
_METHODS = [method for method in GEMINI_ENDPOINTS if "?" not in method]

_OPENAI_CALL = re.compile(f"(?:/openai/v1|/openai|/v1||/openai/deployments/(.+?))({'|'.join(_OPENAI_ENDPOINTS)})")
_GEMINI_CALL = re.compile(
    r"/v1(?:beta|alpha)?/models/(.+)(?::|%3A)([a-z]{3,}(?:[A-Z][a-z]+)+)"
)  # a tag, as in qwen:7b, is none
_MODELS = re.compile(r"(?:(/v1beta|/v1alpha)|/openai/v1|/openai|/v1|)/models(?:/(.+))?")
_AS_SHOWN = (
    *(f"/{version}/models/MODEL:{method}" for version in ("v1beta", "v1") for method in _METHODS),
    "/v1beta/models",
    "/openai/deployments/MODEL/...",
    *(base + path for base in _OPENAI_BASES for path in (*_OPENAI_ENDPOINTS, "/models")),
    "/v1/models/MODEL",
    "/v1/responses/ID",
    f"/v1{INPUT_TOKENS.path}",
)
# The id goes into the vendor's URL, so it may hold nothing that could lead to another path there.
_RESPONSE_ID = "[A-Za-z0-9][-A-Za-z0-9_.:=]{0,511}"
STORED_RESPONSE = re.compile(
    f"(?:/openai/v1|/openai|/v1|)/responses/(?P<id>{_RESPONSE_ID})(?P<action>/input_items|/cancel|)/?"
)


class Way(NamedTuple):
    endpoint: Endpoint  # with the model, if the path names one
    lists: bool = False  # it asks about models, and the endpoint only says in whose form


def find_way(target: str) -> Way | None:
    """`target` is a request's path and query."""
    path, _, query = target.partition("?")
    path = path.removesuffix("/")
    if found := _GEMINI_CALL.fullmatch(path):
        as_events = found[2] == "streamGenerateContent" and "sse" in parse_qs(query).get("alt", ())
        endpoint = GEMINI_ENDPOINTS.get(found[2] + "?alt=sse" * as_events)
        return Way(_for_model(endpoint, found[1])) if endpoint else None
    if found := _MODELS.fullmatch(path):
        return Way(_for_model(GEMINI if found[1] else OPENAI, found[2]), lists=True)
    if found := _OPENAI_CALL.fullmatch(path):
        return Way(_for_model(_OPENAI_ENDPOINTS[found[2]], found[1]))
    return None


def _for_model(endpoint: Endpoint, model: str | None) -> Endpoint:
    return endpoint if model is None else replace(endpoint, model=unquote(model))


def is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def hidden_by(prefix: str) -> list[str]:
    """The paths that a path route with this prefix takes for itself, or takes for some models."""
    return [
        path
        for path in _AS_SHOWN
        if is_under(path, prefix) or ("/MODEL" in path and is_under(prefix, path.partition("/MODEL")[0]))
    ]
