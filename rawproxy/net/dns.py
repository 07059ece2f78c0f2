"""Looks up host names. Lookups are cached and shared, since the loop has only two threads for them, and no cache."""

import asyncio
import contextlib
import itertools
import socket
from typing import Any

from rawproxy.net.timers import Timers

CACHE_S = 10.0  # Answers are cached for this fixed time, since getaddrinfo does not tell us the real TTL.
MAX_NAMES = 1024
# An expired answer is used once a lookup has taken this long. When a name server is down, a lookup takes longer to fail
# than `timeouts.connect` allows.
OLD_ANSWER_AFTER_S = 0.5

Destination = tuple[socket.AddressFamily, Any]  # An address family, and an address in the form that `connect` takes.


class Resolver:
    def __init__(self, timers: Timers, cache_s: float = CACHE_S) -> None:
        self._timers = timers
        self._cache_s = cache_s
        self._answers: dict[tuple[str, int], tuple[float, list[Destination]]] = {}
        self._lookups: dict[tuple[str, int], asyncio.Task[list[Destination] | OSError]] = {}

    async def resolve(self, host: str, port: int) -> list[Destination]:
        """Returns the addresses to try, in order. Raises OSError."""
        for family in (socket.AF_INET, socket.AF_INET6):
            with contextlib.suppress(OSError):
                socket.inet_pton(family, host)
                return [(family, (host, port))]
        name = (host, port)
        expires, destinations = self._answers.get(name, (0.0, []))
        if destinations and self._timers.now() < expires:
            return destinations
        if name not in self._lookups:
            self._lookups[name] = asyncio.create_task(self._look_up(name))
        lookup = self._lookups[name]
        # The lookup is shared, and `wait` does not cancel it when one caller gives up.
        await asyncio.wait([lookup], timeout=OLD_ANSWER_AFTER_S if destinations else None)
        if not lookup.done():
            return destinations
        result = lookup.result()
        if isinstance(result, OSError) and not destinations:
            raise OSError(*result.args)
        # If the lookup failed, the expired answer is used.
        return destinations if isinstance(result, OSError) else result

    async def _look_up(self, name: tuple[str, int]) -> list[Destination] | OSError:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(*name, type=socket.SOCK_STREAM)
        except OSError as error:
            return error
        finally:
            del self._lookups[name]
        if len(self._answers) >= MAX_NAMES:
            self._answers.clear()
        destinations = _alternate_families([(entry[0], entry[4]) for entry in found])
        self._answers[name] = (self._timers.now() + self._cache_s, destinations)
        return destinations


def _alternate_families(destinations: list[Destination]) -> list[Destination]:
    """Alternates IPv6 and IPv4 addresses, so that if one family is unreachable, the second try works (RFC 8305)."""
    preferred = [each for each in destinations if each[0] == destinations[0][0]]
    others = [each for each in destinations if each[0] != destinations[0][0]]
    return [each for pair in itertools.zip_longest(preferred, others) for each in pair if each]
