"""Routing on a clock that the test moves, with no socket."""

import pytest

from rawproxy.config.loader import load
from rawproxy.routing.failover import Failover
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.slots import QueuePosition


class Router:
    def __init__(self, config):
        self.config = config
        self.fleet = Fleet(config)
        self.now = 1000.0

    def request(self, priority=0, **options):
        return Failover(self.fleet, self.config.model_routes[0], "m", QueuePosition.of(priority, self.now), **options)

    def open(self, **options):
        return self.request(**options).next(self.now)

    def serve(self, **options):
        """A whole request that succeeds. Returns its selection."""
        lease = self.open(**options)
        lease.answered(self.now)
        lease.succeeded()
        return lease.selection

    def fail(self, failover, failure):
        """Fails every try that it gives. Returns their selections."""
        selections = []
        while step := failover.next(self.now):
            if hasattr(step, "selection"):
                selections.append(step.selection)
                step.failed(failure, self.now)
                failover.failed(step, failure, self.now)
        return selections

    def reload(self, config):
        self.config = config
        self.fleet.configure(config)


@pytest.fixture
def config_of(tmp_path):
    """The provider `p` has replicas named r0:80, r1:80 and so on. `q` has none."""

    def config_of(replicas=8, route="to: p", provider=""):
        numbers = range(replicas) if isinstance(replicas, int) else replicas
        urls = ", ".join(f"http://r{number}/v1" for number in numbers)
        providers = f"{{p: {{base_url: [{urls}], {provider}}}, q: {{base_url: http://q/v1}}}}"
        (tmp_path / "config.yaml").write_text(f"providers: {providers}\nroutes: [{{model: m, {route}}}]")
        return load(tmp_path / "config.yaml", {})

    return config_of


@pytest.fixture
def router_of(config_of):
    return lambda *args, **options: Router(config_of(*args, **options))
