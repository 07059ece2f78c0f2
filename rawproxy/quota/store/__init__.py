"""Where counts and tickets are kept: in memory, in a SQLite file, or in Redis."""

from rawproxy.quota.store.base import Store, StoreError
from rawproxy.quota.store.memory import MemoryStore

__all__ = ["Store", "StoreError", "is_redis_url", "open_store"]


def is_redis_url(location: str) -> bool:
    return location.lower().startswith(("redis://", "rediss://"))


def open_store(location: str | None, checked: bool = True) -> Store:
    """Opens the store that the config names, which may block. Raises StoreError if that store can never work.

    A Redis that does not answer raises nothing here, and shows later as an outage. The same goes for a file that cannot
    be used, unless `checked` is set.
    """
    # Each store's module is imported only when it is used, since Redis is an optional extra and both take memory.
    if location is None:
        return MemoryStore()
    if not is_redis_url(location):
        from rawproxy.quota.store.sqlite import SqliteStore

        return SqliteStore(location, checked)
    try:
        from rawproxy.quota.store.redis import RedisStore
    except ImportError:
        raise StoreError("a Redis `store` needs the `redis` extra: in the clone, run pip install '.[redis]'") from None
    return RedisStore(location)
