"""Finds a vendor's error in a body or an event, and gives it one of our codes.

An error is judged by the vendor's code, then by its words (`keywords.py`), then by its status. The codes and statuses
that most vendors share are here. What is particular to one vendor is data, in its preset or in the config.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from rawproxy.llm.adapt.named_fields import repair_for_named_fields
from rawproxy.llm.adapt.rules import MIN_ROOM, Rule, read_refusal
from rawproxy.llm.errors.error_body import ErrorBody, as_text, first_of_list, read_error_body
from rawproxy.llm.errors.failure import Code, Failure, Repair
from rawproxy.llm.errors.keywords import is_passing, meaning_of, room_for_output
from rawproxy.llm.events import JsonPath
from rawproxy.llm.jsonio import dig

# OpenAI's, Anthropic's and Google's codes, and patterns for the variants that other vendors and relays make of them.
COMMON_CODES = {
    "*rate*limit*": Code.RATE_LIMIT,
    "too_many_requests*": Code.RATE_LIMIT,
    "slow_down": Code.RATE_LIMIT,
    "RESOURCE_EXHAUSTED": Code.RATE_LIMIT,
    "insufficient*quota*": Code.QUOTA_EXCEEDED,
    "insufficient*balance*": Code.QUOTA_EXCEEDED,
    "insufficient*credit*": Code.QUOTA_EXCEEDED,
    "insufficient*funds*": Code.QUOTA_EXCEEDED,
    "pre_consume*quota_failed": Code.QUOTA_EXCEEDED,
    "usage_limit_reached": Code.QUOTA_EXCEEDED,
    "credit_balance_exhausted": Code.QUOTA_EXCEEDED,
    "billing_error": Code.QUOTA_EXCEEDED,
    "billing_hard_limit_reached": Code.QUOTA_EXCEEDED,
    "usage_not_included": Code.QUOTA_EXCEEDED,
    "*_spend_limit_*": Code.QUOTA_EXCEEDED,
    "invalid_api_key": Code.AUTH_FAILED,
    "authentication_error": Code.AUTH_FAILED,
    "permission_error": Code.AUTH_FAILED,
    "API_KEY_INVALID": Code.AUTH_FAILED,
    "*overloaded*": Code.OVERLOADED,
    "model_not_found": Code.MODEL_NOT_FOUND,
    "not_found_error": Code.MODEL_NOT_FOUND,
    "invalid_model": Code.MODEL_NOT_FOUND,
    "model*deactivated": Code.MODEL_NOT_FOUND,
    "model_decommissioned": Code.MODEL_NOT_FOUND,
    "model_not_supported": Code.MODEL_NOT_FOUND,
    "model_not_available": Code.MODEL_NOT_FOUND,
    "*context*exceeded*": Code.CONTEXT_TOO_LONG,
    "exceed*context*": Code.CONTEXT_TOO_LONG,
    "*context_too_l*": Code.CONTEXT_TOO_LONG,
    "*prompt*too_long*": Code.CONTEXT_TOO_LONG,
    "*prompt_tokens_exceeded": Code.CONTEXT_TOO_LONG,
    "content_filter*": Code.CONTENT_BLOCKED,
    "sensitive_words*": Code.CONTENT_BLOCKED,
    "data*inspection*failed": Code.CONTENT_BLOCKED,
    "*_policy_violation": Code.CONTENT_BLOCKED,
    "cyber_policy": Code.CONTENT_BLOCKED,
    "bio_policy": Code.CONTENT_BLOCKED,
    # The codes below come inside a Responses stream, with no HTTP status. They are listed so that the request, which
    # would fail again, is not retried.
    "invalid_prompt": Code.BAD_REQUEST,
    "invalid_*image*": Code.BAD_REQUEST,
    "image_*too_*": Code.BAD_REQUEST,
    "image_parse_error": Code.BAD_REQUEST,
    "image_file_not_found": Code.BAD_REQUEST,
    "empty_image_file": Code.BAD_REQUEST,
    "failed_to_download_image": Code.BAD_REQUEST,
    "unsupported_image_media_type": Code.BAD_REQUEST,
}

# Any other 4xx is BAD_REQUEST, and anything else UPSTREAM_ERROR.
COMMON_STATUSES = {
    401: Code.AUTH_FAILED,
    402: Code.QUOTA_EXCEEDED,
    403: Code.AUTH_FAILED,
    404: Code.MODEL_NOT_FOUND,
    408: Code.UPSTREAM_ERROR,
    410: Code.MODEL_NOT_FOUND,
    424: Code.UPSTREAM_ERROR,  # The server's own upstream failed.
    429: Code.RATE_LIMIT,
    499: Code.UPSTREAM_ERROR,  # 499 means that the client left. We did not, so a proxy in between gave up.
    503: Code.OVERLOADED,
    529: Code.OVERLOADED,
}

# A document with one of these members is taken for an answer, even if it also has a `message` and a code.
_ANSWER_MEMBERS = ("choices", "candidates", "output", "content", "delta", "data", "results", "type", "id")
_KEY_FAULTS = (Code.RATE_LIMIT, Code.QUOTA_EXCEEDED, Code.AUTH_FAILED)
_REFUSALS = (Code.BAD_REQUEST, Code.CONTEXT_TOO_LONG)
# Some servers and relays report a bad request under one of these statuses, with no code that we know.
_VAGUE_STATUSES = (200, 403, 404, 500, 502)
# These are the words in which web frameworks and vendors refuse a path, as opposed to a model.
_NO_SUCH_PATH = re.compile(
    r"(?:^|: )(?:404 )?(?:page |resource |file )?not found\.?$|\b(?:invalid|unknown)(?: request)? url\b", re.IGNORECASE
)
CHECK_THE_PATH = "the server seems to have no such path, so check `base_url` and `dialect`"
CHECK_THE_WAY = "a firewall or proxy on the way may have blocked it, whatever the key"


@dataclass(frozen=True, slots=True)
class ErrorTable:
    """One provider's rules, which come before the common ones. Codes and phrases ignore case, and `*` is any run."""

    code: JsonPath | None = None  # A value at this path that is not in `ok` makes the document an error.
    message: JsonPath | None = None
    ok: frozenset[str] = frozenset({"0"})
    map: Mapping[str, Code] = field(default_factory=dict)
    phrases: Mapping[str, Code] = field(default_factory=dict)
    statuses: Mapping[int, Code] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()  # The rules that say what a refusal's words reveal about the model.

    def find(self, document: Any) -> Failure | None:
        """Returns the error in an event or a body that came with a 200, if there is one."""
        if not isinstance(document, dict) and not isinstance(document := first_of_list(document), dict):
            return None
        if self.code and self._own_code(document):
            return self.classify(200, document)
        mentions_error = "error" in document or "error" in (document.get("type"), document.get("object"))
        if mentions_error and self._has_error(document):
            return self.classify(200, document)
        choices = document.get("choices")
        if isinstance(choices, list):
            for choice in choices:
                if isinstance(choice, dict) and "error" in choice and _says_something(choice["error"]):
                    return self.classify(200, choice)
        elif self.code is None and _is_bare_error(document):
            return self.classify(200, document)
        return None

    def classify(self, status: int, document: Any, body: bytes = b"") -> Failure:
        """Returns the Failure for a response that is known to be an error.

        `document` is the parsed body, or None if the body is not JSON.
        """
        error = read_error_body(status, document, body, self.message)
        if own := self._own_code(error.document):
            error.codes.insert(0, own)
        vendor_code, by_code = self._by_code(error.codes)
        stated = by_code or self._by_status(error.status)
        # MiniMax ends its message with its code, as in "... (1027)".
        if by_code is None and (closing := re.search(r"\((\d{4})\)$", error.message)):
            vendor_code, by_code = self._by_code([closing[1]])
        by_phrase = self._by_phrase(error, by_code)
        by_keywords = None if by_phrase else _by_keywords(error, by_code)
        code = by_phrase or by_keywords or by_code or stated

        known = by_code or by_phrase or by_keywords or self.statuses.get(error.status)
        is_vague = not known and error.status in _VAGUE_STATUSES
        repair, moves_on = self._read_refusal(error, code) if is_vague or code in _REFUSALS else (None, False)
        if is_vague and (repair or moves_on):
            code = Code.BAD_REQUEST
            moves_on = moves_on or error.status != 200
        elif by_keywords is Code.CONTEXT_TOO_LONG and (repair.lasting if repair else moves_on):
            code = Code.BAD_REQUEST  # A rule has found that something other than the prompt is too long.
        # A firewall may block a request for its text or its origin, which says nothing about the key.
        is_blocked = error.status == 403 and error.is_web_page and not known
        return Failure(
            code,
            error.message,
            vendor_code,
            retry_after_s=error.wait_s,
            field=error.param if code is Code.BAD_REQUEST else None,
            moves_on=moves_on,
            repair=repair,
            cools_key=not is_blocked and (code not in _KEY_FAULTS or stated in _KEY_FAULTS),
            from_vendor=True,
            hint=CHECK_THE_WAY if is_blocked else CHECK_THE_PATH if _refuses_the_path(error) else None,
        )

    def _read_refusal(self, error: ErrorBody, code: Code) -> tuple[Repair | None, bool]:
        """Returns the repair that a refusal calls for, and whether another target may do better."""
        if code is Code.CONTEXT_TOO_LONG and (room := room_for_output(error.cause)) is not None:
            return Repair((("max_output", room),), lasting=False) if room >= MIN_ROOM else None, False
        for words in dict.fromkeys((error.cause, error.message)):
            repair, moves_on = read_refusal(self.rules, words)
            if repair or moves_on:
                return repair, moves_on
        if code is not Code.BAD_REQUEST or error.status not in (400, 422):
            return None, False
        repair = repair_for_named_fields(error.cause, error.param)
        return repair, repair is None and is_passing(error.cause)

    def _own_code(self, document: Any) -> str | None:
        """Returns the error code at the path that this provider names, unless it means success."""
        code = as_text(dig(document, self.code)) if self.code else None
        return None if code in self.ok else code

    def _has_error(self, document: dict[str, Any]) -> bool:
        if self.code and self.code[0] == "error" and as_text(dig(document, self.code)) in self.ok:
            return False
        return _says_something(document.get("error")) or "error" in (document.get("type"), document.get("object"))

    def _by_code(self, codes: list[str]) -> tuple[str | None, Code | None]:
        """Returns the first of the vendor's codes that a table knows, and our code for it.

        If no table knows any, it returns the vendor's first code and None.
        """
        for table in (self.map, COMMON_CODES):
            for code in codes:
                if fits := [pattern for pattern in table if _like(code, pattern)]:
                    most_exact = max(fits, key=lambda pattern: ("*" not in pattern, len(pattern)))
                    return code, table[most_exact]
        return next(iter(codes), None), None

    def _by_phrase(self, error: ErrorBody, code: Code | None) -> Code | None:
        """Returns the code that the provider's `phrases` give the message.

        Phrases apply only if `code` is None, "bad request" or "rate limit". Vendors file many different failures under
        those two codes.
        """
        if code not in (None, Code.BAD_REQUEST, Code.RATE_LIMIT):
            return None
        return next((meaning for phrase, meaning in self.phrases.items() if _like(error.message, f"*{phrase}*")), None)

    def _by_status(self, status: int) -> Code:
        other = Code.BAD_REQUEST if 400 <= status < 500 else Code.UPSTREAM_ERROR
        return self.statuses.get(status) or COMMON_STATUSES.get(status, other)


