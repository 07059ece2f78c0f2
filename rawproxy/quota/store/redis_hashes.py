"""Rows of counts in Redis. A table is a hash, in which a field is a row's names and its value is the row's counts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import redis

from rawproxy.quota.store.base import Row, StoreError

# Lua's own JSON would round large numbers, so counts are text with commas between them.
ADD_COUNTS = """
local function add_counts(key, field, more)
    local stored, sums = string.gmatch(redis.call('HGET', key, field) or '', '[^,]+'), {}
    for i, count in ipairs(more) do sums[i] = string.format('%.0f', count + (stored() or 0)) end
    redis.call('HSET', key, field, table.concat(sums, ','))
end
"""
# This script returns a whole hash as one JSON text, since the Redis client spends microseconds on each part of a reply.
_ROWS = """
local stored, rows = redis.call('HGETALL', KEYS[1]), {}
for i = 2, #stored, 2 do rows[i / 2] = '[' .. stored[i - 1] .. ',' .. stored[i] .. ']' end
return '[' .. table.concat(rows, ',') .. ']'
"""

_decode_rows = msgspec.json.Decoder(list[Row]).decode


def read_rows(client: Any, key: str) -> list[Row]:
    return _decode_rows(client.eval(_ROWS, 1, key))


@contextlib.contextmanager
def errors() -> Iterator[None]:
    """Turns any Redis error into a StoreError that names only its type, since its message may quote a secret."""
    try:
        yield
    except (redis.RedisError, OSError, ValueError) as error:
        raise StoreError(f"Redis: {type(error).__name__}") from None
