"""The rig's verdict on streams that a meddling proxy has left alone, changed or cut."""

import contextlib
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from bench import peers, results, run, tools
from bench.processes import Meter, serving
from bench.scenarios import SCENARIOS, TRANSLATED, WAYS, Scenario
from tests.support import needs

LOAD = Scenario("test", "", streams=3, rate=20, seconds=1, english=True)
WARM_UPS = 3


@pytest.fixture(autouse=True, scope="module")
def rig():
    if sys.platform != "linux":
        needs.missing("the rig needs Linux")
    needs.program("ss")
    try:
        tools.compiled("streamrig")
    except tools.BenchError as error:
        needs.missing(str(error))


def pipe(source, sink, meddle):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            for piece in meddle(data):
                sink.sendall(piece)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True  # The site's port is reserved for a server that sets this.


def through(meddle):
    """A run in which `meddle` turns each read of stream 1's response into the pieces that its client gets."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            chosen = b"rig-stream-00001." in self.request.recv(65536, socket.MSG_PEEK)
            with socket.create_connection(("127.0.0.1", site.upstream_port)) as upstream:
                threading.Thread(target=pipe, args=(self.request, upstream, lambda data: [data]), daemon=True).start()
                pipe(upstream, self.request, meddle if chosen else lambda data: [data])

    with run.scratch_site() as site, Server(("127.0.0.1", site.port), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            return run.drive(LOAD, site, Meter(os.getpid()))
        finally:
            server.shutdown()


def test_a_stream_that_comes_a_byte_at_a_time_is_whole():
    result = through(lambda data: [bytes([byte]) for byte in data])
    assert (result.exchanges, result.whole, result.faults) == (LOAD.streams + WARM_UPS, LOAD.streams + WARM_UPS, [])


def change_text(data):
    return [re.sub(rb'("content":")[^"\\]', rb"\1#", data)]


def cut_before_the_last_chunk(data):
    yield data.removesuffix(b"0\r\n\r\n")
    if b"[DONE]" in data:
        raise ConnectionResetError


def hide_the_end_marker(data):
    return [data.replace(b"data: [DONE]", b": [not here]")]


@pytest.mark.parametrize("meddle", [change_text, cut_before_the_last_chunk, hide_the_end_marker])
def test_the_rig_and_the_full_parse_each_notice(meddle):
    result = through(meddle)
    assert result.whole == result.exchanges - 1
    assert [fault.split(":")[0] for fault in result.faults] == ["stream 1"]


def test_only_the_full_parse_notices_bad_json_around_the_right_text():
    result = through(lambda data: [data.replace(b'"logprobs":null', b'"logprobs":nope')])
    assert result.whole == result.exchanges
    assert "stream 1: a bad event" in result.faults[0]
    assert not result.sound


def test_every_way_arrives_whole_through_rawproxy():
    load = replace(LOAD, english=False, streams=40, rate=60, uneven=True, turn_tokens=50)
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda way: run.measure(load, way.through()), WAYS)
    assert [way for way, result in zip(WAYS, runs, strict=True) if not result.sound] == []


@pytest.mark.parametrize("peer", ["rawproxy", TRANSLATED.through()])
def test_unstreamed_calls_arrive_whole(peer):
    result = run.measure(replace(SCENARIOS["call"], streams=1, seconds=1), peer)
    assert result.sound
    assert result.figures["requests_per_second"] > 0


@pytest.mark.parametrize(("peer", "scenario"), [("nginx", "call"), ("rawproxy", "10x20")])
def test_a_running_gateway_is_measured_by_its_url(cleanup, tmp_path, peer, scenario):
    needs.program("nginx")
    bench = [sys.executable, "-m", "bench"]
    site = cleanup.enter_context(run.scratch_site())
    upstream = [*bench, "upstream", "--port", str(site.upstream_port)]
    vendor = cleanup.enter_context(subprocess.Popen(upstream, cwd=tools.ROOT, stdout=subprocess.PIPE, text=True))
    cleanup.callback(vendor.terminate)
    assert site.upstream in vendor.stdout.readline()
    command = peers.PEERS[peer].command(replace(LOAD, streams=16, operated=True), site)
    gateway = cleanup.enter_context(serving(command, site.port, site.folder / "log"))

    def measure(token):
        options = f"--url http://127.0.0.1:{site.port}/v1/ --token {token} --pids {gateway.root} --only {scenario}"
        arguments = [*bench, *options.split(), "--repeats", "1", "--into", tmp_path / "results.json"]
        return subprocess.run(arguments, cwd=tools.ROOT, capture_output=True, text=True)

    done = measure(peers.TOKEN)
    assert (done.returncode, "your gateway" in done.stdout) == (0, True), done.stderr
    (measured,) = results.load(tmp_path / "results.json").scenarios[scenario].runs["gateway"]
    assert {"cpu_us_per_token", "delay_p99_ms", "first_token_p50_ms", "kib_per_stream"} <= measured.figures.keys()
    if peer == "nginx":
        assert "status 401" in measure("wrong").stderr