def _refuses_the_path(error: ErrorBody) -> bool:
    """Whether the server seems to lack the path that it was asked for, as when `base_url` lacks its `/v1`."""
    if error.status == 404:
        return error.is_wordless or _NO_SUCH_PATH.search(error.message) is not None
    return error.status == 405


def _by_keywords(error: ErrorBody, code: Code | None) -> Code | None:
    """Returns the code that the message's key words give.

    They apply if the vendor's code is unknown, or is only "bad request" or "rate limit".
    """
    if code is Code.RATE_LIMIT:
        return meaning_of(error.cause, 429)
    if code not in (None, Code.BAD_REQUEST):
        return None
    return meaning_of(error.cause, error.status)


def _is_bare_error(document: dict[str, Any]) -> bool:
    """Whether a document with no `error` member is still an error, as `{"code": 500, "msg": "..."}` is."""
    if document.get("error_message") or document.get("error_msg"):
        return not any(document.get(name) for name in _ANSWER_MEMBERS if name != "id")
    if not any(map(document.get, ("message", "msg", "detail", "errors"))) or any(map(document.get, _ANSWER_MEMBERS)):
        return False
    codes = [as_text(document.get(name)) or "" for name in ("code", "status", "status_code", "statusCode")]
    has_error_code = any(code.isdecimal() and int(code) >= 400 for code in codes)
    return has_error_code or document.get("success") is False or document.keys() == {"detail"}


def _says_something(error: Any) -> bool:
    """Whether an `error` member has any content. Some servers put one with empty fields in every answer."""
    return any(error.values()) if isinstance(error, dict) else bool(error)


def _like(text: str, pattern: str) -> bool:
    """Whether the text matches the pattern in any letter case. Only `*` is special in the pattern."""
    return fnmatchcase(text.lower(), re.sub(r"[\[?]", r"[\g<0>]", pattern.lower()))
