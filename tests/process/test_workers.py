"""Several workers as real processes: sharing, dying, being replaced, and counting together."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from rawproxy.process.workers.supervisor import LONGEST_WAIT_S, next_wait
from rawproxy.shared_table import SHARED_MEMORY
from tests.support import needs, process
from tests.support.process import ROOT, write_config
from tests.support.streams import Streams, ask
from tests.support.vendor import wait_until

WEB = {"Authorization": "Bearer token-of-web"}


def loads(proxy, total):
    """Each worker's exchanges by its pid, once they add up."""

    def added_up():
        found = {worker["pid"]: worker["exchanges"] for worker in proxy.status()["workers"]}
        return sum(found.values()) == total and found

    return wait_until(added_up, f"{total} exchanges")


def living(pids):
    """An orphan that has ended stays a zombie where nothing reaps it."""
    command = [needs.program("ps"), "-o", "stat=", "-p", ",".join(map(str, pids))]
    return [state for state in subprocess.run(command, capture_output=True).stdout.split() if state[:1] != b"Z"]


def replace_worker(proxy, pid):
    count = len(proxy.workers())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in (now := proxy.workers()) and len(now) == count, "a replacement")


def test_one_worker_is_one_process_and_writes_no_file(site, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    clients = "clients: {web: {token: token-of-web, quota: {requests_per_minute: 5}}}"
    proxy = site.serve(clients, environ={"TMPDIR": str(elsewhere), "HOME": str(elsewhere)})
    folders = [(folder, folder.stat().st_mtime_ns) for folder in (site.folder, elsewhere)]
    assert ask(proxy, headers=WEB)["type"] == "done"
    proxy.reload()
    assert proxy.metric("rawproxy_exchanges_total") == 1
    assert proxy.workers() == [proxy.pid]
    assert proxy.stop() == 0
    assert sorted(path.name for folder, _ in folders for path in folder.iterdir()) == ["config.yaml", "key"]
    assert all(folder.stat().st_mtime_ns == changed for folder, changed in folders)


def test_a_burst_is_shared_and_killing_a_worker_costs_only_its_own_streams(site):
    proxy = site.serve("workers: 3")
    streams = Streams(proxy, site.slow, 150)
    before = loads(proxy, 150)
    assert min(before.values()) >= 25, before
    victim = next(iter(before))
    replace_worker(proxy, victim)
    proxy.said(f"worker {victim} was killed by signal 9")
    assert ask(proxy)["type"] == "done"
    streams.say(" and on.")
    outcomes = streams.end()
    assert (outcomes.count("cut"), outcomes.count("whole")) == (before[victim], 150 - before[victim])


def test_a_replacement_has_the_last_good_config(site):
    proxy = site.serve("workers: 2")
    site.write("workers: 2", model="new")
    proxy.reload()
    site.write("workers: [")
    proxy.said("reload refused")
    for pid in proxy.workers():
        replace_worker(proxy, pid)
    assert ask(proxy)["target"] == "quick/new"
    site.write("workers: 2", model="newer")
    proxy.reload()
    assert ask(proxy)["target"] == "quick/newer"


def test_a_replacement_does_not_hold_the_admins_connections_open(site):
    proxy = site.serve("workers: 2")
    with socket.create_connection(("127.0.0.1", int(proxy.admin_url.rpartition(":")[2])), 30) as sock:
        replace_worker(proxy, proxy.workers()[0])
        sock.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert sock.makefile("rb").read().endswith(b"ok\n")


def test_a_worker_that_cannot_start_is_tried_less_and_less_often(site):
    dies_at_birth = "import os; os.register_at_fork(after_in_child=lambda: os.path.exists('broken') and os._exit(1))"
    (site.folder / "sitecustomize.py").write_text(dies_at_birth)
    proxy = site.serve("workers: 2", environ={"PYTHONPATH": f"{ROOT}{os.pathsep}{site.folder}"})
    (site.folder / "broken").touch()
    os.kill(proxy.workers()[0], signal.SIGKILL)
    proxy.said("starting another", 4)
    assert [found[1] for found in proxy.matches(r"starting another in (\S+) s")][:4] == ["0.1", "0.2", "0.4", "0.8"]
    assert ask(proxy)["type"] == "done"
    assert proxy.stop() == 0


def test_several_workers_need_no_temporary_folder_on_a_disk(site, monkeypatch):
    if not os.access(SHARED_MEMORY, os.W_OK):
        needs.missing(f"needs {SHARED_MEMORY}")
    # Python would try /tmp if TMPDIR could not be written, so the environment cannot take every folder away.
    program = "import runpy, tempfile; tempfile.tempdir = '/dev/null'; runpy.run_module('rawproxy', {}, '__main__')"
    monkeypatch.setattr(process, "COMMAND", [sys.executable, "-c", program])
    proxy = site.serve("workers: 2")
    with proxy.openai() as client:
        first = client.responses.create(model="quick", input="one")
        assert client.responses.retrieve(first.id) == first
    assert proxy.stop() == 0


def test_the_wait_for_a_replacement_is_capped_and_forgotten():
    assert next_wait(LONGEST_WAIT_S, lived_s=1) == LONGEST_WAIT_S
    assert next_wait(LONGEST_WAIT_S, lived_s=3600) == 0.1


def test_no_worker_outlives_a_killed_parent(site, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    proxy = site.serve("workers: 3\ndrain: 1h", environ={"TMPDIR": str(scratch)})
    replace_worker(proxy, proxy.workers()[0])
    streams, pids = Streams(proxy, site.slow, 9), proxy.workers()
    assert len(living(pids)) == 3 and list(scratch.iterdir())
    proxy.signal(signal.SIGKILL)
    assert streams.outcomes() == ["SHUTTING_DOWN"] * 9
    wait_until(lambda: not living(pids), "the workers to end")
    assert not list(scratch.iterdir())


def test_a_stuck_worker_keeps_no_client_waiting(site):
    proxy = site.serve("workers: 2")
    stuck = proxy.workers()[0]
    os.kill(stuck, signal.SIGSTOP)
    try:
        assert Streams(proxy, site.slow, 20).end() == ["whole"] * 20
    finally:
        os.kill(stuck, signal.SIGCONT)


def test_counts_add_up_and_never_go_back(site):
    proxy = site.serve("workers: 2")
    streams = Streams(proxy, site.slow, 20)
    assert all(loads(proxy, 20).values())
    assert proxy.metric("rawproxy_open_streams", target="slow/m") == 20
    streams.end()
    wait_until(lambda: proxy.metric("rawproxy_exchanges_total", code="OK") == 20)
    for pid in proxy.workers():
        replace_worker(proxy, pid)
    proxy.reload()
    assert proxy.metric("rawproxy_exchanges_total") == 20
    assert proxy.metric("gen_ai_server_time_to_first_token_seconds_count") == 20
    assert proxy.metric("gen_ai_client_token_usage_sum", gen_ai_token_type="output") == 140
    assert (proxy.metric("rawproxy_open_streams"), proxy.metric("rawproxy_worker_exits_total")) == (0, 2)


@pytest.mark.parametrize("store", ["", "store: usage.db"])
def test_a_quota_covers_all_workers(site, store):
    proxy = site.serve(f"workers: 2\n{store}\nclients: {{web: {{token: token-of-web, quota: {{streams: 10}}}}}}")
    streams = Streams(proxy, site.slow, 10, WEB)
    assert all(loads(proxy, 10).values())

    def refused_without(pid):
        os.kill(pid, signal.SIGSTOP)  # so that the other is the one to answer
        try:
            return ask(proxy, headers=WEB)["code"] == "CLIENT_LIMIT"
        finally:
            os.kill(pid, signal.SIGCONT)

    for pid in proxy.workers():  # neither has reached the quota by itself
        wait_until(lambda pid=pid: refused_without(pid), "the other worker to refuse")
    assert streams.end() == ["whole"] * 10
    wait_until(lambda: proxy.status()["clients"]["web"]["output_tokens_today"] >= 70)
    wait_until(lambda: ask(proxy, headers=WEB)["type"] == "done")


def test_a_worker_gets_the_accepted_config_even_if_the_file_has_been_spoiled_since(site):
    clients = "workers: 2\nclients:\n  stays: {token: token-of-stays}\n"
    proxy = site.serve(clients + "  leaves: {token: token-of-leaves}")
    late = proxy.workers()[0]
    os.kill(late, signal.SIGSTOP)
    try:
        site.write(clients)
        proxy.signal(signal.SIGHUP)
        proxy.said("reloaded")
        write_config(site.folder, "spoiled: [")
    finally:
        os.kill(late, signal.SIGCONT)
    proxy.reloaded(1)
    assert late in proxy.workers()
