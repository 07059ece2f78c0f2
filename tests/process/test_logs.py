"""The logs of a real process: a reader that stops, lines from several workers, and what must never be in them."""

import errno
import json
import os
import signal
import socket
import subprocess
import threading

import pytest

from rawproxy.observe.log_writer import LogWriter
from tests.support.process import COMMAND, environment, write_config
from tests.support.streams import Streams, ask
from tests.support.vendor import DONE, PATIENCE_S, error, finish, stream, text, wait_until

LONG_REQUEST = b"GET /%b HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: %b\r\n\r\n" % (b'"' * 255, b"i" * 128)
LAST_REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


def make_log_lines(port, count):
    """Of about 750 bytes each."""
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as sock:
        sending = threading.Thread(target=sock.sendall, args=(LONG_REQUEST * (count - 1) + LAST_REQUEST,))
        sending.start()
        assert sock.makefile("rb").read().count(b"HTTP/1.1 404") == count
        sending.join()


def test_streams_go_on_when_the_logs_reader_has_stopped(site, workers, cleanup):
    unread, written = os.pipe()
    cleanup.callback(os.close, unread)
    proxy = site.serve(workers, stdout=written)
    os.close(written)
    streams = Streams(proxy, site.slow, 10)
    make_log_lines(proxy.port, 7000)
    wait_until(lambda: proxy.metric("rawproxy_exchanges_total") == 7000)
    assert proxy.metric("rawproxy_log_lines_dropped_total") > 0
    streams.say(" and on.")
    assert streams.end() == ["whole"] * 10
    assert proxy.stop() == 0


def test_streams_go_on_when_the_logs_reader_has_gone(site):
    unread, written = os.pipe()
    proxy = site.serve(stdout=written)
    os.close(written)
    os.close(unread)
    assert ask(proxy)["type"] == "done"
    wait_until(lambda: proxy.status()["log_lines_dropped"] == 1)
    assert "1 log line dropped: the log could not be written (Broken pipe)." in str(proxy.status()["notices"])
    assert ask(proxy)["type"] == "done"


def test_lines_never_interleave_even_with_both_logs_in_one_pipe(site):
    command = [*COMMAND, "serve", "-c", site.write("workers: 3")]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith(b"listening on"))
            port = int(ready.rpartition(b":")[2])
            senders = [threading.Thread(target=make_log_lines, args=(port, 300)) for _ in range(6)]
            for sender in senders:
                sender.start()
                process.send_signal(signal.SIGHUP)  # the pipe is full by now, and nobody is reading it
            for sender in senders:
                sender.join()
        finally:
            process.terminate()
        lines = process.stdout.read().splitlines()
    assert len([json.loads(line) for line in lines if b" info: " not in line[:30]]) == 1800


def test_no_key_token_prompt_or_answer_shows_anywhere(site, workers):
    clients = workers + "clients: {web: {token: token-of-web}}"
    site.quick.plays(
        stream(text("the-answer"), finish(), DONE),
        error(400, "the-prompt is bad, sk-first-key", "sk-first-key", {"x-request-id": "sk-first-key"}),
        stream(text("the-answer"), b"data: {the-answer the-prompt\n\n"),
        error(401, "sk-first-key is wrong"),
    )
    proxy = site.serve(clients)
    web = {"Authorization": "Bearer token-of-web", "X-Request-Id": "token-of-web"}
    for _ in range(4):
        ask(proxy, headers=web, messages=[{"role": "user", "content": "the-prompt"}])
    ask(proxy, "token-of-web", headers=web)
    ask(proxy, headers={"Authorization": "Bearer token-of-stranger"})
    proxy.request("POST", "/v1/stream", '{"model": the-prompt', web).read()
    proxy.request("GET", "/token-of-web?key=token-of-stranger").read()
    write_config(site.folder, site.config(clients + "\nsk-first-key: token-of-web"))
    proxy.said("reload refused")
    proxy.record(8)
    pages = [proxy.admin(path)[1] for path in ("/", "/status", "/history", "/failures", "/metrics")]
    proxy.stop()
    shown = "\n".join(pages + proxy.out + proxy.err)
    assert "[redacted]" in shown
    assert [word for word in ("sk-first", "token-of", "the-prompt", "the-answer") if word in shown] == []


@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_lines_stay_whole_when_the_disk_fills_and_recovers(tmp_path, monkeypatch, mode):
    room, real_write = [12], os.write

    def write(descriptor, data):
        if descriptor != file.fileno():
            return real_write(descriptor, data)
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        count = real_write(descriptor, data[: room[0]])
        room[0] -= count
        return count

    with open(tmp_path / "log", mode) as file:
        monkeypatch.setattr(os, "write", write)
        writer = LogWriter(file.fileno())
        writer.write(b"the first\nthe second\nthe third\n")
        wait_until(lambda: writer.dropped == 2)
        room[0] = 100
        writer.write(b"the fourth\n")
        writer.close(10)
    assert (tmp_path / "log").read_bytes() == b"the first\nthe fourth\n"
