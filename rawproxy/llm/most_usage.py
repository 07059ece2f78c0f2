"""The most that a request is likely to be billed for, which is what it reserves of a budget.

If requests reserved less than they are billed, a rush of them would overrun a budget by that proportion. Reserving too
much only makes others wait near a budget's end. So everything here errs high, unlike the estimate that may be charged.
"""

import string
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from rawproxy.llm.demand import GEMINI_CONFIGS
from rawproxy.llm.events import Usage
from rawproxy.llm.node import peek
from rawproxy.llm.sizes import MIN_SAMPLE_STEP, attachments

MAX_SAMPLE_BYTES = 32 * 1024
MAX_SETTING_BYTES = 256 * 1024  # A larger member is not read, since parsing it would hold up other streams.
BYTES_PER_TOKEN = 4
SPEECH_BYTES_PER_TOKEN = 128  # This is for a low bit rate. Other media have fewer tokens per byte.
# An attachment is counted like text, at BYTES_PER_TOKEN, up to these numbers of tokens. Vendors bill an image by its
# pixels and a PDF by its pages, so even a small file can cost that many.
IMAGE_TOKENS = 5000
PDF_TOKENS = 200_000

_PDF = b"JVBERi"  # This is how a PDF starts, in base64.
_DATA_URL_HEAD_BYTES = 128
# Digits and capitals count as a token each, as they may be in numbers, ids and base64. Non-ASCII text counts as a token
# for every two bytes.
_DENSE = (string.digits + string.ascii_uppercase).encode()
_NOT_ASCII = bytes(range(128, 256))
_DEARER_TIERS = ("priority", "fast")
_TIER_SETTINGS = ("service_tier", "serviceTier", "speed")
_PRICED_SETTINGS = frozenset((*_TIER_SETTINGS, "inference_geo", "modalities", *GEMINI_CONFIGS))


def most_usage(fields: Mapping[str, Any], body: bytes) -> Usage:
    """Returns a request's most input tokens, and whatever raises their price, such as a tier or cache writes.

    `fields` is the top level of `body`. Output is not counted, but `output_audio` or `output_image` is 1 if the request
    asks for that kind.
    """
    usage = Usage(most_input(body), 0)
    if b'"cache_control"' in body:
        usage.cache_write = usage.input
        usage.cache_write_1h = usage.input if b'"1h"' in body else 0
    if not _PRICED_SETTINGS.isdisjoint(fields):
        _note_priced_settings(usage, fields)
    return usage


def _note_priced_settings(usage: Usage, fields: Mapping[str, Any]) -> None:
    for name in _TIER_SETTINGS:
        if (tier := str(_setting(fields, name)).lower()) in _DEARER_TIERS:
            usage.tier = tier
    if _setting(fields, "inference_geo") not in (None, "global"):
        usage.geography = "regional"
    kinds = [_setting(fields, "modalities")]
    for name in GEMINI_CONFIGS:
        if isinstance(config := _setting(fields, name), dict):
            kinds += config.get("responseModalities"), config.get("response_modalities")
    asked = {str(kind).lower() for each in kinds if isinstance(each, list) for kind in each}
    usage.output_audio = int("audio" in asked)
    usage.output_image = int("image" in asked and "audio" not in asked)


def _setting(fields: Mapping[str, Any], name: str) -> Any:
    if name not in fields or (isinstance(fields[name], Raw) and len(fields[name]) > MAX_SETTING_BYTES):
        return None
    return peek(fields, name).value


def most_input(body: bytes) -> int:
    """Returns the most tokens of input that a JSON request is likely to have."""
    if len(body) <= MIN_SAMPLE_STEP:
        return _tokens_in(body)
    tokens = 0
    text_start = 0
    for start, end in attachments(body):
        most = PDF_TOKENS if _PDF in body[start : start + _DATA_URL_HEAD_BYTES] else IMAGE_TOKENS
        tokens += max(min((end - start) // BYTES_PER_TOKEN, most), (end - start) // SPEECH_BYTES_PER_TOKEN)
        tokens += _text_tokens(body, text_start, start)
        text_start = end
    return tokens + _text_tokens(body, text_start, len(body))


def _text_tokens(body: bytes, start: int, end: int) -> int:
    # The step is made odd, since an even one would sample only one byte of a repeating two-byte pattern.
    step = (end - start) // MAX_SAMPLE_BYTES | 1
    return step * _tokens_in(body[start:end:step])


def _tokens_in(text: bytes) -> int:
    dense = len(text) - len(text.translate(None, _DENSE))
    wide = 0 if text.isascii() else len(text) - len(text.translate(None, _NOT_ASCII))
    return dense + wide // 2 + (len(text) - dense - wide) // BYTES_PER_TOKEN
