"""Workers, and a main process, whose loops have stopped."""

import os
import signal
import subprocess
import sys

from tests.support.process import environment
from tests.support.streams import ask
from tests.support.vendor import wait_until

HANGS = """
import asyncio, sys, time
from rawproxy.observe.logger import send_logs_to
from rawproxy.process.workers import watchdog

def culprit():
    time.sleep(60)

async def main():
    watchdog.STUCK_S, watchdog.GIVE_UP_S = 0.5, 1
    send_logs_to(sys.stdout.buffer.write, str)
    watchdog.OwnWatchdog(sys.stdout.flush)
    culprit()

asyncio.run(main())
"""


def test_a_stuck_worker_is_shown_is_not_ready_and_is_replaced(site):
    proxy = site.serve("workers: 2")
    recovers, stays = proxy.workers()
    for pid in recovers, stays:
        os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: proxy.admin("/readyz") == (503, "stuck\n"))
        assert [worker["state"] for worker in proxy.status()["workers"]] == ["stuck"] * 2
        assert (proxy.metric("rawproxy_workers"), proxy.metric("rawproxy_workers_stuck")) == (0, 2)
    finally:
        os.kill(recovers, signal.SIGCONT)
    wait_until(lambda: proxy.admin("/readyz")[0] == 200)
    assert ask(proxy)["type"] == "done"
    proxy.said(f"worker {stays} was killed by signal 9 after it had got stuck")
    wait_until(lambda: proxy.metric("rawproxy_workers") == 2)
    assert recovers in proxy.workers() and stays not in proxy.workers()


def test_a_stuck_main_process_says_where_and_exits():
    done = subprocess.run([sys.executable, "-c", HANGS], env=environment(), capture_output=True, text=True, timeout=50)
    assert done.returncode == 1
    assert "stuck for 0.5 s, at <string>:7 in culprit, from" in done.stdout
