"""Reloads of a real process: what sets one off, what it changes, and what it must not."""

import signal
import socket
import ssl

import pytest
import trustme

from tests.support.process import serve, write_config
from tests.support.streams import Caller, Streams, ask
from tests.support.vendor import PATIENCE_S, error, wait_until, whole


def key_in_use(proxy, vendor):
    assert ask(proxy)["type"] == "done"
    return vendor.requests[-1].headers["authorization"].removeprefix("Bearer ")


def test_500_streams_run_through_20_reloads_and_a_key_rotation(site, workers):
    proxy = site.serve(workers)
    streams = Streams(proxy, site.slow, 500)
    with Caller(proxy) as caller:
        for number in range(20):
            site.write(workers, model=f"m{number}")
            if number == 10:
                site.key_file.write_text("sk-second-key")
            proxy.signal(signal.SIGHUP)
            streams.say(f" {number}个,")
            proxy.reloaded(number + 1)
            caller.wait_for(1)
    assert ask(proxy)["target"] == "quick/m19"
    assert key_in_use(proxy, site.quick) == "sk-second-key"
    assert streams.end() == ["whole"] * 500


def test_a_changed_key_file_needs_no_signal(site, workers):
    proxy = site.serve(workers)
    site.key_file.write_text("sk-other-key\n")  # of the same length
    proxy.reloaded(1)
    assert key_in_use(proxy, site.quick) == "sk-other-key"


def test_a_kubernetes_symlink_swap_is_seen(site):
    def publish(version):
        (site.folder / version).mkdir()
        (site.folder / version / "key").write_text(f"sk-of{version}")
        (site.folder / version / "config.yaml").write_text(site.config("listen: 127.0.0.1:0"))
        (site.folder / "..data_tmp").symlink_to(version)
        (site.folder / "..data_tmp").replace(site.folder / "..data")

    publish("..v1")
    site.key_file.unlink()
    for name in ("key", "config.yaml"):
        (site.folder / name).symlink_to(f"..data/{name}")
    proxy = site.start(hurried=True)
    for count, version in enumerate(["..v2", "..v3"], 1):
        publish(version)
        proxy.reloaded(count)
        assert key_in_use(proxy, site.quick) == f"sk-of{version}"


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda site: (site.folder / "config.yaml").write_text(site.config()[:70]), "config.yaml:"),
        (lambda site: (site.folder / "config.yaml").write_text(""), "nothing to serve"),
        (lambda site: (site.folder / "config.yaml").unlink(), "cannot read"),
        (lambda site: site.key_file.write_text(""), "would lose all its keys"),
        (lambda site: site.key_file.unlink(), "cannot read"),
    ],
    ids=["half written", "emptied", "removed", "key emptied", "key removed"],
)
def test_a_bad_reload_changes_nothing_and_shows_until_it_is_fixed(site, spoil, complaint):
    proxy = site.serve(hurried=True)
    before = proxy.status()["config"]["hash"]
    spoil(site)
    assert complaint in proxy.said("reload refused.*")[0]
    config = proxy.status()["config"]
    assert config["hash"] == before and complaint in config["reload_error"]
    assert proxy.metric("rawproxy_config_ok") == 0
    assert key_in_use(proxy, site.quick) == "sk-first-key"

    site.key_file.write_text("sk-first-key\n")
    site.write()
    wait_until(lambda: proxy.status()["config"]["reload_error"] is None)
    assert proxy.metric("rawproxy_config_ok") == 1


def test_a_file_that_a_bad_config_named_is_watched(site):
    (site.folder / "token").write_text("Bearer token-of-web")
    proxy = site.serve(hurried=True)
    site.write("clients: {web: {token: {file: token}}}")
    proxy.said("reload refused")
    (site.folder / "token").write_text("token-of-web")
    proxy.reloaded(1)
    assert ask(proxy)["code"] == "UNAUTHORIZED"


def test_what_needs_a_restart_is_said_and_the_rest_applies(site):
    proxy = site.serve()
    site.write("listen: unix:new.sock\nworkers: 3\nstore: usage.db", model="new")
    proxy.reload()
    proxy.said("a restart is needed to change listen, workers, store")
    assert proxy.status()["config"]["needs_restart"] == ["listen", "workers", "store"]
    assert ask(proxy)["target"] == "quick/new"
    assert sorted(path.name for path in site.folder.iterdir()) == ["config.yaml", "key"]
    site.write()
    proxy.reload()
    assert proxy.status()["config"]["needs_restart"] == []


def test_cooling_keys_and_counters_carry_over(site):
    site.quick.plays(error(429, headers={"Retry-After": "200"}))
    proxy = site.serve()
    assert ask(proxy)["code"] == "RATE_LIMIT"
    site.write("drain: 9s")
    proxy.reload()
    assert ask(proxy)["code"] == "RATE_LIMIT"
    assert len(site.quick.requests) == 1
    assert proxy.metric("rawproxy_exchanges_total", code="RATE_LIMIT") == 2


def test_a_certificate_rotates(site, workers):
    def install():
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(site.folder / "tls.pem")
        context = ssl.create_default_context()
        authority.configure_trust(context)
        return context

    old = install()
    proxy = site.serve(workers + "listen: {address: '127.0.0.1:0', tls: {cert: tls.pem, key: tls.pem}}", hurried=True)
    assert proxy.request("GET", "/v1/models", tls=old).status == 200
    new = install()
    proxy.reloaded(1)
    assert proxy.request("GET", "/v1/models", tls=new).status == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        proxy.request("GET", "/v1/models", tls=old)


def test_a_tunnel_is_led_elsewhere_and_an_open_one_stays(tmp_path, new_vendor, workers):
    def config(vendor):
        return f"{workers}admin: 127.0.0.1:0\ntunnels: [{{listen: '127.0.0.1:0', to: '127.0.0.1:{vendor.port}'}}]"

    def answer(sock):
        sock.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        return sock.recv(1000)[-3:]

    old, new = new_vendor().plays(whole(b"old")), new_vendor().plays(whole(b"new"))
    with serve(tmp_path, config(old)) as proxy:
        address = "127.0.0.1", int(proxy.said(r"tunnel on 127.0.0.1:(\d+)")[1])
        with socket.create_connection(address, PATIENCE_S) as first:
            assert answer(first) == b"old"
            write_config(tmp_path, config(new))
            proxy.reload()
            with socket.create_connection(address, PATIENCE_S) as second:
                assert (answer(first), answer(second)) == (b"old", b"new")
