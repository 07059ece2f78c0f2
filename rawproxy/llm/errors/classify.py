"""Finds a vendor's error in a body or an event, and gives it one of our codes.

The rules that hold for most vendors are here. What is particular to one is data, in its preset or in the config.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from rawproxy.llm.adapt.rules import Rule, read_refusal
from rawproxy.llm.errors.error_body import Complaint, as_text, read_complaint, unwrap
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import JsonPath
from rawproxy.llm.jsonio import dig

# OpenAI's, Anthropic's and Google's codes, which other vendors copy.
COMMON_CODES = {
    "rate_limit_exceeded": Code.RATE_LIMIT,
    "rate_limit_error": Code.RATE_LIMIT,
    "slow_down": Code.RATE_LIMIT,
    "RESOURCE_EXHAUSTED": Code.RATE_LIMIT,
    "insufficient_quota": Code.QUOTA_EXCEEDED,
    "credit_balance_exhausted": Code.QUOTA_EXCEEDED,
    "billing_error": Code.QUOTA_EXCEEDED,
    "billing_hard_limit_reached": Code.QUOTA_EXCEEDED,
    "usage_not_included": Code.QUOTA_EXCEEDED,
    "*_spend_limit_*": Code.QUOTA_EXCEEDED,
    "invalid_api_key": Code.AUTH_FAILED,
    "authentication_error": Code.AUTH_FAILED,
    "permission_error": Code.AUTH_FAILED,
    "API_KEY_INVALID": Code.AUTH_FAILED,
    "server_is_overloaded": Code.OVERLOADED,
    "overloaded_error": Code.OVERLOADED,
    "model_not_found": Code.MODEL_NOT_FOUND,
    "not_found_error": Code.MODEL_NOT_FOUND,
    "invalid_model": Code.MODEL_NOT_FOUND,
    "model_decommissioned": Code.MODEL_NOT_FOUND,
    "model_not_available": Code.MODEL_NOT_FOUND,
    "context_length_exceeded": Code.CONTEXT_TOO_LONG,
    "content_filter": Code.CONTENT_BLOCKED,
    "*_policy_violation": Code.CONTENT_BLOCKED,
    "cyber_policy": Code.CONTENT_BLOCKED,
    "bio_policy": Code.CONTENT_BLOCKED,
    # These come inside a Responses stream, where no status says that another try would fail too.
    "invalid_prompt": Code.BAD_REQUEST,
    "invalid_*image*": Code.BAD_REQUEST,
    "image_*too_*": Code.BAD_REQUEST,
    "image_parse_error": Code.BAD_REQUEST,
    "image_file_not_found": Code.BAD_REQUEST,
    "empty_image_file": Code.BAD_REQUEST,
    "failed_to_download_image": Code.BAD_REQUEST,
    "unsupported_image_media_type": Code.BAD_REQUEST,
}

COMMON_PHRASES = {
    "maximum context length": Code.CONTEXT_TOO_LONG,
    "maximum prompt length": Code.CONTEXT_TOO_LONG,
    "exceeds the context window": Code.CONTEXT_TOO_LONG,
    "context window exceeds limit": Code.CONTEXT_TOO_LONG,
    "longer than the model's context length": Code.CONTEXT_TOO_LONG,
    "prompt is too long": Code.CONTEXT_TOO_LONG,
    "prompt too long": Code.CONTEXT_TOO_LONG,
    "input is too long": Code.CONTEXT_TOO_LONG,
    "input token count*exceeds": Code.CONTEXT_TOO_LONG,
    "range of input length": Code.CONTEXT_TOO_LONG,
    "exceeded model token limit": Code.CONTEXT_TOO_LONG,
    "reduce the length of the messages": Code.CONTEXT_TOO_LONG,
    "exceeds the context length": Code.CONTEXT_TOO_LONG,
    "exceed context limit": Code.CONTEXT_TOO_LONG,
    "exceeds the model's context length": Code.CONTEXT_TOO_LONG,
    "exceeds the available context size": Code.CONTEXT_TOO_LONG,
    "longer than the maximum model length": Code.CONTEXT_TOO_LONG,
    "tokens) exceeds the maximum allowed length": Code.CONTEXT_TOO_LONG,
    "tokens) is too long and exceeds limit": Code.CONTEXT_TOO_LONG,
    "input tokens exceed the configured limit": Code.CONTEXT_TOO_LONG,
    "prompt is greater than the context length": Code.CONTEXT_TOO_LONG,
    "loaded with context length of only": Code.CONTEXT_TOO_LONG,
    "credit balance is too low": Code.QUOTA_EXCEEDED,
    "reached your specified*usage limit": Code.QUOTA_EXCEEDED,
    "billing hard limit": Code.QUOTA_EXCEEDED,
    "spending limit": Code.QUOTA_EXCEEDED,
    "spending cap": Code.QUOTA_EXCEEDED,
    "insufficient balance": Code.QUOTA_EXCEEDED,
    "insufficient credit": Code.QUOTA_EXCEEDED,
    "exceeded your current quota": Code.QUOTA_EXCEEDED,
    "flagged as potentially violating": Code.CONTENT_BLOCKED,
    "incorrect api key": Code.AUTH_FAILED,
    "invalid model id": Code.MODEL_NOT_FOUND,
    "not a valid model id": Code.MODEL_NOT_FOUND,
    "model identifier is invalid": Code.MODEL_NOT_FOUND,
    "model not exist": Code.MODEL_NOT_FOUND,
    "model not found": Code.MODEL_NOT_FOUND,
    "not supported model ": Code.MODEL_NOT_FOUND,
    "model*has been decommissioned": Code.MODEL_NOT_FOUND,
    "model*has been deprecated": Code.MODEL_NOT_FOUND,
    "model*has been retired": Code.MODEL_NOT_FOUND,
    "model `*` does not exist": Code.MODEL_NOT_FOUND,
    "model*is no longer available": Code.MODEL_NOT_FOUND,
    "model*has reached the end of its life": Code.MODEL_NOT_FOUND,
}

# Any other 4xx is BAD_REQUEST, and anything else UPSTREAM_ERROR.
COMMON_STATUSES = {
    401: Code.AUTH_FAILED,
    402: Code.QUOTA_EXCEEDED,
    403: Code.AUTH_FAILED,
    404: Code.MODEL_NOT_FOUND,
    408: Code.UPSTREAM_ERROR,
    429: Code.RATE_LIMIT,
    503: Code.OVERLOADED,
    529: Code.OVERLOADED,
}


@dataclass(frozen=True, slots=True)
class ErrorTable:
    """One provider's rules, which come before the common ones. Codes and phrases ignore case, and `*` is any run."""

    code: JsonPath | None = None  # a value here that is not in `ok` makes the document an error
    message: JsonPath | None = None
    ok: frozenset[str] = frozenset({"0"})
    map: Mapping[str, Code] = field(default_factory=dict)
    phrases: Mapping[str, Code] = field(default_factory=dict)
    statuses: Mapping[int, Code] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()  # what a refusal of the request reveals about the model

    def find(self, document: Any) -> Failure | None:
        """The error in an event or a body that came with a 200, if there is one."""
        document = unwrap(document)
        if not isinstance(document, dict):
            return None
        if self._own_code(document) or self._has_error(document):
            return self.classify(200, document)
        choices = document.get("choices")
        if isinstance(choices, list):
            for choice in choices:
                if isinstance(choice, dict) and _says_something(choice.get("error")):
                    return self.classify(200, choice)
        return None

    def classify(self, status: int, document: Any, body: bytes = b"") -> Failure:
        """What a known error means. `document` is the parsed body, or None where that is not JSON."""
        complaint = read_complaint(status, document, body, self.message)
        if own := self._own_code(complaint.document):
            complaint.codes.insert(0, own)
        vendor_code, code = self._by_code(complaint.codes)
        code = self._by_phrase(complaint, code) or code
        # Some servers say what a model cannot take with a 403, a 404 or a 500, and no code that we know.
        misfiled = code is None and complaint.status in (403, 404, 500) and complaint.status not in self.statuses
        code = code or self._by_status(complaint.status)
        repair, moves_on = None, False
        if misfiled or code in (Code.BAD_REQUEST, Code.CONTEXT_TOO_LONG):
            repair, moves_on = read_refusal(self.rules, complaint.message)
        if misfiled and (repair or moves_on):
            code, moves_on = Code.BAD_REQUEST, True
        param = complaint.param if code is Code.BAD_REQUEST else None
        return Failure(code, complaint.message, vendor_code, complaint.wait_s, param, moves_on, repair)

    def _own_code(self, document: Any) -> str | None:
        code = as_text(dig(document, self.code)) if self.code else None
        return None if code in self.ok else code

    def _has_error(self, document: dict[str, Any]) -> bool:
        if self.code and self.code[0] == "error" and as_text(dig(document, self.code)) in self.ok:
            return False
        return _says_something(document.get("error")) or "error" in (document.get("type"), document.get("object"))

    def _by_code(self, codes: list[str]) -> tuple[str | None, Code | None]:
        """The vendor's code that decided the matter (or else its first), and ours for it."""
        for table in (self.map, COMMON_CODES):
            for code in codes:
                if fits := [pattern for pattern in table if _like(code, pattern)]:
                    return code, table[max(fits, key=lambda pattern: ("*" not in pattern, len(pattern)))]
        return next(iter(codes), None), None

    def _by_phrase(self, complaint: Complaint, code: Code | None) -> Code | None:
        """Vendors file many things under "bad request" and "rate limit", so wording may sharpen those two."""
        tables = []
        if code in (None, Code.BAD_REQUEST, Code.RATE_LIMIT):
            tables.append(self.phrases)
        # A limit on tokens a minute is often worded like one on the prompt's length.
        if code in (None, Code.BAD_REQUEST) and complaint.status != 429:
            tables.append(COMMON_PHRASES)
        for table in tables:
            for phrase, meaning in table.items():
                if _like(complaint.message, f"*{phrase}*"):
                    return meaning
        return None

    def _by_status(self, status: int) -> Code:
        other = Code.BAD_REQUEST if 400 <= status < 500 else Code.UPSTREAM_ERROR
        return self.statuses.get(status) or COMMON_STATUSES.get(status, other)


def _says_something(error: Any) -> bool:
    """Some servers put an `error` of empty fields in every answer."""
    return any(error.values()) if isinstance(error, dict) else bool(error)


def _like(text: str, pattern: str) -> bool:
    return fnmatchcase(text.lower(), re.sub(r"[\[?]", r"[\g<0>]", pattern.lower()))
