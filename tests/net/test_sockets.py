"""Sockets on both legs: their options, accepting, address families, name lookups and the pool."""

import asyncio
import select
import socket
import threading

import pytest
import uvloop

from rawproxy.http import downstream
from rawproxy.net import dialler, dns, pool
from rawproxy.net.address import Address
from rawproxy.net.listener import ACCEPT_BATCH, Acceptor
from rawproxy.net.timers import Timers
from tests.support.raw import Backend, only_exchange, settle
from tests.support.vendor import wait_until

V4, V6 = socket.AF_INET, socket.AF_INET6


def exchange(client, backend, *request):
    client.ask(*request)
    upstream, head = backend.request()
    upstream.answer()
    assert client.message()[1] == b"ok"
    return upstream, head


def test_both_legs_have_nodelay_and_keep_alive(start, backend, dial):
    proxy = start(rest=f"tunnels: [{{listen: '127.0.0.1:0', to: '{backend.address}'}}]")
    dial(proxy).ask()
    backend.request()
    dial(proxy.tunnel_addresses[0]).send("a")
    backend.accept().read(1)
    running, (pipe,) = only_exchange(proxy), proxy.tunnels
    connections = [running.downstream.connection, running._relay.upstream.connection, *pipe.connections]
    for option in ((socket.IPPROTO_TCP, socket.TCP_NODELAY), (socket.SOL_SOCKET, socket.SO_KEEPALIVE)):
        assert [bool(each._socket.getsockopt(*option)) for each in connections] == [True] * 4


def test_queued_clients_are_accepted_in_batches(backend, dial):
    for _ in range(ACCEPT_BATCH + 10):
        dial(backend.address)

    async def count_per_turn():
        welcomed = []
        acceptor = Acceptor(Timers(), backend.socket, lambda: welcomed.append(None), b"")
        counts = set()
        while len(welcomed) < ACCEPT_BATCH + 10:
            await asyncio.sleep(0)
            counts.add(len(welcomed))
        acceptor.close()
        return counts - {0}

    assert uvloop.run(count_per_turn()) == {ACCEPT_BATCH, ACCEPT_BATCH + 10}


def test_unix_sockets_on_both_legs_and_in_a_tunnel(start_proxy, cleanup, dial, short_folder):
    backend = Backend(cleanup, f"{short_folder}/app", socket.AF_UNIX)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{short_folder}/http")  # as a crash would leave it
    proxy = start_proxy(
        f"listen: unix:{short_folder}/http\nroutes: [{{path: /, to: '{backend.address}:/base'}}]\n"
        f"tunnels: [{{listen: 'unix:{short_folder}/tcp', to: '{backend.address}'}}]"
    )
    _, head = exchange(dial(proxy), backend, "GET", "/a")
    assert (head.line, head.get("host"), head.get("x-forwarded-for")) == ("GET /base/a HTTP/1.1", "localhost", None)
    exchange(dial(proxy.tunnel_addresses[0]), backend)


def test_ipv6_on_both_legs(start_proxy, cleanup, dial):
    try:
        backend = Backend(cleanup, ("::1", 0), V6)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    proxy = start_proxy(f"listen: '[::1]:0'\nroutes: [{{path: /, to: '{backend.url}'}}]")
    _, head = exchange(dial(proxy), backend)
    assert (head.get("host"), head.get("x-forwarded-for")) == (f"[::1]:{backend.address.port}", "::1")


class Names:
    """Stands in for the system's resolver, on the gateway's loop."""

    def __init__(self, monkeypatch):
        self.asked, self.answer, self.ready = [], [], True
        monkeypatch.setattr(uvloop.Loop, "getaddrinfo", self._look_up)

    async def _look_up(self, host, port, **_):
        self.asked.append(host)
        while not self.ready:
            await asyncio.sleep(0.001)
        if not self.answer:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(V4, socket.SOCK_STREAM, 0, "", (each.host, each.port)) for each in self.answer]


@pytest.fixture
def names(monkeypatch):
    return Names(monkeypatch)


@pytest.fixture
def by_name(start_proxy, names):
    return start_proxy("routes: [{path: /, to: 'http://app.test'}]")


def fresh_exchange(proxy, backend, dial):
    proxy.call(proxy.pool.close)
    exchange(dial(proxy), backend)


def test_a_name_is_cached_and_an_old_answer_outlives_a_failed_lookup(by_name, names, backend, dial):
    names.answer = [backend.address]
    for _ in range(2):
        fresh_exchange(by_name, backend, dial)
    assert names.asked == ["app.test"]
    by_name.skip(dns.CACHE_S + 1)
    names.answer = []
    fresh_exchange(by_name, backend, dial)
    assert names.asked == ["app.test"] * 2


def test_an_old_answer_is_used_while_a_lookup_hangs(by_name, names, backend, cleanup, dial, monkeypatch):
    names.answer = [backend.address]
    fresh_exchange(by_name, backend, dial)
    by_name.skip(dns.CACHE_S + 1)
    moved = Backend(cleanup)
    names.answer, names.ready = [moved.address], False
    monkeypatch.setattr(dns, "OLD_ANSWER_AFTER_S", 0)
    for _ in range(2):
        fresh_exchange(by_name, backend, dial)
    names.ready = True
    monkeypatch.setattr(dns, "OLD_ANSWER_AFTER_S", None)
    fresh_exchange(by_name, moved, dial)
    assert names.asked == ["app.test"] * 2


