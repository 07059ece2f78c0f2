"""Calls that are relayed to the vendor and hold no conversation: audio, images, moderation and reranking.

Only `model` is changed on the way. Each endpoint is a row in `table.py`. The row names one of the functions here that
estimate a call's usage from its request.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from rawproxy.llm.call import MAX_MODEL_CHARS, Call, Operation
from rawproxy.llm.endpoints.multipart import Form, read_form
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Usage
from rawproxy.llm.formats.common.decode import count
from rawproxy.llm.formats.common.usage import MAX_NAME_CHARS, with_reported_cost
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.node import Members, bad_field, peek
from rawproxy.llm.outbound import Outbound
from rawproxy.llm.profile import Profile
from rawproxy.llm.sizes import CHARS_PER_TOKEN, MEDIA_BYTES_PER_TOKEN, attached_bytes

OPENAI_DIALECTS = ("openai", "responses")
MAX_IMAGES = 1000

# These figures are for estimates only: what is reserved, and what is charged if the vendor reports no usage.
AUDIO_BYTES_PER_SECOND = 16_000  # This is the rate of an MP3 file at 128 kbit/s.
# A voice message at 24 kbit/s lasts about this many times as long as a 128 kbit/s file of the same size.
LOW_BIT_RATE_FACTOR = 5
HEARD_TOKENS_PER_SECOND = 10
WRITTEN_TOKENS_PER_SECOND = 4
SPOKEN_TOKENS_PER_CHAR = 2
TOKENS_PER_IMAGE = 6500  # A large image of high quality takes about this many output tokens.

_DECIMAL = re.compile(r"[0-9]{1,9}(?:\.[0-9]+)?")
_TEXT_FORMATS = ("text", "srt", "vtt")
# Routing, pricing and quotas need only these of a form's fields.
_FORM_FIELDS = ("model", "n", "response_format", "stream", "user", "safety_identifier")


class Size(NamedTuple):
    """How many bytes of a request are text, and how many are files or base64."""

    text: int
    media: int

    @classmethod
    def of_json(cls, body: bytes) -> "Size":
        media = attached_bytes(body)
        return cls(len(body) - media, media)

    @classmethod
    def of_form(cls, form: Form) -> "Size":
        text = sum(part.end - part.start for part in form.parts if part.name == "prompt")
        return cls(text, sum(part.end - part.start for part in form.parts) - text)


@dataclass(frozen=True, slots=True)
class Relay:
    """What is particular to one relayed endpoint."""

    estimate: Callable[[Members, Size], Usage]
    default_model: str | None = None  # The model for a request that names none, if the API allows that.
    takes_form: bool = False  # The body may be `multipart/form-data`, as well as JSON.
    answers_with_audio: bool = False


class RelayedCall(Call):
    __slots__ = ("answers_with_audio", "answers_with_text", "estimate", "multipart")

    def __init__(
        self, operation: Operation, relay: Relay, fields: Members, headers: Mapping[str, str], body: bytes | Form
    ) -> None:
        if relay.default_model is not None and not peek(fields, "model").value:
            fields["model"] = relay.default_model
        super().__init__(operation, fields, headers, False)
        self.multipart = body if isinstance(body, Form) else None
        self.estimate = relay.estimate(fields, Size.of_form(body) if isinstance(body, Form) else Size.of_json(body))
        self.answers_with_audio = relay.answers_with_audio
        self.answers_with_text = relay.takes_form and _response_format(fields) in _TEXT_FORMATS

    def prepare(self, profiles: Mapping[str, Profile], model: str, *settings: Any, **named: Any) -> Outbound:
        dialect = openai_dialect(profiles)
        headers = list(self._headers)
        if self.answers_with_audio or self.answers_with_text or peek(self._fields, "stream").value:
            headers.append(("Accept", "*/*"))
        if self.multipart is None:
            body = dumps(self._fields | {"model": model})
        else:
            headers.append(("Content-Type", self.multipart.content_type))
            body = self.multipart.with_field("model", model)
        return Outbound(dialect, self._operation.path, headers, body, True, None)


def openai_dialect(profiles: Mapping[str, Profile]) -> str:
    """Returns the provider's dialect whose base URL has OpenAI's other endpoints too. Raises Refused if none has."""
    for name in profiles:
        if name in OPENAI_DIALECTS:
            return name
    raise bad_field("model", f"this endpoint needs a target that speaks {' or '.join(OPENAI_DIALECTS)}")


def read_form_call(operation: Operation, relay: Relay, body: bytes, headers: Mapping[str, str]) -> RelayedCall:
    """Reads a request whose body is `multipart/form-data`. Raises Refused."""
    try:
        form = read_form(body, headers["content-type"])
        fields: Members = {name: form.text(name, 4 * MAX_MODEL_CHARS) for name in _FORM_FIELDS}
    except ValueError as error:
        raise Refused(Code.BAD_REQUEST, f"the body {error}") from None
    fields["stream"] = (fields["stream"] or "").lower() in ("true", "1")
    return RelayedCall(operation, relay, fields, headers, form)


def _response_format(fields: Members) -> Any:
    return peek(fields, "response_format").value


# Estimates of what each kind of call will use, made from its request.


def estimate_input(fields: Members, size: Size) -> Usage:
    return Usage(max(size.text // CHARS_PER_TOKEN + size.media // MEDIA_BYTES_PER_TOKEN, 1), 0, requests=1)


def estimate_speech(fields: Members, size: Size) -> Usage:
    """Estimates a call for speech. A vendor reports its usage only if the answer is a stream of events."""
    text = peek(fields, "input").value
    chars = len(text) if isinstance(text, str) else size.text
    usage = estimate_input(fields, Size(chars, 0))
    if peek(fields, "stream_format").value != "sse":
        return replace(usage, unreported=True)
    spoken = chars * SPOKEN_TOKENS_PER_CHAR
    return replace(usage, output=spoken, output_audio=spoken)


def estimate_transcription(fields: Members, size: Size) -> Usage:
    """Estimates a transcription's usage. Vendors report no usage if the answer is plain text or subtitles."""
    is_plain_text = _response_format(fields) in _TEXT_FORMATS and peek(fields, "stream").value is not True
    return _estimate_listening(size, unreported=is_plain_text)


