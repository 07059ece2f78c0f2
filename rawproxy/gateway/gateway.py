"""What outlives a request: the config in force, connections, health, counts and memory."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from rawproxy.config.schema import Config
from rawproxy.credentials.cache import CredentialCache
from rawproxy.credentials.redactor import Redactor
from rawproxy.gateway.access import Access
from rawproxy.gateway.discovery import Discovery
from rawproxy.gateway.endpoints.provider_models import ProviderModels
from rawproxy.gateway.memory import Memory
from rawproxy.gateway.state.kept_answers import KeptAnswers
from rawproxy.gateway.state.running_responses import RunningResponses
from rawproxy.gateway.state.shared import SharedState
from rawproxy.gateway.work import Work
from rawproxy.http.batching import Batcher
from rawproxy.http.downstream import Counted
from rawproxy.http.server import Server
from rawproxy.http.upstream import Network
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.net.timers import Timers
from rawproxy.observe.record import Record
from rawproxy.observe.tracer import Tracer
from rawproxy.quota.instance import Instance
from rawproxy.quota.ledger import Ledger
from rawproxy.quota.store import Store, open_store
from rawproxy.quota.tickets import Tickets
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.repairs import LearnedRepairs
from rawproxy.routing.slots import Lines


class Running(Protocol):
    def fail(self, failure: Failure) -> None: ...


def _random_ids() -> Iterator[str]:
    """Yields ids of 12 random bytes in hex. They are drawn many at a time, as each draw is a system call."""
    while True:
        yield from os.urandom(12 * 64).hex(" ", 12).split()


class Gateway(Server):
    def __init__(
        self,
        timers: Timers,
        config: Config,
        observe: Callable[[Record], None],
        store: Store | None = None,
        wall_clock: Callable[[], float] = time.time,
        redactor: Redactor | None = None,
        instance: Instance | None = None,
    ) -> None:
        super().__init__(timers, config.limits)
        self.observe = observe
        self.new_request_id = _random_ids().__next__
        self.tracer = Tracer()
        self.redactor = redactor or Redactor()
        self.credentials = CredentialCache(self.redactor, wall_clock)
        self.network = Network(timers)
        self.batcher = Batcher(timers)
        self.work = Work(timers)
        instance = instance or Instance()
        self.fleet = Fleet(config, instance.table)
        self.learned_repairs = LearnedRepairs()
        self.discovery = Discovery(timers, self.fleet)
        self.memory = Memory(timers, config.limits.bodies)
        self.exchanges: set[Running] = set()
        self.tunnels: set[Counted] = set()  # The TCP tunnels and upgraded connections.
        self.pages: Mapping[str, tuple[str, bytes]] = {}  # The content type and body of each path.
        store = store or open_store(None)
        self.budget_lines = Lines(instance.table)  # Requests wait here for room in a budget or tokens_per_minute.
        self.ledger = Ledger(timers, config, store, wall_clock, self.redactor, instance, self.budget_lines.wake_first)
        self.tickets = Tickets(store, self.ledger)
        self.state = SharedState(config.store, store, self.ledger, instance.name)
        self.kept_answers = KeptAnswers(timers, self.memory, self.state)
        self.running_responses = RunningResponses(self.state)
        self.config = config
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Applies a config to new requests. Running ones keep the config that they began with."""
        for removed in self.config.clients.keys() - config.clients.keys():
            self.tickets.drop(removed)
        self.fleet.configure(config)
        self.ledger.configure(config)
        self.network.dialler.sessions.clear()
        self.network.pool.drop_tls_connections()
        self.tracer.configure(config.tracing)
        self.discovery.configure(config.providers.values())
        self.redactor.learn(config.secrets)
        self.config = config
        self.limits = config.limits
        self.memory.configure(config.limits.bodies, config.clients)
        self.access = Access(config, self.redactor, self.ledger.now)
        self.provider_models = ProviderModels(self.network)

    @property
    def running(self) -> int:
        """The number of exchanges, tunnels and unread answers that a drain must wait for."""
        return len(self.exchanges) + len(self.tunnels) + self.kept_answers.awaited

    def close(self) -> None:
        """Stops listening, and ends what is still running."""
        self.draining = True
        for exchange in list(self.exchanges):
            exchange.fail(Failure(Code.SHUTTING_DOWN, "rawproxy is shutting down"))
        for tunnel in list(self.tunnels):
            tunnel.drop()
        super().close()
        self.discovery.close()
        self.work.offload.close()
        self.network.pool.close()
