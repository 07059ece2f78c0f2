"""Counts in Redis."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from rawproxy.quota.accounts import Account, AccountKey
from rawproxy.quota.spent import DAY_S, Spent, days_before, month_of
from rawproxy.quota.store.base import (
    KEEP_DAYS,
    PRESENCE_LIFETIME_S,
    Presence,
    Row,
    Write,
    add_rows,
    v1_spent,
)
from rawproxy.quota.store.redis_hashes import ADD_COUNTS, errors, read_rows
from rawproxy.quota.store.redis_users import RedisUsers

# A key's prefix names the version of the stored format that introduced the key.
V1 = "rawproxy:v1:"
V2 = "rawproxy:v2:"
V1_DAYS = 14  # Release 0.1 could write a day's counts a week late, and then kept them for a week.
ACCOUNT_DAYS = 45  # An account must outlive its month, and also the counts of release 0.1 that it was made from.

_PRESENCE = V1 + "presence"

_WRITE = f"""{ADD_COUNTS}
local revisions, accounts = unpack(KEYS)
local day, process, replaces, revision, document, sums = unpack(ARGV)
local account = day .. ' ' .. process
if (redis.call('HGET', revisions, account) or '0') ~= replaces then return 0 end
redis.call('HSET', revisions, account, revision)
redis.call('HSET', accounts, account, document)
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, {ACCOUNT_DAYS * DAY_S}) end
for key, rows in pairs(cjson.decode(sums)) do
    for names, more in pairs(rows) do add_counts(key, names, more) end
    redis.call('EXPIRE', key, {(KEEP_DAYS + 1) * DAY_S})
end
return 1
"""
_PAIRS = "return cjson.encode(redis.call('HGETALL', KEYS[1]))"


class _V1Spent(msgspec.Struct):
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


class _V1Account(msgspec.Struct):
    clients: dict[str, _V1Spent]


class RedisCounts:
    def __init__(self, client: Any) -> None:
        self.users = RedisUsers(client)
        self._redis = client

    def has_changed(self) -> bool:
        """Redis has no cheap way to tell."""
        return True

    @errors()
    def revisions(self, month: str) -> dict[AccountKey, int]:
        stored = list(msgspec.json.decode(self._redis.eval(_PAIRS, 1, f"{V2}revisions:{month}")))
        return {tuple(key.split(" ", 1)): int(value) for key, value in zip(stored[::2], stored[1::2], strict=True)}

    @errors()
    def accounts(self, keys: Sequence[AccountKey]) -> dict[AccountKey, Account]:
        batch = self._redis.pipeline()
        for day, process in keys:
            for kind in ("revisions", "accounts"):
                batch.hget(f"{V2}{kind}:{month_of(day)}", f"{day} {process}")
        answers = batch.execute()
        stored = zip(keys, answers[::2], answers[1::2], strict=True)
        return {key: Account(int(revision), document) for key, revision, document in stored if revision and document}

    @errors()
    def write(self, write: Write) -> bool:
        month = month_of(write.day)
        keys = f"{V2}revisions:{month}", f"{V2}accounts:{month}"
        sums = {
            _history_key(view, period): {msgspec.json.encode(row[:2])[1:-1].decode(): row[2:] for row in rows}
            for (view, period), rows in write.sums.items()
        }
        account = write.day, write.process, write.replaces, write.account.revision, write.account.document
        return bool(self._redis.eval(_WRITE, len(keys), *keys, *account, msgspec.json.encode(sums)))

    @errors()
    def history(self, view: str, periods: Sequence[str]) -> list[Row]:
        return add_rows(row for period in periods for row in read_rows(self._redis, _history_key(view, period)))

    @errors()
    def v1_days(self, today: str) -> list[str]:
        days = [days_before(today, count) for count in range(V1_DAYS + 1)]
        batch = self._redis.pipeline()
        for day in days:
            batch.exists(f"{V1}spending:{day}")
        return [day for day, exists in zip(days, batch.execute(), strict=True) if exists]

    @errors()
    def v1_spending(self, day: str, skipped: Collection[str]) -> dict[str, dict[str, Spent]]:
        key = f"{V1}spending:{day}"
        processes = list({process.decode() for process in self._redis.hkeys(key)} - set(skipped))
        documents = self._redis.hmget(key, processes) if processes else []
        return {
            process: {
                client: v1_spent(*msgspec.structs.astuple(spent))
                for client, spent in msgspec.json.decode(document, type=_V1Account).clients.items()
            }
            for process, document in zip(processes, documents, strict=True)
            if document
        }

    @errors()
    def exchange_presence(self, process: str, presence: Presence) -> dict[str, Presence]:
        batch = self._redis.pipeline()
        batch.hset(_PRESENCE, process, msgspec.json.encode(presence))
        batch.expire(_PRESENCE, PRESENCE_LIFETIME_S)
        batch.hgetall(_PRESENCE)
        stored = batch.execute()[-1]
        del stored[process.encode()]
        others = {other.decode(): msgspec.json.decode(value, type=Presence) for other, value in stored.items()}
        if gone := [other for other, each in others.items() if each.at < presence.at - PRESENCE_LIFETIME_S]:
            self._redis.hdel(_PRESENCE, *gone)
        return others

    @errors()
    def keep_accounts(self, months: Collection[str]) -> None:
        batch = self._redis.pipeline()
        for month in months:
            for kind in ("revisions", "accounts"):
                batch.expire(f"{V2}{kind}:{month}", ACCOUNT_DAYS * DAY_S)
        batch.execute()

    def prune(self, today: str) -> None:
        """There is nothing to do. Every key expires by Redis's own clock, whatever ours says."""


def _history_key(view: str, period: str) -> str:
    return f"{V2}history:{view}:{period}"
