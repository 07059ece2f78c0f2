"""The probe names a real nginx that buffers or gzips, and passes the same one with the settings in our docs."""

import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

from bench.ports import free_port
from tests.support import needs
from tests.support.vendor import DONE, finish, head, stream, text, wait_until

DOCUMENTED = re.search(r"```nginx\n(.*?)```", (Path(__file__).parents[3] / "docs" / "stutter.md").read_text(), re.S)[1]
DOCUMENTED_UPSTREAM = "http://127.0.0.1:8080"
NAIVE = f"location /v1/ {{ proxy_pass {DOCUMENTED_UPSTREAM}; proxy_http_version 1.0; }}"
GZIP = "gzip on; gzip_types *; gzip_min_length 0; gzip_proxied any;"
PATH = "/v1/chat/completions"


def answer(peer, request):
    """A word every 20 ms, and about 4 KiB every half second. Like any server, it sends HTTP/1.0 no chunks."""
    steps = [step for _ in range(110) for step in (text("rain "), lambda _: time.sleep(0.02))] + [finish(), DONE]
    closes = request.headers.get("connection") == "close"
    for step in [head(framing=""), *steps] if closes else stream(*steps):
        step(peer) if callable(step) else peer.send(step)
    if closes:
        peer.socket.shutdown(socket.SHUT_WR)


@pytest.fixture
def source(vendor):
    return vendor.plays([lambda peer: answer(peer, vendor.requests[-1])])


@pytest.fixture
def nginx(cleanup, tmp_path):
    program = needs.program("nginx")

    def start(upstream, location, site=""):
        port = free_port()
        folder = tmp_path / str(port)
        folder.mkdir()
        scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}\n"
            f"http {{ access_log off; {scratch} proxy_buffer_size 4k; proxy_buffers 8 4k; {site}\n"
            f"server {{ listen 127.0.0.1:{port}; {location.replace(DOCUMENTED_UPSTREAM, upstream)} }} }}"
        )
        process = cleanup.enter_context(subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]))
        cleanup.callback(process.kill)
        wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None, "nginx to listen")
        assert process.poll() is None
        return f"http://127.0.0.1:{port}"

    return start


def test_of_three_hops_the_nginx_that_buffers_is_named(probe, source, nginx):
    buffering = nginx(source.url, NAIVE)
    innocent = nginx(buffering, DOCUMENTED)
    report = probe(source.url + PATH, buffering + PATH, innocent + PATH)
    assert [hop["faults"] for hop in report["hops"][:2]] == [set(), {"lumps", "buffer"}]
    assert report["first_worse"] == 2
    assert buffering in report["summary"] and innocent not in report["summary"]


def test_an_nginx_that_gzips_is_named(probe, source, nginx):
    report = probe(source.url + PATH, nginx(source.url, NAIVE, GZIP) + PATH)
    assert report["hops"][1]["faults"] == {"all-at-end", "compression"}
    assert report["first_worse"] == 2


def test_the_same_nginx_is_clean_with_the_documented_settings(probe, source, nginx):
    report = probe(nginx(source.url, DOCUMENTED, GZIP) + PATH)
    assert report["clean"] and "compression" not in report["hops"][0]["advice"]
    assert report["hops"][0]["chars"] == 550
    assert "connection" not in source.requests[0].headers


def test_rawproxy_streams_through_one_careless_nginx_but_not_through_two(probe, source, nginx, start_proxy):
    proxy = start_proxy(f"""
        anonymous: true
        providers: {{mock: {{dialect: openai, base_url: "{source.url}/v1"}}}}
        routes: [{{model: chat, to: mock/m}}]
    """)
    inner = nginx(proxy.url, NAIVE)
    report = probe("--model", "chat", inner + "/v1/stream", nginx(inner, NAIVE) + "/v1/stream")
    assert report["hops"][0]["faults"] == set()
    assert report["first_worse"] == 2
