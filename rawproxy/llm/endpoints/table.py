"""The endpoints that name a model, each as a row that says how its request is read."""

import copyreg
from collections.abc import Mapping
from dataclasses import dataclass

from rawproxy.llm.call import Call, Operation
from rawproxy.llm.endpoints import multipart, relayed
from rawproxy.llm.endpoints.counting import COUNTERS, CountingCall, unchecked
from rawproxy.llm.endpoints.embeddings import EmbeddingCall
from rawproxy.llm.endpoints.relayed import OPENAI_DIALECTS, Relay, RelayedCall
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.formats.chat.description import CHAT_API
from rawproxy.llm.formats.chat.write_request import CHAT_PATH
from rawproxy.llm.formats.common.description import Api
from rawproxy.llm.formats.gemini.description import GEMINI_API, GEMINI_ARRAY_API
from rawproxy.llm.formats.messages.description import MESSAGES_API
from rawproxy.llm.formats.messages.write_request import MESSAGES_PATH
from rawproxy.llm.formats.responses.description import RESPONSES_API
from rawproxy.llm.formats.responses.write_request import RESPONSES_PATH
from rawproxy.llm.formats.unified.description import UNIFIED_API
from rawproxy.llm.jsonio import has_more_values, split_object

# The most JSON values that a body may have. The time and memory that a translation takes depend more on this count than
# on the body's bytes.
MAX_VALUES = 250_000
MAX_PLAIN_VALUES = 1_000_000  # The higher limit for endpoints with no history, whose input may be a list of tokens.


@dataclass(frozen=True, slots=True)
class Endpoint(Operation):
    counts: bool = False  # True if the endpoint counts a request's tokens, and gives no answer.
    embeds: bool = False  # True for embeddings. Vectors of different models do not mix, which limits failover.
    relay: Relay | None = None  # Only the endpoints for audio, images, moderation and reranking have a `relay`.

    def is_form(self, headers: Mapping[str, str]) -> bool:
        """Returns whether a request's body is to be read as `multipart/form-data`."""
        return self.relay is not None and self.relay.takes_form and multipart.is_form(headers.get("content-type", ""))

    def parse(self, body: bytes, headers: Mapping[str, str]) -> Call:
        """Reads the top level of a request. Raises Refused."""
        if self.relay is not None and self.is_form(headers):
            return relayed.read_form_call(self, self.relay, body, headers)
        most = MAX_VALUES if self.has_history else MAX_PLAIN_VALUES
        if has_more_values(body, most):
            raise Refused(Code.TOO_LARGE, f"the body has over {most} JSON values")
        try:
            fields = split_object(body)
        except ValueError as error:
            raise Refused(Code.BAD_REQUEST, f"the body {self._fault(error)}") from None
        if self.relay is not None:
            return RelayedCall(self, self.relay, fields, headers, body)
        kind = CountingCall if self.counts else EmbeddingCall if self.embeds else Call
        return kind(self, fields, headers, self.has_history and self.api.holds_ours(body))

    def _fault(self, error: ValueError) -> str:
        if str(error).endswith("nested too deep"):
            return "is nested too deep"
        if self.relay is not None and self.relay.takes_form:
            return "must be a JSON object, or a form whose Content-Type is multipart/form-data"
        return "must be a JSON object"

    def error_body(self, failure: Failure) -> tuple[str, bytes]:
        """Returns the content type and the body of an error response in this endpoint's API."""
        return self.api.error_body(failure)


def _counting(api: Api) -> Endpoint:
    return Endpoint(api, COUNTERS[api.form].path, stream=False, counts=True)


def _embedding(api: Api, path: str) -> Endpoint:
    return Endpoint(api, path, (api.form,), has_history=False, stream=False, embeds=True)


def _relayed(path: str, relay: Relay | None) -> Endpoint:
    return Endpoint(CHAT_API, path, OPENAI_DIALECTS, has_history=False, relay=relay)


# No path route can take these paths.
ENDPOINTS = {
    "/v1/stream": Endpoint(UNIFIED_API, CHAT_PATH),
    "/v1/chat/completions": Endpoint(CHAT_API, CHAT_PATH),
    "/v1/messages": Endpoint(MESSAGES_API, MESSAGES_PATH),
    "/v1/responses": Endpoint(RESPONSES_API, RESPONSES_PATH),
    "/v1/messages/count_tokens": _counting(unchecked(MESSAGES_API)),
    "/v1/responses/compact": Endpoint(RESPONSES_API, f"{RESPONSES_PATH}/compact", ("responses",), compacts=True),
    "/v1/embeddings": _embedding(CHAT_API, "/embeddings"),
    "/v1/completions": _relayed("/completions", None),
    "/v1/rerank": _relayed("/rerank", Relay(relayed.estimate_input)),
}

# A path route that matches one of the endpoints below takes its requests. `paths.py` says at which paths they are
# served.

INPUT_TOKENS = _counting(RESPONSES_API)
REALTIME = _relayed("/realtime", None)

# To serve one more of OpenAI's endpoints, add a row. The key is its path after the base URL, ours and the vendor's.
_RELAYS = {
    "/audio/speech": Relay(relayed.estimate_speech, answers_with_audio=True),
    "/audio/transcriptions": Relay(relayed.estimate_transcription, takes_form=True),
    "/audio/translations": Relay(relayed.estimate_translation, takes_form=True),
    "/images/generations": Relay(relayed.estimate_images, default_model="dall-e-2"),
    "/images/edits": Relay(relayed.estimate_images, default_model="dall-e-2", takes_form=True),
    "/moderations": Relay(relayed.estimate_input, default_model="omni-moderation-latest"),
    "/fim/completions": None,  # This endpoint needs no Relay: it is streamed and priced like any text completion.
}
RELAYED_ENDPOINTS = {path: _relayed(path, relay) for path, relay in _RELAYS.items()}

# The key is what follows the model in the URL. Google is always asked to stream as SSE, even if the client wants a JSON
# array.
GEMINI_ENDPOINTS = {
    "generateContent": Endpoint(GEMINI_API, ":generateContent", stream=False),
    "countTokens": _counting(GEMINI_API),
    "streamGenerateContent": Endpoint(GEMINI_ARRAY_API, ":streamGenerateContent?alt=sse", stream=True),
    "streamGenerateContent?alt=sse": Endpoint(GEMINI_API, ":streamGenerateContent?alt=sse", stream=True),
    "embedContent": _embedding(GEMINI_API, ":embedContent"),
    "batchEmbedContents": _embedding(GEMINI_API, ":batchEmbedContents"),
}

_APIS = [endpoint.api for endpoint in (*ENDPOINTS.values(), *GEMINI_ENDPOINTS.values())]


def _api_at(index: int) -> Api:
    return _APIS[index]


# An Api is pickled as its index in `_APIS`. A call may travel to the child process and back, and its Api is compared by
# identity, so the Api must not be copied.
copyreg.pickle(Api, lambda api: (_api_at, (_APIS.index(api),)))
