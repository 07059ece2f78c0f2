"""Asks providers which models they have, for routes with a wildcard. All clients share one request to each."""

import asyncio
import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass, field

from rawproxy.config.schema import Target
from rawproxy.gateway.model.vendor_http import vendor_head
from rawproxy.http.fetch import Fetch
from rawproxy.http.upstream import Network
from rawproxy.llm.endpoints.model_list import list_request, read_names
from rawproxy.routing.lease import Selection

KEEP_S = 300
RETRY_S = 30  # A provider that failed is asked again after this long. Its last good list is used meanwhile.
TIMEOUT_S = 5
MAX_LIST_BYTES = 8 << 20


@dataclass(slots=True)
class _Listed:
    names: list[str] = field(default_factory=list)
    until: float = -math.inf
    fetching: asyncio.Future[bytes | None] | None = None


class ProviderModels:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._lists: defaultdict[str, _Listed] = defaultdict(_Listed)

    async def names(self, targets: list[Target]) -> list[list[str]]:
        """Returns the model names of each target's provider, or an empty list for one that has never given any."""
        lists = [self._lists[target.provider.name] for target in targets]
        for target, listed in zip(targets, lists, strict=True):
            if listed.fetching is None and listed.until <= self._network.timers.now():
                self._fetch(target, listed)
        for listed in lists:
            if listed.fetching is not None:
                await asyncio.shield(listed.fetching)
        return [listed.names for listed in lists]

    def _fetch(self, target: Target, listed: _Listed) -> None:
        provider = target.provider
        request = list_request(provider.dialects)
        if request is None or provider.identity:
            return  # There is no list to ask for. A cloud has one, but at another service and under other names.
        selection = Selection(target, "", provider.keys[0] if provider.keys else "")
        head = vendor_head(selection, request, [])
        origin = selection.dialect(request.dialect).origin
        listed.fetching = Fetch(self._network, origin, head, MAX_LIST_BYTES, TIMEOUT_S).body
        listed.fetching.add_done_callback(lambda body: self._keep(listed, body.result()))

    def _keep(self, listed: _Listed, body: bytes | None) -> None:
        now = self._network.timers.now()
        listed.fetching = None
        listed.until = now + RETRY_S
        with contextlib.suppress(ValueError, RecursionError):
            listed.names = read_names(body or b"")
            listed.until = now + KEEP_S
