"""Users' spending in Redis."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from rawproxy.quota.spent import DAY_S
from rawproxy.quota.store.base import KEEP_DAYS, MAX_USERS, NOBODY, OTHER_USERS, Row, UserBatch
from rawproxy.quota.store.redis_hashes import ADD_COUNTS, errors, read_rows

PREFIX = "rawproxy:v3:users:"
_KEEP_S = (KEEP_DAYS + 1) * DAY_S
# The lifetime of the keys that only running processes read. They need only outlast their month.
_WORKING_S = 45 * DAY_S

# Names reach these scripts as JSON strings, and a hash's field is such strings with commas between them.
_COMMON = f"""{ADD_COUNTS}
local prefix, nobody, others = '{PREFIX}', '"{NOBODY}"', '"{OTHER_USERS}"'
local lifetimes = {{}}
local function key(name, lifetime)
    lifetimes[prefix .. name] = lifetime
    return prefix .. name
end
local function totals(period) return key('totals:' .. period, {_KEEP_S}) end
local function places(day) return key('places:' .. day, {_WORKING_S}) end
local function is_new(period, client, user)
    return user ~= nobody and user ~= others and redis.call('HEXISTS', totals(period), client .. ',' .. user) == 0
end

-- The version follows the clock, so that it goes on rising if Redis loses its data.
local version_key = key('version', {_WORKING_S})
local before = redis.call('GET', version_key) or '0'
local version = string.format('%.0f', math.max(before + 1, tonumber(ARGV[1])))
local function note_change(period, field)
    redis.call('ZADD', key('changes:' .. period, {_WORKING_S}), version, field)
end
local function finish()
    redis.call('SET', version_key, version)
    for name, lifetime in pairs(lifetimes) do redis.call('EXPIRE', name, lifetime) end
end
"""
_ADD = f"""{_COMMON}
local last_batch = key('batch:' .. ARGV[3], {_WORKING_S})
if tonumber(redis.call('GET', last_batch) or 0) >= tonumber(ARGV[4]) then return {{before, before}} end
redis.call('SET', last_batch, ARGV[4])
for _, row in ipairs(cjson.decode(ARGV[2])) do
    local day, client, user, target, counts = unpack(row)
    if is_new(day, client, user) and redis.call('HINCRBY', places(day), client, 1) > {MAX_USERS} then user = others end
    local field = client .. ',' .. user
    add_counts(key('targets:' .. day, {_KEEP_S}), field .. ',' .. target, counts)
    for _, period in ipairs({{day, string.sub(day, 1, 7)}}) do
        add_counts(totals(period), field, counts)
        note_change(period, field)
    end
end
finish()
return {{before, version}}
"""
_WRITE_BACK = f"""{_COMMON}
for _, row in ipairs(cjson.decode(ARGV[2])) do
    local period, client, user, counts = unpack(row)
    local field = client .. ',' .. user
    local stored_requests = string.match(redis.call('HGET', totals(period), field) or '-1', '^[^,]+')
    if counts[1] > tonumber(stored_requests) then
        if #period > 7 and is_new(period, client, user) then redis.call('HINCRBY', places(period), client, 1) end
        redis.call('HDEL', totals(period), field)
        add_counts(totals(period), field, counts)
        note_change(period, field)
    end
end
finish()
"""
_CHANGED = """
local changed, rows = redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[1], '+inf', 'WITHSCORES'), {}
for i = 1, #changed, 2 do
    local counts = redis.call('HGET', KEYS[2], changed[i])
    if counts then rows[#rows + 1] = '[' .. changed[i] .. ',' .. counts .. ']' end
end
return '[' .. (changed[#changed] or ARGV[1]) .. ',[' .. table.concat(rows, ',') .. ']]'
"""
_WRITE_BACK_ROWS = 5000  # Redis serves nobody else while a script runs, so a large write-back is cut up.

_read_changed = msgspec.json.Decoder(tuple[int, list[Row]]).decode


class RedisUsers:
    def __init__(self, client: Any) -> None:
        self._redis = client

    @errors()
    def add(self, batch: UserBatch) -> tuple[int, int]:
        rows = [(row[0], _quoted(row[1]), _quoted(row[2]), _quoted(row[3]), row[4:]) for row in batch.rows]
        arguments = int(batch.at * 1000), msgspec.json.encode(rows), batch.process, batch.number
        before, after = self._redis.eval(_ADD, 0, *arguments)
        return int(before), int(after)

    @errors()
    def write_back(self, rows: Sequence[Row], at: float) -> None:
        quoted = [(row[0], _quoted(row[1]), _quoted(row[2]), row[3:]) for row in rows]
        for start in range(0, len(quoted), _WRITE_BACK_ROWS):
            part = quoted[start : start + _WRITE_BACK_ROWS]
            self._redis.eval(_WRITE_BACK, 0, int(at * 1000), msgspec.json.encode(part))

    @errors()
    def changed(self, period: str, since: int) -> tuple[int, list[Row]]:
        keys = f"{PREFIX}changes:{period}", f"{PREFIX}totals:{period}"
        return _read_changed(self._redis.eval(_CHANGED, len(keys), *keys, since))

    @errors()
    def history(self, periods: Sequence[str], by_target: bool) -> list[Row]:
        groups = defaultdict(list)
        for period in periods:
            for row in read_rows(self._redis, f"{PREFIX}{'targets' if by_target else 'totals'}:{period}"):
                row = row if by_target else (*row[:2], "", *row[2:])
                groups[row[:3]].append(row[3:])
        return [(*names, *map(sum, zip(*group, strict=True))) for names, group in groups.items()]


def _quoted(name: str) -> str:
    return msgspec.json.encode(name).decode()
