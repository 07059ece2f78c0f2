"""The endpoints that name a model."""

import copyreg
from collections.abc import Mapping
from dataclasses import dataclass

from rawproxy.llm.call import Call, Operation
from rawproxy.llm.endpoints.counting import COUNTERS, CountingCall, unchecked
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

# A translation takes time and memory by its values, not by its bytes.
MAX_VALUES = 250_000
MAX_PLAIN_VALUES = 1_000_000  # where the input may be a list of tokens


@dataclass(frozen=True, slots=True)
class Endpoint(Operation):
    counts: bool = False  # it asks for a request's tokens, and not for an answer
    embeds: bool = False  # It asks for vectors, which only one model's targets may give.

    def parse(self, body: bytes, headers: Mapping[str, str]) -> Call:
        most = MAX_VALUES if self.has_history else MAX_PLAIN_VALUES
        if has_more_values(body, most):
            raise Refused(Code.TOO_LARGE, f"the body has over {most} JSON values")
        try:
            fields = split_object(body)
        except ValueError as error:
            fault = "is nested too deep" if str(error).endswith("nested too deep") else "must be a JSON object"
            raise Refused(Code.BAD_REQUEST, f"the body {fault}") from None
        kind = CountingCall if self.counts else Call
        return kind(self, fields, headers, self.has_history and self.api.holds_ours(body))

    def error_body(self, failure: Failure) -> tuple[str, bytes]:
        """The content type and body of a failure that comes before the head."""
        return self.api.error_body(failure)


def _counting(api: Api) -> Endpoint:
    return Endpoint(api, COUNTERS[api.form].path, stream=False, counts=True)


_OPENAI = ("openai", "responses")
ENDPOINTS = {
    "/v1/stream": Endpoint(UNIFIED_API, CHAT_PATH),
    "/v1/chat/completions": Endpoint(CHAT_API, CHAT_PATH),
    "/v1/messages": Endpoint(MESSAGES_API, MESSAGES_PATH),
    "/v1/responses": Endpoint(RESPONSES_API, RESPONSES_PATH),
    "/v1/messages/count_tokens": _counting(unchecked(MESSAGES_API)),
    "/v1/responses/compact": Endpoint(RESPONSES_API, f"{RESPONSES_PATH}/compact", ("responses",), compacts=True),
    "/v1/embeddings": Endpoint(CHAT_API, "/embeddings", _OPENAI, has_history=False, embeds=True),
    "/v1/completions": Endpoint(CHAT_API, "/completions", _OPENAI, has_history=False),
    "/v1/rerank": Endpoint(CHAT_API, "/rerank", _OPENAI, has_history=False),
}
INPUT_TOKENS = _counting(RESPONSES_API)
# By what follows the model in the URL. Google is always asked for events, whichever form the client wants.
GEMINI_ENDPOINTS = {
    "generateContent": Endpoint(GEMINI_API, ":generateContent", stream=False),
    "countTokens": _counting(GEMINI_API),
    "streamGenerateContent": Endpoint(GEMINI_ARRAY_API, ":streamGenerateContent?alt=sse", stream=True),
    "streamGenerateContent?alt=sse": Endpoint(GEMINI_API, ":streamGenerateContent?alt=sse", stream=True),
}

_APIS = [endpoint.api for endpoint in (*ENDPOINTS.values(), *GEMINI_ENDPOINTS.values())]


def _api_at(place: int) -> Api:
    return _APIS[place]


# A call may go to a child process and back, and must still name the same object.
copyreg.pickle(Api, lambda api: (_api_at, (_APIS.index(api),)))