def test_a_lookup_is_shared_and_survives_the_first_caller_leaving(by_name, names, backend, dial):
    names.answer, names.ready = [backend.address], False
    first, _ = dial(by_name).ask(), dial(by_name).ask("GET", "/second")
    wait_until(lambda: len(by_name.exchanges) == 2)
    first.close()
    by_name.record()
    names.ready = True
    assert (backend.request()[1].line, names.asked) == ("GET /second HTTP/1.1", ["app.test"])


def test_an_unknown_name_is_a_502(by_name, dial):
    head, body = dial(by_name).ask().message()
    assert (head.status, b"app.test:80: Name or service not known" in body) == (502, True)


def test_a_refusing_or_silent_address_gives_way_to_the_next(by_name, names, backend, cleanup, dial, monkeypatch):
    closed = cleanup.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    silent, connect_to, abandoned = Backend(cleanup).address, dialler._connect_to, []

    async def connect_unless_silent(destination):
        if destination[1][1] != silent.port:
            return await connect_to(destination)
        try:
            await asyncio.Future()
        finally:
            abandoned.append(destination)

    monkeypatch.setattr(dialler, "_connect_to", connect_unless_silent)
    names.answer = [Address(*closed.getsockname()), silent, backend.address]
    exchange(dial(by_name), backend)
    assert len(wait_until(lambda: abandoned)) == 1


def test_address_families_take_turns():
    ordered = dns._alternate_families([(V6, "a"), (V6, "b"), (V6, "c"), (V4, "d")])
    assert [name for _, name in ordered] == ["a", "d", "b", "c"]


def test_the_newest_pooled_connection_is_taken_and_idle_ones_expire(start, backend, dial, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_S", 50)
    proxy = start()
    pairs = [(dial(proxy).ask(), backend.request()[0]) for _ in range(2)]
    for client, upstream in pairs:
        upstream.answer()
        client.message()
    (client, older), (_, newer) = pairs
    client.ask("GET", "/again")
    assert newer.head().line == "GET /again HTTP/1.1"
    proxy.skip(51)
    assert older.is_dropped()


def test_each_request_restarts_the_idle_time_of_both_connections(start, backend, dial, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_S", downstream.IDLE_S)
    proxy = start()
    client = dial(proxy)
    upstream, _ = exchange(client, backend)
    for _ in range(2):
        settle(proxy)
        proxy.skip(downstream.IDLE_S * 0.6)
        client.ask("GET", "/again")
        assert upstream.head().line == "GET /again HTTP/1.1"
        upstream.answer()
        client.message()
    settle(proxy)
    proxy.skip(downstream.IDLE_S + 1)
    assert (upstream.is_dropped(), client.is_dropped()) == (True, True)


@pytest.mark.parametrize("said", ["HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nstale", "\n"])
def test_a_pooled_connection_is_dropped_on_any_byte(proxy, backend, dial, said):
    client = dial(proxy)
    upstream, _ = exchange(client, backend)
    upstream.send(said)
    settle(proxy)
    assert not upstream.is_quiet()
    assert upstream.is_dropped()
    exchange(client, backend)


@pytest.mark.parametrize(
    "response",
    [
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokEXTRA",
        "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok",
        "HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok",
    ],
)
def test_an_unfit_connection_is_not_pooled(proxy, backend, dial, response):
    client = dial(proxy).ask()
    backend.request()[0].send(response)
    assert client.message()[1] == b"ok"
    exchange(client, backend)


def test_a_close_that_the_loop_has_not_seen_yet_costs_a_post_nothing(proxy, backend, dial):
    client = dial(proxy)
    upstream, _ = exchange(client, backend)
    (downstream,) = proxy.connections

    def close_and_ask_in_one_turn():
        upstream.close()
        downstream.connection.deliver(b"POST /paid HTTP/1.1\r\nHost: a\r\n\r\n")

    proxy.call(close_and_ask_in_one_turn)
    assert backend.request()[1].line == "POST /paid HTTP/1.1"


def test_the_pool_is_bounded(proxy, backend, dial, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE", 1)
    pairs = [(dial(proxy).ask(), backend.request()[0]) for _ in range(2)]
    for client, upstream in pairs:
        upstream.answer()
        client.message()
    settle(proxy)
    assert [upstream.is_quiet() for _, upstream in pairs] == [True, False]


def test_without_epoll_a_large_answer_reaches_a_client_that_reads_late(monkeypatch, start, backend, dial):
    monkeypatch.delattr(select, "epoll", raising=False)
    proxy, block = start(), bytes(range(256)) * 40_000
    client = dial(proxy).ask()
    upstream = backend.request()[0]
    sender = threading.Thread(
        target=upstream.send, args=(b"HTTP/1.1 200 OK\r\nContent-Length: 10240000\r\n\r\n" + block,)
    )
    sender.start()
    wait_until(lambda: any(each.connection.blocked for each in proxy.connections))
    assert client.message()[1] == block
    sender.join()


def test_an_accepted_socket_sends_at_once_and_is_kept_alive(proxy, dial):
    dial(proxy)
    wait_until(lambda: proxy.connections)
    (downstream,) = proxy.connections
    option = downstream.connection._socket.getsockopt
    assert option(socket.IPPROTO_TCP, socket.TCP_NODELAY) and option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
