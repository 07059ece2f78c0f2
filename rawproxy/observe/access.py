"""The access log's format: one line of JSON for each exchange."""

import functools
import json
import time

import msgspec

from rawproxy.observe.record import OK, Record

_encode = msgspec.json.Encoder().encode


def access_line(record: Record, now: float) -> bytes:
    """Returns an exchange's line for the access log. `now` is in seconds since the epoch.

    Fields that have their default value are left out, except for `code`.
    """
    is_ok = record.code == OK
    if is_ok:
        # We write an OK code ourselves, so msgspec must omit it. It omits a default only if that is the very same
        # object, and a record from a worker holds a copy.
        record.code = OK
    code = b'"code":"OK",' if is_ok else b""
    return b'{"time":"%b",%b%b\n' % (format_time(now).encode(), code, to_json(record)[1:])


def to_json(value: object) -> bytes:
    """Encodes a value as JSON, even if it holds text from a client or a vendor that is not valid Unicode."""
    try:
        return _encode(value)
    except UnicodeEncodeError:  # The text holds a lone surrogate, which msgspec refuses.
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")


def format_time(when: float) -> str:
    """Writes seconds since the epoch as a time in UTC, to the millisecond."""
    return f"{_format_second(int(when))}.{int(when % 1 * 1000):03d}Z"


@functools.lru_cache(maxsize=1)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
