"""OpenAI's Realtime API, which is a WebSocket: its handshake, and the events in which a client names models."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from rawproxy.llm.call import Call, Operation
from rawproxy.llm.endpoints.relayed import openai_dialect
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.jsonio import dig, dumps, has_more_values, loads
from rawproxy.llm.node import Members, bad_field
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile

DEFAULT_TRANSCRIPTION_MODEL = "gpt-4o-transcribe"

# A browser cannot set a WebSocket's headers, so OpenAI lets it send its token, organization and project as subprotocols
# with these prefixes.
_TOKEN_PROTOCOL = "openai-insecure-api-key."
_ACCOUNT_PROTOCOLS = (_TOKEN_PROTOCOL, "openai-organization.", "openai-project.")
# These headers of the client's handshake are passed on. Sec-WebSocket-Extensions is not, since we could not read
# compressed messages.
_HANDSHAKE_HEADERS = ("sec-websocket-key", "sec-websocket-version")

# The most JSON values in an event that may name a model. Such an event is parsed on the event loop, so it must be
# small.
MAX_EVENT_VALUES = 50_000
# The objects in a client's event that may have a `model`. The last is the beta API's.
_MODEL_HOLDERS = (
    ("session",),
    ("response",),
    ("session", "audio", "input", "transcription"),
    ("session", "input_audio_transcription"),
)


def token_in_protocols(headers: Mapping[str, str]) -> str | None:
    """Returns the token that a browser sent as a subprotocol, if it did."""
    tokens = (each.removeprefix(_TOKEN_PROTOCOL) for each in _protocols(headers) if each.startswith(_TOKEN_PROTOCOL))
    return next(tokens, None)


def _protocols(headers: Mapping[str, str]) -> list[str]:
    return [each.strip() for each in headers.get("sec-websocket-protocol", "").split(",") if each.strip()]


class RealtimeCall(Call):
    __slots__ = ("_handshake", "_only_transcribes")

    def __init__(self, operation: Operation, fields: Members, headers: Mapping[str, str], marked: bool) -> None:
        super().__init__(operation, fields, headers, marked)
        self._only_transcribes = "intent" in fields
        self._handshake = [("Connection", "Upgrade"), ("Upgrade", "websocket")]
        self._handshake += [(name, headers[name]) for name in _HANDSHAKE_HEADERS if name in headers]
        if protocols := [each for each in _protocols(headers) if not each.startswith(_ACCOUNT_PROTOCOLS)]:
            self._handshake.append(("Sec-WebSocket-Protocol", ", ".join(protocols)))

    @classmethod
    def of(cls, operation: Operation, query: str, headers: Mapping[str, str]) -> "RealtimeCall":
        """Reads a client's handshake. Raises Refused."""
        parameters = dict(parse_qsl(query))
        if "call_id" in parameters:
            raise bad_field("call_id", "joins a call at the vendor, which may be another client's; use a path route")
        if "sec-websocket-key" not in headers:
            raise Refused(Code.BAD_REQUEST, "a WebSocket's handshake needs a Sec-WebSocket-Key header")
        fields: Members = {"model": parameters.get("model") or parameters.get("deployment")}
        if parameters.get("intent") == "transcription":
            fields = {"model": fields["model"] or DEFAULT_TRANSCRIPTION_MODEL, "intent": "transcription"}
        return cls(operation, fields, headers, False)

    def prepare(self, profiles: Mapping[str, Profile], model: str, *settings: Any, **named: Any) -> Outbound:
        # OpenAI refuses a model in the URL of a session that only transcribes. The client names it in its first event.
        query = {"intent": "transcription"} if self._only_transcribes else {"model": model}
        path = f"{self._operation.path}?{urlencode(query)}"
        return Outbound(openai_dialect(profiles), path, [*self._headers, *self._handshake], b"", True, None)


def with_vendors_models(event: bytes, vendors_name: Callable[[str], str], is_restricted: bool) -> bytes:
    """Returns a client's event with each model under the vendor's name for it, or the event itself if nothing changes.

    It raises Refused where `vendors_name` does. If the client `is_restricted` to some models, an event that may name
    one is always written anew, so that the vendor's parser cannot find a model in it that ours did not.
    """
    # Each letter of "model" could be written as a JSON escape, and all those escapes start with \u006.
    if b'"model"' not in event and b"\\u006" not in event:
        return event
    if has_more_values(event, MAX_EVENT_VALUES):
        raise Refused(Code.TOO_LARGE, f"an event has over {MAX_EVENT_VALUES} JSON values")
    try:
        document = loads(event)
    except ValueError:
        if is_restricted:
            raise Refused(Code.BAD_REQUEST, "an event is not JSON") from None
        return event
    must_rewrite = is_restricted
    for path in _MODEL_HOLDERS:
        holder = dig(document, path)
        if isinstance(holder, dict) and isinstance(model := holder.get("model"), str) and model:
            holder["model"] = vendors_name(model)
            must_rewrite |= holder["model"] != model
    return dumps(document) if must_rewrite else event


def error_event(failure: Failure, event_id: str) -> bytes:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {"type": kind, "code": failure.code.lower(), "message": failure.message, "gateway_code": failure.code.value}
    return dumps({"type": "error", "event_id": event_id, "error": error})
