"""TLS on listeners and towards upstreams, with Python's client, curl and openssl."""

import contextlib
import gc
import random
import ssl
import subprocess
import weakref

import pytest
import trustme

from rawproxy.net import sessions
from rawproxy.net.tls import MAX_UNSENT_REPLY_BYTES, Tls
from tests.support import needs
from tests.support.raw import Authority, Backend, only_exchange
from tests.support.vendor import PATIENCE_S, wait_until, whole

BLOCK = random.Random(4).randbytes(300_000)


@pytest.fixture
def secure(start_proxy, authority, vendor):
    """Terminates TLS for HTTP, and for a tunnel."""
    vendor.plays(whole(b"served"))
    pairs = ", ".join(authority.pair(*names) for names in (["127.0.0.1", "a.test"], ["b.test"], ["*.c.test"]))
    listen = f"{{address: '127.0.0.1:0', tls: [{pairs}]}}"
    return start_proxy(
        f"listen: {listen}\nroutes: [{{path: /, to: '{vendor.url}'}}]\n"
        f"tunnels: [{{listen: {listen}, to: '127.0.0.1:{vendor.port}'}}]"
    )


def run(name, *arguments, stdin=b""):
    command = [needs.program(name), *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=PATIENCE_S)


@pytest.mark.parametrize("name", ["127.0.0.1", "a.test", "B.test", "any.c.test"])
def test_sni_chooses_the_certificate(secure, authority, vendor, dial, name):
    assert dial(secure, authority.client(), name).ask().message()[1] == b"served"
    assert vendor.requests[0].headers["x-forwarded-proto"] == "https"


@pytest.mark.parametrize("name", ["other.test", "two.levels.c.test"])
def test_an_unknown_name_gets_the_first_certificate(secure, authority, dial, name):
    context = authority.client()
    context.check_hostname = False
    assert ("DNS", "a.test") in dial(secure, context, name).socket.getpeercert()["subjectAltName"]


def test_alpn_is_http_1_1_for_http_and_nothing_for_a_tunnel(secure, authority, dial):
    context = authority.client()
    context.set_alpn_protocols(["h2", "http/1.1"])
    chosen = [dial(to, context).socket.selected_alpn_protocol() for to in (secure, secure.tunnel_addresses[0])]
    assert chosen == ["http/1.1", None]


def test_a_handshake_has_a_deadline(secure, dial):
    client = dial(secure).send(b"\x16\x03\x01\x02\x00")
    wait_until(lambda: secure.connections)
    secure.skip(31)
    assert client.is_dropped()


def test_plain_http_on_a_tls_listener_costs_only_that_connection(secure, authority, dial):
    with contextlib.suppress(ConnectionError):
        assert b"HTTP" not in dial(secure).ask().rest()
    wait_until(lambda: not secure.connections)
    assert dial(secure, authority.client()).ask().message()[1] == b"served"


def test_curl(secure, authority, vendor):
    vendor.plays(whole(BLOCK))
    url, resolve = f"https://b.test:{secure.port}/", f"b.test:{secure.port}:127.0.0.1"
    options = ["-q", "-sS", "--noproxy", "*", "--cacert", authority.file, "--resolve", resolve]
    done = run("curl", *options, "-T", "-", "-H", "Expect:", url + "upload", url, stdin=BLOCK)
    assert (done.stderr, done.stdout == BLOCK * 2, vendor.requests[0].body == BLOCK) == (b"", True, True)


