"""Lists of models: ours, in each API's form, and how a provider is asked for its own."""

from collections.abc import Iterable, Sequence

import msgspec

from rawproxy.llm.call import MAX_MODEL_CHARS
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.request import Json

MAX_LISTED = 2000  # The most models that are kept from one provider's list. The longest real lists have a few hundred.

# Where each dialect lists its models, after its base URL.
_LIST_PATHS = {
    "openai": "/models",
    "responses": "/models",
    "anthropic": "/v1/models?limit=1000",
    "gemini": "/models?pageSize=1000",
    "ollama": "/api/tags",
}


def models_body(names: Sequence[str], form: str) -> bytes:
    models = [describe_model(name, form) for name in names]
    if form == "gemini":
        return dumps({"models": models})
    first = names[0] if names else None
    last = names[-1] if names else None
    return dumps({"object": "list", "data": models, "has_more": False, "first_id": first, "last_id": last})


def describe_model(name: str, form: str) -> Json:
    """Returns one model's entry for a list of models.

    OpenAI's and Anthropic's SDKs ask at the same path, so their entry has the members that either reads.
    """
    if form == "gemini":
        # The methods are guessed from the model's name, since a route does not say what its model can do.
        methods = ["embedContent"] if "embed" in name.lower() else ["generateContent", "countTokens"]
        return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": methods}
    return {
        "id": name,
        "display_name": name,
        "object": "model",
        "type": "model",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "rawproxy",
    }


def list_request(dialects: Iterable[str]) -> Outbound | None:
    """Returns a request for a provider's models, in the first of its dialects that can list them."""
    for name in dialects:
        if name in _LIST_PATHS:
            return Outbound(name, _LIST_PATHS[name], list(DIALECTS[name].passed_headers({})), b"", True, None)
    return None


class _Entry(msgspec.Struct):
    id: str | None = None
    name: str | None = None


class _Listing(msgspec.Struct):
    data: list[_Entry] | None = None
    models: list[_Entry] | None = None


def read_names(body: bytes) -> list[str]:
    """Returns the models in a provider's list. Raises ValueError if the body is not such a list."""
    listing: _Listing | list[_Entry] = msgspec.json.decode(body, type=_Listing | list[_Entry])
    entries = listing if isinstance(listing, list) else listing.data or listing.models or []
    names = [(entry.id or entry.name or "").removeprefix("models/") for entry in entries[:MAX_LISTED]]
    return [name for name in names if 0 < len(name) <= MAX_MODEL_CHARS and name.isprintable()]
