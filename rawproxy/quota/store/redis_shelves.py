"""Shelves in Redis. Each call is one atomic script, so that sizes and counts of holders stay right across instances.

A shelf's keys start with `rawproxy:v3:NAME:`, and all of them expire by themselves:

    entry:KEY      a hash with the entry's client, holders and value
    order:CLIENT   that client's entries, each written "SIZE KEY", scored by when it expires
    sizes          each client's bytes
    swept          when expired entries were last taken out of `order` and `sizes`

The size is in `order` because it is still needed after Redis has deleted an expired entry.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from rawproxy.quota.store.redis_hashes import errors
from rawproxy.quota.store.shelves import ENTRY_OVERHEAD_BYTES, ORDER_STEP_S, SWEEP_S, Shelf

V3 = "rawproxy:v3:"

# Every script's arguments start with the time and the shelf's lifetime.
_COMMON = f"""
local prefix, sizes = KEYS[1], KEYS[1] .. 'sizes'
local now, keep = tonumber(ARGV[1]), tonumber(ARGV[2])
local keep_ms = math.ceil(keep * 1000)
local function entry(key) return prefix .. 'entry:' .. key end
local function order(client) return prefix .. 'order:' .. client end
local function member(key)
    return (redis.call('HSTRLEN', entry(key), 'value') + {ENTRY_OVERHEAD_BYTES}) .. ' ' .. key
end
local function extend(name)
    if redis.call('PTTL', name) < keep_ms then redis.call('PEXPIRE', name, keep_ms) end
end
local function unlist(client, listed)
    if redis.call('ZREM', order(client), listed) == 1 then
        local size = tonumber(string.match(listed, '^%d+'))
        if redis.call('HINCRBY', sizes, client, -size) <= 0 then redis.call('HDEL', sizes, client) end
    end
end
local function remove(client, listed)
    local key = string.match(listed, ' (.*)$')
    if member(key) == listed then redis.call('DEL', entry(key)) end
    unlist(client, listed)
end
local function list(client, key, position)
    local listed = member(key)
    local expires_at = string.format('%.6f', now + keep + position * {ORDER_STEP_S})
    if redis.call('ZADD', order(client), expires_at, listed) == 1 then
        redis.call('HINCRBY', sizes, client, string.match(listed, '^%d+'))
    end
    redis.call('PEXPIRE', entry(key), keep_ms)
    extend(order(client))
    extend(sizes)
end
local function client_of(key)
    local client = redis.call('HGET', entry(key), 'client')
    if client and tonumber(redis.call('ZSCORE', order(client), member(key)) or 0) > now then return client end
end
"""
_PUT = f"""
local client, max_bytes = ARGV[3], tonumber(ARGV[4])
local function expire(each)
    for _, listed in ipairs(redis.call('ZRANGEBYSCORE', order(each), '-inf', ARGV[1])) do remove(each, listed) end
    if redis.call('EXISTS', order(each)) == 0 then redis.call('HDEL', sizes, each) end
end
-- There may be thousands of clients, so the others' expired entries are sought only now and then.
local swept_at = tonumber(redis.call('GET', prefix .. 'swept') or 0)
if math.abs(now - swept_at) >= {SWEEP_S:g} then
    redis.call('SET', prefix .. 'swept', ARGV[1], 'PX', {SWEEP_S:g} * 1000)
    for _, each in ipairs(redis.call('HKEYS', sizes)) do expire(each) end
end
expire(client)
for i = 5, #ARGV, 2 do
    local key = ARGV[i]
    local earlier_client = client_of(key)
    if earlier_client then unlist(earlier_client, member(key)) end
    redis.call('HSET', entry(key), 'client', client, 'value', ARGV[i + 1])
    redis.call('HINCRBY', entry(key), 'holders', 1)
    list(client, key, (i - 5) / 2)
end
while true do
    local held, total, most, largest_client = redis.call('HGETALL', sizes), 0, 0, nil
    for i = 1, #held, 2 do
        local size = tonumber(held[i + 1])
        total = total + size
        if size > most then most, largest_client = size, held[i] end
    end
    if total <= max_bytes then return end
    local oldest = redis.call('ZRANGE', order(largest_client), 0, 0)[1]
    if oldest then remove(largest_client, oldest) else redis.call('HDEL', sizes, largest_client) end
end
"""
_GET = """
local renews, reads, values = ARGV[3] == '1', ARGV[4] == '1', {}
for i = 5, #ARGV do
    local client = client_of(ARGV[i])
    if client and renews then list(client, ARGV[i], i - 5) end
    if reads then values[i - 4] = client and redis.call('HGET', entry(ARGV[i]), 'value') or false end
end
return values
"""
_RELEASE = """
local deleted = 0
for i = 3, #ARGV do
    local client = client_of(ARGV[i])
    if client and redis.call('HINCRBY', entry(ARGV[i]), 'holders', -1) <= 0 then
        remove(client, member(ARGV[i]))
        deleted = deleted + 1
    end
end
return deleted
"""


class RedisShelves:
    def __init__(self, client: Any) -> None:
        self._redis = client

    def put(self, shelf: Shelf, now: float, client: str, entries: Mapping[str, bytes]) -> None:
        self._run(_PUT, shelf, now, client, shelf.max_bytes, *chain.from_iterable(entries.items()))

    def get(self, shelf: Shelf, now: float, keys: Sequence[str], renew: bool) -> list[bytes | None]:
        return list(self._run(_GET, shelf, now, int(renew), 1, *keys))

    def renew(self, shelf: Shelf, now: float, keys: Sequence[str]) -> None:
        self._run(_GET, shelf, now, 1, 0, *keys)

    def release(self, shelf: Shelf, now: float, keys: Sequence[str]) -> int:
        return int(self._run(_RELEASE, shelf, now, *keys))

    def _run(self, script: str, shelf: Shelf, now: float, *arguments: Any) -> Any:
        with errors():
            return self._redis.eval(_COMMON + script, 1, f"{V3}{shelf.name}:", now, shelf.keep_s, *arguments)
