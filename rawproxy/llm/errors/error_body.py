"""Reads what a vendor said in an error body, in any of the shapes that vendors use, without judging it."""

import json
import re
from dataclasses import dataclass
from http.client import responses
from typing import Any

from rawproxy.llm.events import JsonPath
from rawproxy.llm.jsonio import dig

MAX_MESSAGE_CHARS = 2000
MAX_CODE_CHARS = 100
MAX_ITEMS = 8  # No more items than this are read from any one list.
MAX_BODY = 16 * 1024  # No more bytes than this are searched in a body that is not JSON.
MAX_WRAPPINGS = 3

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(\d{1,9}(?:\.\d{1,12})?) ?(ms|s|m|h)(?:ec|in|our)?(?:ond|ute)?s?(?![a-z])"
_WAIT = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_DURATION} ?)+)")
# The `message` member of an error that another server has quoted, as JSON or as a Python dict.
_QUOTED_MESSAGE = re.compile(r"""["'](?:[mM]essage|msg)["']\s*:\s*(["'])((?:\\.|(?!\1)[^\\])++)""")
# Matches the prefix that Bedrock or DashScope puts before a model server's message, and the request id that relays put
# after it.
_DECORATION = re.compile(
    r"^.{0,100}returned the following errors: |^<\d{3}> [\w.]+: |\s*[(\[]?\b(?:request|trace)[ _]?id: .*", re.IGNORECASE
)
_BAD_REQUEST_TYPE = re.compile(r"invalid_?(request|argument|param)|bad_?request|validation", re.IGNORECASE)


@dataclass(slots=True)
class ErrorBody:
    """The facts in one error."""

    document: Any
    status: int  # For an error inside a 200, this is the status that the body names or implies, if it does.
    codes: list[str]  # The vendor's error codes, with the most specific first.
    message: str  # The message that the client is shown. It is never empty.
    cause: str  # The message without what relays and clouds have wrapped around the model server's own words.
    wait_s: float | None
    param: str | None
    is_web_page: bool  # The body is HTML, so a web server or a firewall wrote it, and not an API.
    is_wordless: bool  # The body has no words that we can read, so `message` is our own.


def as_text(value: Any) -> str | None:
    """Returns a code as text, since vendors send the same one as a string or as a number."""
    if isinstance(value, str):
        return _shortened(value, MAX_CODE_CHARS) or None
    return json.dumps(value)[:MAX_CODE_CHARS] if isinstance(value, int | float) else None


def first_of_list(document: Any) -> Any:
    """Returns a list's first item, or any other value as it is. Google sends some errors as a list of one."""
    return document[0] if isinstance(document, list) and document else document


def read_error_body(status: int, document: Any, body: bytes, message_path: JsonPath | None) -> ErrorBody:
    """Extracts the status, codes, message and advised wait from a vendor's error.

    `document` is the parsed body, or None if the body is not JSON. `message_path` is where the provider's config says
    that the message lies.
    """
    text = ""
    if document is None:
        text = body[:MAX_BODY].decode(errors="replace").strip()
        document = _json_in_event(text)
    document = first_of_list(document)
    error = _error_object(document)
    words = (message_path and _words(dig(document, message_path))) or _find_message(document, error)
    param = as_text(error.get("param"))
    if param and param.count(" ") > 1:
        # Xiaomi's message is only "Param Incorrect", and its reason is in `param`.
        words = ": ".join(filter(None, (words, param)))
        param = None
    message = _shortened(words, MAX_MESSAGE_CHARS) or _describe(status, text if document is None else "")
    return ErrorBody(
        document=document,
        status=status if status >= 300 else _inner_status(error, text) or status,
        codes=_codes(error),
        message=message,
        cause=_innermost(message),
        wait_s=_wait(error, message),
        param=param,
        is_web_page=document is None and text.startswith("<"),
        is_wordless=not words and (document is not None or not _is_plain_text(text)),
    )


def _json_in_event(text: str) -> Any:
    """Parses an error that was sent as an event, or with more after it. Returns None if there is no JSON in it."""
    line = re.search(r"^data:(.*)", text, re.MULTILINE)
    try:
        if text.startswith("{"):
            return json.JSONDecoder().raw_decode(text)[0]
        return json.loads(line[1] if line else text)
    except (ValueError, RecursionError):
        return None


def _error_object(document: Any) -> dict[str, Any]:
    """Returns the object that holds the error's code and message, which may be the document itself."""
    if not isinstance(document, dict):
        return {}
    nested = first_of_list(document.get("error") or document.get("errors") or document.get("detail"))
    return nested if isinstance(nested, dict) and "loc" not in nested else document


