"""Asks a model to go on with an answer that was cut, by ending its request with the text so far."""

from typing import Any

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.jsonio import dig, dumps, loads
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json

_FORMS = ("openai", "anthropic", "ollama")  # In these, `messages` may end with an assistant's unfinished turn.
# For each value of the trait `continuation`, the members to set on the unfinished turn and on the request.
_SWITCHES: dict[str, tuple[Json, Json]] = {
    "prefill": ({}, {}),
    "prefix": ({"prefix": True}, {}),
    "partial": ({"partial": True}, {}),
    "continue_final_message": ({}, {"continue_final_message": True, "add_generation_prompt": False}),
}
# These members make the answer follow a grammar. Such an answer cannot be continued, since the server would start the
# grammar afresh in the middle of it.
_GRAMMARS = ("format", "output_format", "structured_outputs", "grammar", "json_schema", "regex", "ebnf")


def continuation_of(dialect: str, profile: Profile, model: str) -> str | None:
    return profile.models.traits(model).continuation if DIALECTS[dialect].form in _FORMS else None


def continued(body: bytes, way: str, text: str, spent_tokens: int) -> bytes:
    """Turns a target's request into one for what follows `text`. Raises Refused if the answer cannot be continued.

    `way` is the trait `continuation`. The output limit is lowered by the tokens that are spent already.
    """
    request = loads(body)
    if _has_grammar(request) or request.get("n") not in (None, 1):
        raise Refused(Code.BAD_REQUEST, "an answer with a set format, or several choices, cannot be continued")
    if not text:
        return body
    request.pop("echo", None)  # `echo` would make vLLM and llama.cpp repeat the text so far.
    on_turn, on_request = _SWITCHES[way]
    last = request["messages"][-1]
    was_unfinished = all(last.get(name) for name in on_turn) and on_request.items() <= request.items()
    if last.get("role") == "assistant" and was_unfinished:
        last["content"] = _joined(last.get("content"), text)
    else:
        request["messages"].append({"role": "assistant", "content": text, **on_turn})
    for holder in request, request.get("options"):
        for name in "max_tokens", "max_completion_tokens", "num_predict":
            if isinstance(limit := dig(holder, (name,)), int) and limit > 0:
                holder[name] = max(limit - spent_tokens, 1)
    return dumps(request | on_request)


def _has_grammar(request: Json) -> bool:
    if dig(request, ("response_format", "type")) not in (None, "text") or dig(request, ("output_config", "format")):
        return True
    return any(value for name, value in request.items() if name in _GRAMMARS or name.startswith("guided_"))


def _joined(content: Any, text: str) -> Any:
    return [*content, {"type": "text", "text": text}] if isinstance(content, list) else f"{content or ''}{text}"
