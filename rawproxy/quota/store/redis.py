"""The store in Redis, which several instances can share."""

from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rawproxy.quota.store.base import TICKET_HORIZON_S, Put, Room, StoreError, Ticket
from rawproxy.quota.store.redis_counts import V1, RedisCounts
from rawproxy.quota.store.redis_hashes import errors
from rawproxy.quota.store.redis_shelves import RedisShelves

TIMEOUT_S = 2

_TICKET_KEYS = [V1 + name for name in ("tickets:expiry", "tickets:owner", "tickets:held", "ticket:")]

# Tickets are changed by Lua scripts, which Redis runs atomically. So the limits on tickets hold across instances, and a
# ticket can be taken only once.
_FORGET = """
local expiry, owner, held, ticket = unpack(KEYS)
local function count(client, tickets, size)
    for _, whose in ipairs({'', ':' .. client}) do
        redis.call('HINCRBY', held, 'tickets' .. whose, tickets)
        redis.call('HINCRBY', held, 'size' .. whose, size)
    end
end
local function forget(digest)
    redis.call('DEL', ticket .. digest)
    redis.call('ZREM', expiry, digest)
    local size, client = string.match(redis.call('HGET', owner, digest) or '', '^(%d+) (.*)$')
    if size then
        redis.call('HDEL', owner, digest)
        count(client, -1, 0 - size)
    end
end
"""
_PUT = """
local digest, client, expires_at, size, headers, body, now, horizon, lifetime_ms = unpack(ARGV)
local function full(whose, most_tickets, most_size)
    local has = redis.call('HMGET', held, 'tickets' .. whose, 'size' .. whose)
    return (has[1] or 0) + 1 > tonumber(most_tickets) or (has[2] or 0) + size > tonumber(most_size)
end
for _, old in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', now)) do forget(old) end
for _, odd in ipairs(redis.call('ZRANGEBYSCORE', expiry, '(' .. horizon, '+inf')) do forget(odd) end
if redis.call('EXISTS', expiry) == 0 then redis.call('DEL', owner, held) end
if full(':' .. client, ARGV[10], ARGV[11]) then return 'client full' end
if full('', ARGV[12], ARGV[13]) then return 'store full' end
redis.call('HSET', ticket .. digest, 'client', client, 'expires_at', expires_at, 'headers', headers, 'body', body)
redis.call('ZADD', expiry, expires_at, digest)
redis.call('HSET', owner, digest, size .. ' ' .. client)
count(client, 1, size)
for _, key in ipairs({ticket .. digest, expiry, owner, held}) do redis.call('PEXPIRE', key, lifetime_ms) end
return 'kept'
"""
_TAKE = """
local found = redis.call('HMGET', ticket .. ARGV[1], 'client', 'expires_at', 'headers', 'body')
if not found[1] then return {} end
forget(ARGV[1])
return found
"""
_DROP = """
local owners = redis.call('HGETALL', owner)
for i = 1, #owners, 2 do
    if string.match(owners[i + 1], '^%d+ (.*)$') == ARGV[1] then forget(owners[i]) end
end
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition(":")
        try:
            # Retries are off, because a script that ran, but whose answer was lost, must not run again.
            self._redis: Any = redis.Redis.from_url(
                f"{scheme.lower()}:{rest}",
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                retry=Retry(NoBackoff(), 0),
            )
            pool = self._redis.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # This checks the URL's options, and dials nothing.
        except (ValueError, TypeError, redis.RedisError):
            raise StoreError("the Redis URL in `store` has a port or an option that is not valid") from None
        self.counts = RedisCounts(self._redis)
        self.shelves = RedisShelves(self._redis)

    def put_ticket(self, digest: str, ticket: Ticket, now: float, for_client: Room, for_all: Room) -> Put:
        values = (ticket.client, ticket.expires_at, ticket.size, msgspec.json.encode(ticket.headers), ticket.body)
        lifetime_ms = round((ticket.expires_at - now) * 1000)
        rooms = (for_client.tickets, for_client.size, for_all.tickets, for_all.size)
        return Put(self._run(_PUT, digest, *values, now, now + TICKET_HORIZON_S, lifetime_ms, *rooms).decode())

    def take_ticket(self, digest: str) -> Ticket | None:
        found = self._run(_TAKE, digest)
        if not found:
            return None
        client, expires_at, headers, body = found
        return Ticket(client.decode(), float(expires_at), msgspec.json.decode(headers, type=dict[str, str]), body)

    def drop_tickets(self, client: str) -> None:
        self._run(_DROP, client)

    def expire_tickets(self, now: float) -> None:
        """There is nothing to do, because Redis expires tickets by itself."""

    def _run(self, script: str, *arguments: str | bytes | float) -> Any:
        with errors():
            return self._redis.eval(_FORGET + script, len(_TICKET_KEYS), *_TICKET_KEYS, *arguments)

    def close(self) -> None:
        self._redis.close()
