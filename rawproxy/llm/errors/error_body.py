"""Reads what a vendor said in an error body, in any of the shapes that vendors use, without judging it."""

import json
import re
from dataclasses import dataclass
from http.client import responses
from typing import Any

from rawproxy.llm.events import JsonPath
from rawproxy.llm.jsonio import dig

MAX_MESSAGE = 2000
MAX_CODE = 100
MAX_ITEMS = 8  # read from any one list
MAX_BODY = 16 * 1024  # searched, of a body that is not JSON

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = r"(\d{1,9}(?:\.\d{1,12})?) ?(ms|s|m|h)(?:ec|in|our)?(?:ond|ute)?s?(?![a-z])"
_WAIT = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_SPAN} ?)+)")


@dataclass(slots=True)
class Complaint:
    document: Any
    status: int  # inside a 200, the one that the body names, if any
    codes: list[str]  # the most specific first
    message: str  # never empty
    wait_s: float | None
    param: str | None


def as_text(value: Any) -> str | None:
    """A code as text, since vendors send the same one as a string or a number."""
    if isinstance(value, str):
        return _bounded(value, MAX_CODE) or None
    return json.dumps(value)[:MAX_CODE] if isinstance(value, int | float) else None


def unwrap(document: Any) -> Any:
    """Google sends some errors as a list of one."""
    return document[0] if isinstance(document, list) and document else document


def read_complaint(status: int, document: Any, body: bytes, message_path: JsonPath | None) -> Complaint:
    text = ""
    if document is None:
        text = body[:MAX_BODY].decode(errors="replace").strip()
        document = _framed_json(text)
    document = unwrap(document)
    error = _error_object(document)
    words = (message_path and _words(dig(document, message_path))) or _wording(document, error)
    param = as_text(error.get("param"))
    if param and param.count(" ") > 1:  # Xiaomi says only "Param Incorrect", and keeps the reason here
        words, param = ": ".join(filter(None, (words, param))), None
    message = _bounded(words, MAX_MESSAGE) or _describe(status, text if document is None else "")
    return Complaint(
        document=document,
        status=status if status >= 300 else _inner_status(error, text) or status,
        codes=_codes(error, message),
        message=message,
        wait_s=_wait(error, message),
        param=param,
    )


def _framed_json(text: str) -> Any:
    """The JSON of an error that was sent as a server-sent event."""
    line = re.search(r"^data:(.*)", text, re.MULTILINE)
    try:
        return json.loads(line[1] if line else text)
    except (ValueError, RecursionError):
        return None


def _error_object(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        return {}
    nested = unwrap(document.get("error") or document.get("detail"))
    return nested if isinstance(nested, dict) and "loc" not in nested else document


def _items(value: Any) -> list[Any]:
    return value[:MAX_ITEMS] if isinstance(value, list) else [value]


def _wording(document: Any, error: dict[str, Any]) -> str:
    places = [error.get(key) for key in ("message", "msg", "error_msg", "error", "detail")]
    words = next(filter(None, map(_words, [*places, document])), "")
    # OpenRouter says only "Provider returned error", and keeps the provider's words here.
    raw = _words(dig(error, ("metadata", "raw")))
    return ": ".join(filter(None, (words, raw)))


def _words(value: Any) -> str:
    """A message, or pydantic's list of faults without the inputs that it echoes, which are the user's prompt."""
    if isinstance(value, dict):
        value = value.get("detail")
    faults = []
    for item in _items(value):
        if isinstance(item, str):
            faults.append(item.strip())
        elif isinstance(item, dict) and isinstance(item.get("msg"), str):
            place = ".".join(filter(None, map(as_text, _items(item.get("loc")))))
            faults.append(f"{place}: {item['msg']}" if place else item["msg"])
    return "; ".join(faults)


def _describe(status: int, text: str) -> str:
    """How it failed, for an error with no message of its own."""
    how = f"HTTP {status} {responses.get(status, '')}".strip() if status != 200 else "an error"
    if text.startswith("<"):
        return f"answered {how} with an HTML page"
    if text and text[0] not in "{[" and "\ufffd" not in text:
        return f"answered {how}: {_bounded(' '.join(text.split()), MAX_MESSAGE)}"
    return f"answered {how} with no message"


def _bounded(text: str, limit: int) -> str:
    """Text that is safe to encode. A cut drops the word that it splits: half a key would escape redaction."""
    if len(text) > limit:
        text = text[:limit].rstrip("".join(map(chr, range(0x21, 0x7F)))) + "…"
    return text.encode(errors="replace").decode().strip()


def _inner_status(error: dict[str, Any], text: str) -> int | None:
    framed = re.search(r"^:HTTP_STATUS/(\d+)", text, re.MULTILINE)
    named = [error.get(key) for key in ("status_code", "http_code", "status", "code")]
    for value in map(as_text, [*named, framed and framed[1]]):
        if value and re.fullmatch(r"[45][0-9][0-9]", value):
            return int(value)
    # This type also comes with a 401 or a 402, so it counts only where there is no status.
    return 400 if error.get("type") == "invalid_request_error" else None


def _codes(error: dict[str, Any], message: str) -> list[str]:
    found = []
    for detail in _items(error.get("details")):
        found += [dig(detail, ("error_code",)), dig(detail, ("reason",))]
        found += [dig(violation, ("quotaId",)) for violation in _items(dig(detail, ("violations",)))]
    if isinstance(error.get("status"), str):
        found.append(error["status"])
    found += [error.get("code"), error.get("error_code")]
    if closing := re.search(r"\((\d{4})\)$", message):  # MiniMax: "... (1027)"
        found.append(closing[1])
    found += [dig(error, ("metadata", "error_type")), error.get("type")]
    return [code for code in map(as_text, found) if code and code != "error"]


def _wait(error: dict[str, Any], message: str) -> float | None:
    delays = (as_text(dig(detail, ("retryDelay",))) for detail in _items(error.get("details")))
    named = _WAIT.search(message.lower())
    spans = re.findall(_SPAN, next(filter(None, delays), named[1] if named else ""))
    return sum(float(number) * _UNITS[unit] for number, unit in spans) if spans else None
