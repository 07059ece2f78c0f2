"""The access log's format: one line of JSON for each exchange."""

import functools
import json
import time

import msgspec

from rawproxy.observe.record import OK, Record

_encode = msgspec.json.Encoder().encode


def access_line(record: Record, now: float) -> bytes:
    """`now` is in seconds since the epoch. Fields that have their default value are left out, except for `code`."""
    is_ok = record.code == OK
    if is_ok:
        # msgspec omits a default only if it is the very same object, and a record from a worker holds a copy.
        record.code = OK
    try:
        fields = _encode(record)
    except UnicodeEncodeError:  # A client's or a vendor's words can hold a lone surrogate, which msgspec refuses.
        fields = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
    code = b'"code":"OK",' if is_ok else b""
    return b'{"time":"%b.%03dZ",%b%b\n' % (_format_second(int(now)), now % 1 * 1000, code, fields[1:])


@functools.lru_cache(maxsize=1)
def _format_second(second: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)).encode()
