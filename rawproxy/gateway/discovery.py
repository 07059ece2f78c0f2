"""`discover: dns`: looks a host up every few seconds, and gives its addresses to `routing` as replicas."""

import asyncio
import itertools
import logging
from collections.abc import Iterable

from rawproxy.config.schema import ModelRoute, Provider
from rawproxy.gateway.waiting import wait_for
from rawproxy.net.dns import Resolver
from rawproxy.net.timers import Timed, Timers
from rawproxy.routing.fleet import Fleet

PERIOD_S = 5.0

log = logging.getLogger("rawproxy")


class Discovery:
    def __init__(self, timers: Timers, fleet: Fleet) -> None:
        self._timers = timers
        self._fleet = fleet
        self._followers: dict[str, _Follower] = {}
        self.is_starting = False  # Whether some host's first lookup may still be running.

    def configure(self, providers: Iterable[Provider]) -> None:
        hosts = {provider.discover for provider in providers if provider.discover}
        for host in self._followers.keys() - hosts:
            self._followers.pop(host).close()
        for host in hosts - self._followers.keys():
            self._followers[host] = _Follower(host, self._timers, self._fleet)
            self.is_starting = True

    async def wait_for_first_lookups(self, route: ModelRoute) -> None:
        """Waits until the route's replicas are known, so that a request can be counted against one of them.

        It waits no longer than `timeouts.connect` from a lookup's start, since another target may be able to answer.
        """
        for target in itertools.chain.from_iterable(route.targets):
            follower = self._followers.get(target.provider.discover or "")
            if follower is not None and not follower.first_lookup.done():
                left_s = follower.started_at + target.settings.timeouts.connect - self._timers.now()
                await wait_for(self._timers, left_s, follower.first_lookup)
        self.is_starting = not all(follower.first_lookup.done() for follower in self._followers.values())

    def close(self) -> None:
        self.configure(())


class _Follower(Timed):
    def __init__(self, host: str, timers: Timers, fleet: Fleet) -> None:
        self._host = host
        self._timers = timers
        self._fleet = fleet
        # The resolver caches nothing, but still gives its last answer when a lookup fails.
        self._resolver = Resolver(timers, cache_s=0)
        self._closed = False
        self.started_at = timers.now()
        self.first_lookup = self._lookup = asyncio.create_task(self._look_up())

    def on_alarm(self, now: float) -> None:
        self._lookup = asyncio.create_task(self._look_up())

    async def _look_up(self) -> None:
        try:
            addresses = [where[0] for _, where in await self._resolver.resolve(self._host, 0)]
        except OSError as error:
            if self._lookup is self.first_lookup:
                log.warning("no replicas were found at %s (%s); it is looked up again", self._host, error.strerror)
        else:
            # IPv6 addresses are used only if there are no IPv4 ones, so that a machine with both is one replica.
            self._fleet.found(self._host, [each for each in addresses if ":" not in each] or addresses)
        if not self._closed:
            self._timers.set_alarm(self, self._timers.now() + PERIOD_S)

    def close(self) -> None:
        self._closed = True
        self._timers.clear_alarm(self)