def _items(value: Any) -> list[Any]:
    return value[:MAX_ITEMS] if isinstance(value, list) else [value]


def _find_message(document: Any, error: dict[str, Any]) -> str:
    places = [error.get(key) for key in ("message", "Message", "msg", "error_msg", "error_message", "error", "detail")]
    words = next(filter(None, map(_words, [*places, document])), "")
    # OpenRouter says only "Provider returned error", and keeps the provider's words here.
    raw = _words(dig(error, ("metadata", "raw")))
    return ": ".join(filter(None, (words, raw)))


def _words(value: Any) -> str:
    """Reads a message, or pydantic's list of faults. The inputs that pydantic echoes are left out: they are prompts."""
    if isinstance(value, dict):
        value = value.get("detail") or value.get("message")
    faults = []
    for item in _items(value):
        if isinstance(item, str):
            faults.append(item.strip())
        elif isinstance(item, dict) and isinstance(item.get("msg"), str):
            field_path = ".".join(filter(None, map(as_text, _items(item.get("loc")))))
            faults.append(f"{field_path}: {item['msg']}" if field_path else item["msg"])
    return "; ".join(faults)


def _innermost(message: str) -> str:
    """Takes off the layers that servers on the way have put around an error, each quoting the one behind it."""
    for _ in range(MAX_WRAPPINGS):
        quoted = _QUOTED_MESSAGE.search(message)
        if quoted is None:
            break
        message = _unescaped(quoted[2])
    return _DECORATION.sub("", message).strip() or message


def _unescaped(text: str) -> str:
    try:
        return str(json.loads(f'"{text}"'))
    except ValueError:
        return text.replace("\\'", "'")  # The text is not a JSON string: it came from Python, or was cut short.


def _describe(status: int, text: str) -> str:
    """Says how a call failed, for an error that has no message of its own."""
    how = f"HTTP {status} {responses.get(status, '')}".strip() if status != 200 else "an error"
    if text.startswith("<"):
        return f"answered {how} with an HTML page"
    if _is_plain_text(text):
        return f"answered {how}: {_shortened(' '.join(text.split()), MAX_MESSAGE_CHARS)}"
    return f"answered {how} with no message"


def _is_plain_text(text: str) -> bool:
    return bool(text) and text[0] not in "<{[" and "\ufffd" not in text


def _shortened(text: str, limit: int) -> str:
    """Returns the text cut to `limit` characters, with any lone surrogate replaced.

    A word that the cut would split is dropped whole, since half of an API key would escape redaction.
    """
    if len(text) > limit:
        text = text[:limit].rstrip("".join(map(chr, range(0x21, 0x7F)))) + "…"
    return text.encode(errors="replace").decode().strip()


def _inner_status(error: dict[str, Any], text: str) -> int | None:
    """Returns the status that an error inside a 200 would have had by itself, if its body tells."""
    in_comment = re.search(r"^:HTTP_STATUS/(\d+)", text, re.MULTILINE)
    named = [error.get(key) for key in ("status_code", "statusCode", "http_code", "http_status_code", "status", "code")]
    named.append(error.get("error_type"))
    for value in map(as_text, [*named, in_comment and in_comment[1]]):
        if value and re.fullmatch(r"[45][0-9][0-9]", value):
            return int(value)
    # A type such as `invalid_request_error` implies 400 only if the body names no status, since vendors also use those
    # types with a 401 or a 402.
    return 400 if any(map(_BAD_REQUEST_TYPE.search, _codes(error))) else None


def _codes(error: dict[str, Any]) -> list[str]:
    found = []
    for detail in _items(error.get("details")):
        found += [dig(detail, ("error_code",)), dig(detail, ("reason",))]
        found += [dig(violation, ("quotaId",)) for violation in _items(dig(detail, ("violations",)))]
    if isinstance(error.get("status"), str):
        found.append(error["status"])
    found += [error.get("code"), error.get("error_code")]
    found += [dig(error, ("metadata", "error_type")), error.get("error_type"), error.get("type")]
    return [code for code in map(as_text, found) if code and code != "error"]


def _wait(error: dict[str, Any], message: str) -> float | None:
    """Returns the seconds that the vendor asks us to wait, in Google's `retryDelay` or in words."""
    delays = (as_text(dig(detail, ("retryDelay",))) for detail in _items(error.get("details")))
    in_words = _WAIT.search(message.lower())
    parts = re.findall(_DURATION, next(filter(None, delays), in_words[1] if in_words else ""))
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts) if parts else None
