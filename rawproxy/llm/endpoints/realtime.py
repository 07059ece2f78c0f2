"""The opening handshake of OpenAI's Realtime API, which is a WebSocket (RFC 6455). Its frames are never read."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from rawproxy.llm.call import Call, Operation
from rawproxy.llm.endpoints.relayed import openai_dialect
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.node import Members, bad_field
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile

DEFAULT_TRANSCRIPTION_MODEL = "gpt-4o-transcribe"

# A browser cannot set a WebSocket's headers, so OpenAI lets it send these among the subprotocols that it offers.
_TOKEN_PROTOCOL = "openai-insecure-api-key."
_ACCOUNT_PROTOCOLS = (_TOKEN_PROTOCOL, "openai-organization.", "openai-project.")
_HANDSHAKE_HEADERS = ("sec-websocket-key", "sec-websocket-version", "sec-websocket-extensions")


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