@pytest.mark.parametrize("tunnel", [False, True])
@pytest.mark.parametrize("version", ["-tls1_1", "-tls1_2", "-tls1_3"])
def test_openssl_gets_tls_1_2_and_up(secure, authority, vendor, version, tunnel):
    vendor.plays([*whole(b"served"), lambda peer: peer.socket.close()])
    address = secure.tunnel_addresses[0] if tunnel else secure.addresses[0]
    checks = ["-CAfile", authority.file, "-verify_return_error", "-servername", "b.test", "-verify_hostname", "b.test"]
    options = ["-connect", address, version, "-cipher", "ALL:@SECLEVEL=0", "-quiet", *checks]
    done = run("openssl", "s_client", *options, stdin=b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
    if version == "-tls1_1":
        assert (done.stdout, b"alert protocol version" in done.stderr) == (b"", True)
    else:
        assert (done.returncode, done.stdout[-6:]) == (0, b"served")  # 0 needs our close_notify


@pytest.mark.parametrize(
    ("name", "trusted", "status"), [("127.0.0.1", True, 200), ("127.0.0.1", False, 502), ("other.test", True, 502)]
)
def test_an_upstreams_certificate_is_verified(start_proxy, new_vendor, authority, name, trusted, status):
    vendor = new_vendor(tls=authority.server(name))
    options = f"ca_file: '{authority.file}'" if trusted else ""
    proxy = start_proxy(
        f"providers: {{one: {{dialect: openai, base_url: '{vendor.url}', keys: [secret], {options}}}}}\n"
        f"routes: [{{model: chat, to: one, retries: 0}}, {{path: /, to: '{vendor.url}', {options}}}]"
    )
    for response in (proxy.stream(), proxy.request("GET", "/")):
        assert (response.status, b"certificate was not trusted" in response.read()) == (status, status == 502)
    assert len(vendor.requests) == (2 if status == 200 else 0)


def test_an_authority_from_plain_openssl_is_trusted_on_every_python(start_proxy, new_vendor, tmp_path):
    ca, ca_key, request, cert, key, names = (tmp_path / name for name in ("ca", "ca_key", "csr", "cert", "key", "ext"))
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout"]
    names.write_text("subjectAltName=IP:127.0.0.1")
    run("openssl", "req", "-x509", *new_key, ca_key, "-out", ca, "-subj", "/CN=authority")
    run("openssl", "req", *new_key, key, "-out", request, "-subj", "/CN=vendor")
    run("openssl", "x509", "-req", "-in", request, "-CA", ca, "-CAkey", ca_key, "-extfile", names, "-out", cert)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    proxy = start_proxy(f"routes: [{{path: /, to: '{new_vendor(tls=context).url}', ca_file: '{ca}'}}]")
    assert proxy.request("GET", "/").status == 200


def test_a_connection_that_one_route_trusts_is_not_lent_to_another(start_proxy, new_vendor, authority, tmp_path):
    (tmp_path / "other").mkdir()
    vendor, other = new_vendor(tls=authority.server()), Authority(tmp_path / "other")
    proxy = start_proxy(
        f"routes: [{{path: /a, to: '{vendor.url}', ca_file: '{authority.file}'}},"
        f" {{path: /b, to: '{vendor.url}', ca_file: '{other.file}'}}]"
    )
    assert b"Hello" in proxy.request("GET", "/a").read()
    assert proxy.request("GET", "/b").status == 502


@pytest.fixture
def tls_leg(start_proxy, authority, cleanup, dial):
    backend = Backend(cleanup, tls=authority.server())
    proxy = start_proxy(f"routes: [{{path: /, to: '{backend.url}', ca_file: '{authority.file}'}}]")
    return proxy, dial(proxy, small=True).ask(), backend.request()[0]


@pytest.mark.parametrize("notify", [False, True])
def test_nothing_is_lost_when_a_paused_tls_upstream_closes(tls_leg, notify):
    proxy, client, upstream = tls_leg
    connection, count = only_exchange(proxy).downstream.connection, 0
    upstream.send_head("HTTP/1.1 200 OK", "Transfer-Encoding: chunked")
    while not connection.blocked:
        upstream.send(b"2710\r\n%b\r\n" % BLOCK[:10_000])
        count += 1
        proxy.call(lambda: None)
    upstream.send(b"2710\r\n%b\r\n0\r\n\r\n" % BLOCK[:10_000])
    close(upstream, notify)
    proxy.skip(0)
    assert client.message()[1] == BLOCK[:10_000] * (count + 1)


@pytest.mark.parametrize(("notify", "code"), [(True, "OK"), (False, "TRUNCATED")])
def test_a_body_that_ends_with_the_connection_is_whole_only_after_close_notify(tls_leg, notify, code):
    proxy, client, upstream = tls_leg
    close(upstream.send_head("HTTP/1.1 200 OK").send("all"), notify)
    client.head()
    assert (client.chunk(), proxy.record().code) == (b"all", code)
    assert client.chunks() == [] if notify else client.rest() == b""


def close(wire, notify):
    if notify:
        wire.socket.setblocking(False)
        with contextlib.suppress(ssl.SSLError, OSError):
            wire.socket.unwrap()
    wire.close()


def test_large_bodies_cross_tls_on_both_legs(start_proxy, new_vendor, authority, dial):
    vendor = new_vendor(tls=authority.server()).plays(whole(BLOCK * 10))
    proxy = start_proxy(
        f"listen: {{address: '127.0.0.1:0', tls: {authority.pair('127.0.0.1')}}}\n"
        f"routes: [{{path: /, to: '{vendor.url}', ca_file: '{authority.file}'}}]"
    )
    client = dial(proxy, authority.client())
    for _ in range(2):
        assert client.ask("PUT", "/", f"Content-Length: {len(BLOCK) * 10}").send(BLOCK * 10).message()[1] == BLOCK * 10
    assert ([request.body == BLOCK * 10 for request in vendor.requests], len(vendor.peers)) == ([True, True], 1)


@pytest.fixture(params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def new_ends(request):
    """Makes a client's and a server's `Tls`, whose handshake has yet to begin."""
    authority, served = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("a.test").configure_cert(served)
    served.maximum_version = request.param
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)
    return lambda: (Tls(trusting, "a.test"), Tls(served))


def shake_hands(*pairs):
    for _ in range(3):
        for client, server in pairs:
            client.decrypt(server.replies())
        for client, server in pairs:
            server.decrypt(client.replies())
    return pairs


def test_what_follows_a_close_notify_is_not_kept(new_ends):
    [(client, server)] = shake_hands(new_ends())
    assert server.decrypt(client.encrypt(BLOCK) + client.close_notify()) == BLOCK
    assert server.peer_closed
    assert server.decrypt(BLOCK) == b""
    assert server.incoming.pending == 0


def test_connections_that_share_buffers_may_take_turns_in_the_middle_of_a_record(new_ends):
    pairs = shake_hands(new_ends(), new_ends())
    texts = [BLOCK, BLOCK[::-1]]
    sent = [client.encrypt(text) for (client, _), text in zip(pairs, texts, strict=True)]
    received = [b"", b""]
    for at in range(0, len(sent[0]), 7001):
        for index, (_, server) in enumerate(pairs):
            received[index] += server.decrypt(sent[index][at : at + 7001])
    assert received == texts


@pytest.mark.parametrize("ending", ["a forged record", "close_notify", "a bad handshake", "a write after the close"])
def test_a_connection_that_ends_leaves_nothing_for_the_next(new_ends, ending):
    (client, server), (next_client, next_server) = shake_hands(new_ends(), new_ends())
    with contextlib.nullcontext() if ending == "close_notify" else pytest.raises(ssl.SSLError):
        if ending == "a forged record":
            server.decrypt(b"\x17\x03\x03\x00\x20" + BLOCK)
        elif ending == "close_notify":
            server.decrypt(client.close_notify() + BLOCK)
        elif ending == "a bad handshake":
            new_ends()[1].decrypt(b"\x16\x03\x01\x00\x20" + bytes(100))
        else:
            server.close_notify()
            server.encrypt(b"late")
    assert next_client.decrypt(next_server.encrypt(b"whole")) == b"whole"


def test_a_client_that_has_closed_its_direction_still_reads_its_first_answer(new_ends):
    [(client, server)] = shake_hands(new_ends())
    answer = server.encrypt(b"first"), server.encrypt(b"second")
    client.close_notify()
    assert [client.decrypt(record) for record in answer] == [b"first", b"second"]


def test_replies_go_before_the_next_record_and_cannot_pile_up(new_ends):
    [(client, server)] = shake_hands(new_ends())
    server.engine.write(b"first")  # This stands for an alert that OpenSSL writes while it reads.
    server.empty_buffers()
    assert client.decrypt(server.encrypt(b", second")) == b"first, second"
    with pytest.raises(ssl.SSLError):
        for _ in range(MAX_UNSENT_REPLY_BYTES):
            server.engine.write(b"again")
            server.empty_buffers()
    assert server.outgoing.pending == 0


def test_a_new_connection_to_an_upstream_resumes_the_session_for_a_while(start_proxy, new_vendor, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    vendor = new_vendor(tls=context)
    vendor.plays(whole(b"served"))
    proxy = start_proxy(f"routes: [{{path: /, to: '{vendor.url}', ca_file: ca.pem}}]")
    for number, pause_s in enumerate((60, 60, sessions.MAX_AGE_S, 0), 1):  # each outlasts the pooled connection
        assert proxy.send("GET", "/").getresponse().read() == b"served"
        proxy.record(number)
        proxy.skip(pause_s)
    assert (context.session_stats()["accept_good"], context.session_stats()["hits"]) == (4, 2)


def test_reloads_keep_no_old_tls_context(start_proxy, new_vendor, authority):
    vendor = new_vendor(tls=authority.server())
    config = (
        f"providers: {{p: {{dialect: openai, base_url: '{vendor.url}', ca_file: '{authority.file}'}}}}\n"
        "routes: [{model: chat, to: p}]"
    )
    proxy, contexts = start_proxy(config), []
    for number in range(1, 4):
        contexts.append(weakref.ref(proxy.config.providers["p"].dialect_at("", "openai").origin.tls))
        assert b"done" in proxy.stream().read()
        proxy.record(number)
        proxy.reload(config)
    wait_until(lambda: gc.collect() >= 0 and not any(context() for context in contexts), "the old contexts to go")


@pytest.mark.parametrize("closing", ["close", "keep-alive"])
def test_a_large_whole_answer_goes_by_slices_and_its_close_comes_last(start_proxy, vendor, authority, dial, closing):
    document, body = b'{"data":"%b"}' % (b"0123456789" * 150_000), '{"model":"m","input":"Hi"}'
    vendor.plays(whole(document))
    proxy = start_proxy(
        f"listen: {{address: '127.0.0.1:0', tls: [{authority.pair('127.0.0.1')}]}}\n"
        f"providers: {{p: {{dialect: openai, base_url: '{vendor.url}'}}}}\nroutes: [{{model: m, to: p}}]"
    )
    client = dial(proxy, authority.client(), "127.0.0.1")
    client.ask("POST", "/v1/embeddings", f"Content-Length: {len(body)}", f"Connection: {closing}").send(body)
    assert client.message()[1] == document
    if closing == "close":
        assert client.rest() == b""
    else:
        assert client.ask("GET", "/v1/models").message()[0].status == 200
