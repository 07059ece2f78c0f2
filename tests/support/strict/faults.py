"""Ways for a request to go wrong that are no fault of its own."""

import select
from dataclasses import dataclass

from tests.support.strict.errors import Refused
from tests.support.vendor import hang_up

RATE_LIMIT_HEADERS = {
    "anthropic": {"anthropic-ratelimit-requests-limit": 50, "anthropic-ratelimit-requests-remaining": 0},
    "gemini": {},
}
OPENAI_RATE_LIMIT_HEADERS = {"x-ratelimit-limit-requests": 50, "x-ratelimit-remaining-requests": 0}


@dataclass
class RateLimit:
    retry_after: int = 1

    def before(self, conversation, peer):
        wait = self.retry_after
        dialect = conversation.dialect
        words = {
            "anthropic": "This request would exceed the rate limit for your organization of 50 requests per minute.",
            "gemini": f"You exceeded your current quota, please check your plan and billing details. "
            f"Please retry in {wait}s.",
        }
        usual = f"Rate limit reached for {conversation.model} on requests per min (RPM). Please try again in {wait}s."
        raise Refused(
            words.get(dialect, usual),
            code="rate_limit_exceeded",
            status=429,
            details=[{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{wait}s"}],
            headers={"Retry-After": wait, **RATE_LIMIT_HEADERS.get(dialect, OPENAI_RATE_LIMIT_HEADERS)},
        )


@dataclass
class ServerError:
    status: int = 500

    def before(self, conversation, peer):
        words = {"anthropic": "Internal server error", "gemini": "An internal error has occurred. Please retry."}
        usual = "The server had an error while processing your request. Sorry about that!"
        overloaded = self.status in (503, 529)
        raise Refused("Overloaded" if overloaded else words.get(conversation.dialect, usual), status=self.status)


@dataclass
class Delay:
    """Silence before the first byte. If the other side gives up meanwhile, the answer is kept for the next request."""

    seconds: float

    def before(self, conversation, peer):
        if select.select([peer.socket], [], [], self.seconds)[0]:
            hang_up(peer)


@dataclass
class Cut:
    """The connection ends after this share of the answer's frames, or bytes if it is whole. The answer is kept."""

    share: float = 0.5

    def before(self, conversation, peer):
        pass

    def part_of(self, sequence):
        return sequence[: int(len(sequence) * self.share)]


def too_long(conversation, most):
    tokens = conversation.tokens
    words = {
        "openai": f"This model's maximum context length is {most} tokens. However, your messages resulted in {tokens} "
        "tokens. Please reduce the length of the messages.",
        "responses": "Your input exceeds the context window of this model. Please adjust your input and try again.",
        "anthropic": f"prompt is too long: {tokens} tokens > {most} maximum",
        "gemini": f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({most}).",
    }
    param = "input" if conversation.dialect == "responses" else "messages"
    return Refused(words[conversation.dialect], param, "context_length_exceeded")


def bad_key(dialect, key):
    if dialect == "anthropic":
        return Refused("invalid x-api-key" if key else "x-api-key header is required", status=401)
    if dialect == "gemini" and not key:
        return Refused("Method doesn't allow unregistered callers. Please use API Key.", status=403)
    if dialect == "gemini":
        reason = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}
        return Refused("API key not valid. Please pass a valid API key.", details=[reason])
    if not key:
        return Refused("You didn't provide an API key. You need to provide it in an Authorization header.", status=401)
    advice = "You can find your API key at https://platform.openai.com/account/api-keys."
    words = f"Incorrect API key provided: {key[:3]}*****{key[-4:]}. {advice}"
    return Refused(words, code="invalid_api_key", status=401)
