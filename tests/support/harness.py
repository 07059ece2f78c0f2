"""The real gateway on real sockets, in a thread of the test's process, with a clock that the test can move on."""

import asyncio
import functools
import http.client
import json
import ssl
import threading
import time

import uvloop

from rawproxy.config.loader import load
from rawproxy.gateway.dispatch import Dispatch
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.relay.tunnel import listen_tunnel
from rawproxy.net.listener import bind, bound_address
from rawproxy.net.timers import Timers
from rawproxy.quota.store import open_store
from tests.support.process import write_config
from tests.support.vendor import PATIENCE_S, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


def _between_callbacks(method):
    """Has a method run on the gateway's loop, so that it never sees a callback half done.

    A client may have its answer, and the test go on, while the callback that wrote it is still clearing up.
    """

    @functools.wraps(method)
    def run(proxy, *args):
        if threading.current_thread() is proxy._thread or not proxy._thread.is_alive():
            return method(proxy, *args)
        return proxy.call(lambda: method(proxy, *args))

    return run


class Proxy:
    def __init__(self, folder, config, environ=None, wall_clock=time.time):
        """`config` is YAML text. Unless it says where to listen, a free port is taken."""
        self._load = lambda text: load(write_config(folder, text), environ or {})
        self.config = self._load(config)
        self._records = []
        self._skipped_s = 0.0
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.call(lambda: self._start(wall_clock))
        self.port = self.addresses[0].port
        self.url = f"{'https' if self.config.listeners[0].tls else 'http'}://127.0.0.1:{self.port}"

    def _start(self, wall_clock):
        timers = Timers(lambda: time.monotonic() + self._skipped_s)
        self.gateway = Gateway(timers, self.config, self._records.append, open_store(self.config.store), wall_clock)
        self.addresses = []
        for listener in self.config.listeners:
            sock = bind(listener.address)
            self.addresses.append(bound_address(sock))
            self.gateway.listen(sock, Dispatch(self.gateway), lambda listener=listener: listener.tls)
        self.tunnel_addresses = []
        for pair in [(tunnel, listener) for tunnel in self.config.tunnels for listener in tunnel.listeners]:
            sock = bind(pair[1].address)
            self.tunnel_addresses.append(bound_address(sock))
            listen_tunnel(self.gateway, sock, lambda pair=pair: pair)

    def call(self, function):
        """Runs a function on the gateway's loop."""

        async def run():
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(PATIENCE_S)

    def skip(self, seconds, only_if=lambda: True):
        """Moves the gateway's clock on, once it has read what has already reached it. Returns whether it did."""
        for _ in range(5):
            self.call(lambda: None)

        def jump():
            if due := only_if():
                self._skipped_s += seconds
                self.gateway.timers.ring()
            return due

        return self.call(jump)

    @property
    @_between_callbacks
    def records(self):
        return list(self._records)

    def record(self, count=1):
        """The access log's record of the nth exchange to end."""
        wait_until(lambda: len(self.records) >= count, f"exchange {count} to end")
        return self._records[count - 1]

    def reload(self, config):
        self.config = self._load(config)
        self.call(lambda: self.gateway.configure(self.config))

    def spending(self, client):
        return self.call(self.gateway.ledger.spending).of_client(self.gateway.config.clients[client])

    def close(self):
        if self._loop.is_closed():
            return

        def close_all():
            self.gateway.close()
            for connection in list(self.gateway.connections):
                connection.drop()

        self.call(close_all)
        asyncio.run_coroutine_threadsafe(self.gateway.state.close(), self._loop).result(PATIENCE_S)
        asyncio.run_coroutine_threadsafe(self.gateway.ledger.close(), self._loop).result(PATIENCE_S)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(PATIENCE_S)
        self._loop.close()

    def shut_down(self):
        """Ends whatever is still running, as the end of a drain does."""
        self.call(self.gateway.close)

    # What tests may see of the gateway's inside. They ask here, so that a change of structure touches only this file.

    @property
    @_between_callbacks
    def connections(self):
        return list(self.gateway.connections)

    @property
    @_between_callbacks
    def exchanges(self):
        return list(self.gateway.exchanges)

    @property
    @_between_callbacks
    def tunnels(self):
        return list(self.gateway.tunnels)

    @property
    @_between_callbacks
    def running(self):
        """The number of exchanges and tunnels that a drain would wait for."""
        return self.gateway.running

    @property
    def memory(self):
        return self.gateway.memory

    @property
    @_between_callbacks
    def memory_used(self):
        """The bytes that count against `limits.bodies`."""
        return self.gateway.memory.used

    @property
    @_between_callbacks
    def memory_in_send_buffers(self):
        return self.gateway.memory.unsent

    @property
    @_between_callbacks
    def open_streams(self):
        """The number of open attempts at each target, by its label."""
        return {label: target.open_streams for label, target in self.gateway.fleet.targets.items()}

    @_between_callbacks
    def queued(self, provider=None):
        """The number of requests that wait for a slot, at one provider or at all."""
        lines = self.gateway.fleet.slots.lines
        return len(lines.get(provider, ())) if provider else sum(map(len, lines.values()))

    @property
    @_between_callbacks
    def waiting_for_budget(self):
        return sum(map(len, self.gateway.budget_lines.lines.values()))

    @_between_callbacks
    def open_attempts(self):
        deliveries = [exchange.delivery for exchange in self.exchanges]
        return [attempt for delivery in deliveries if delivery for attempt in delivery.open_attempts]

    @property
    def child_process(self):
        """The process that parses large bodies, if it is running."""
        return self.gateway.work.offload._child

    @property
    def timers(self):
        return self.gateway.timers

    @property
    def batcher(self):
        return self.gateway.batcher

    @property
    def pool(self):
        return self.gateway.network.pool

    @property
    def ledger(self):
        return self.gateway.ledger

    @property
    def tickets(self):
        return self.gateway.tickets

    @property
    def peer_address(self):
        """The address by which other processes reach this one."""
        return self.gateway.state.peers.address

    def serve_pages(self, pages):
        """Gives the gateway fixed pages to serve, as the demo does."""
        self.gateway.pages = pages

    @property
    @_between_callbacks
    def shelved_bytes(self):
        """The size of the notes and stored responses in this instance's memory."""
        return self.gateway.state.in_instance.keeper.shelves.size

    @property
    @_between_callbacks
    def pumped_streams(self):
        """The number of answers that the pump is writing now."""
        flows = [attempt.upstream.batching for attempt in self.open_attempts()]
        return sum(flow is not None and flow.lane is not None for flow in flows)

    # Clients.

    def openai(self, api_key="unused", **options):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, **{"max_retries": 0, "timeout": 30, **options})

    def anthropic(self, api_key="unused", **options):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=api_key, **{"max_retries": 0, "timeout": 30, **options})

    def gemini(self, api_key="unused", **options):
        from google import genai

        return genai.Client(api_key=api_key, vertexai=False, http_options={"base_url": self.url, **options})

    def send(self, method, path, body=None, headers=(), tls: ssl.SSLContext | None = None):
        """Sends a request, and returns the http.client connection without waiting for the response."""
        if tls:
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=PATIENCE_S, context=tls)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
        return connection

    def request(self, *args, **options):
        return self.send(*args, **options).getresponse()

    def stream(self, model="chat", headers=(), **fields):
        """The response to a POST to /v1/stream."""
        return self.request("POST", "/v1/stream", {"model": model, "messages": HELLO, **fields}, headers)


def events(response):
    """The JSON of each `data:` line, as it arrives."""
    for line in iter(response.readline, b""):
        if line.startswith(b"data:") and b"[DONE]" not in line[:14]:
            yield json.loads(line[5:])


def text_of(unified_events):
    return "".join(event["content"] for event in unified_events if event["type"] == "delta")