def estimate_translation(fields: Members, size: Size) -> Usage:
    """Estimates a translation of audio. Only the `verbose_json` answer says how long the recording was."""
    return _estimate_listening(size, unreported=_response_format(fields) != "verbose_json")


def _estimate_listening(size: Size, unreported: bool) -> Usage:
    seconds = size.media // AUDIO_BYTES_PER_SECOND + 1
    heard = seconds * HEARD_TOKENS_PER_SECOND
    return Usage(
        input=heard + size.text // CHARS_PER_TOKEN,
        output=seconds * WRITTEN_TOKENS_PER_SECOND,
        input_audio=heard,
        audio_seconds=seconds,
        requests=1,
        unreported=unreported,
    )


def at_low_bit_rate(estimate: Usage) -> Usage:
    """Returns the estimate for a recording, had it been compressed as tightly as voice messages are."""
    counts = ("input", "output", "input_audio", "audio_seconds")
    return replace(estimate, **{name: getattr(estimate, name) * LOW_BIT_RATE_FACTOR for name in counts})


def estimate_images(fields: Members, size: Size) -> Usage:
    """Estimates a call for images. `n` multiplies the price, so an unreadable one is refused, not taken for 1."""
    written = peek(fields, "n").value
    digits = "1" if written in (None, "") else str(written).removesuffix(".0")
    if not (digits.isascii() and digits.isdecimal() and len(digits) < 8 and 0 < int(digits) <= MAX_IMAGES):
        raise bad_field("n", f"must be a whole number from 1 to {MAX_IMAGES}")
    images = int(digits)
    drawn = images * TOKENS_PER_IMAGE
    return replace(estimate_input(fields, size), output=drawn, output_image=drawn, requests=images)


# What the vendor says that the call used.


def reported_usage(document: Any, estimate: Usage) -> Usage | None:
    """Reads the usage in an answer, or in one event of an answer. `estimate` tells what kind of call it was.

    The result has no tokens if the vendor counts only seconds, searches or dollars.
    """
    counts = dig(document, ("usage",)) or dig(document, ("meta", "billed_units"))
    details = dig(counts, ("input_tokens_details",)) or dig(counts, ("input_token_details",))
    searches = count(counts, "search_units")  # Cohere bills a long list of documents as several searches.
    model = dig(document, ("model",))
    usage = Usage(
        input=count(counts, "input_tokens") or count(counts, "prompt_tokens") or count(counts, "total_tokens"),
        output=count(counts, "output_tokens") or count(counts, "completion_tokens"),
        input_audio=count(details, "audio_tokens"),
        input_image=count(details, "image_tokens"),
        requests=searches or estimate.requests,
        model=model[:MAX_NAME_CHARS] if isinstance(model, str) else "",
        uncertain=dig(document, ("svg_usage",)) is not None,  # A second model drew the image, at a price of its own.
    )
    if estimate.output_audio:
        usage.output_audio = usage.output
    if estimate.output_image:
        usage.output_image = max(usage.output - count(counts, "output_tokens_details", "text_tokens"), 0)
    if estimate.audio_seconds:
        usage.audio_seconds = _seconds_heard(document, counts)
    with_reported_cost(usage, counts)
    is_reported = usage.input or usage.output or usage.audio_seconds or searches or usage.reported_cost is not None
    return usage if is_reported else None


def _seconds_heard(document: Any, counts: Any) -> int:
    """Returns the length of a recording, rounded up. OpenAI, Mistral and Groq each keep it in a different place."""
    for seconds in dig(counts, ("seconds",)), dig(counts, ("prompt_audio_seconds",)), dig(document, ("duration",)):
        if isinstance(seconds, str) and _DECIMAL.fullmatch(seconds):  # Some servers write a duration as a string.
            return math.ceil(float(seconds))
        if type(seconds) in (int, float) and 0 < seconds < 1e9:
            return math.ceil(float(seconds))
    return 0


def with_estimated_tokens(reported: Usage, estimate: Usage) -> Usage:
    """Returns estimated tokens together with the reported counts, for a vendor that reports no tokens.

    Such a vendor counts only seconds, searches or dollars.
    """
    if reported.audio_seconds:
        estimate = _estimate_listening(Size(0, (reported.audio_seconds - 1) * AUDIO_BYTES_PER_SECOND), unreported=False)
    return replace(estimate, requests=reported.requests, reported_cost=reported.reported_cost, model=reported.model)
