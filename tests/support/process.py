"""`python -m rawproxy ...` as a real process.

with serve(tmp_path, "routes: ...") as proxy:       # or: with Process("demo", "--listen", "127.0.0.1:0").ready()
    proxy.stream("chat"); proxy.openai(); proxy.record()
"""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.vendor import PATIENCE_S, wait_until

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "rawproxy"]
HURRIED_COMMAND = [sys.executable, "-m", "tests.support.hurried"]


def environment(extra=None):
    """Returns an environment without the developer's keys and proxies, so that no test can reach a real vendor."""
    kept = {name: value for name, value in os.environ.items() if not re.search(r"(?i)_(proxy|key|token)$", name)}
    return {**kept, "PYTHONPATH": str(ROOT), **(extra or {})}


def run(*arguments, cwd=None, environ=None):
    """Runs a rawproxy command that ends by itself, and returns its result."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(environ), capture_output=True, text=True, timeout=120)


def write_config(folder, config):
    """Replaces the config file in one step, and returns its path. With no `listen`, a free port is taken."""
    config = textwrap.dedent(config)
    draft = folder / "config.draft"
    draft.write_text(config if "\nlisten:" in f"\n{config}" else f"listen: 127.0.0.1:0\n{config}")
    return draft.replace(folder / "config.yaml")


def serve(folder, config, environ=None, **options):
    return Process("serve", "-c", write_config(folder, config), cwd=folder, environ=environ, **options).ready()


class Process:
    """`out` and `err` are the lines so far. `hurried` runs hurried.py. Other options go to Popen."""

    def __init__(self, *arguments, environ=None, hurried=False, **options):
        command = HURRIED_COMMAND if hurried else COMMAND
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        self.popen = subprocess.Popen([*command, *map(str, arguments)], env=environment(environ), **options)
        self.pid = self.popen.pid
        self.out = []
        self.err = []
        pipes = [(self.popen.stdout, self.out), (self.popen.stderr, self.err)]
        self._readers = [threading.Thread(target=_collect, args=pair, daemon=True) for pair in pipes if pair[0]]
        for reader in self._readers:
            reader.start()

    def ready(self):
        try:
            self.urls = self.said(r"listening on (.+)")[1].split(", ")
        except BaseException:
            self.close()
            raise
        self.url = self.urls[0]
        self.port = None if self.url.startswith("unix:") else int(self.url.rpartition(":")[2])
        self.admin_url = next((found[1] for found in self.matches(r"admin on (\S+)")), None)
        return self

    def matches(self, pattern):
        return [found for line in list(self.err) if (found := re.search(pattern, line))]

    def said(self, pattern, count=1):
        """Waits for the nth line of standard error that matches."""
        reader = self._readers[-1]
        wait_until(lambda: len(self.matches(pattern)) >= count or not reader.is_alive(), f"{pattern!r} on stderr")
        assert len(self.matches(pattern)) >= count, f"ended without saying {pattern!r}:\n" + "\n".join(self.err)
        return self.matches(pattern)[count - 1]

    def record(self, count=1):
        """The nth line of the access log, as a dict."""
        wait_until(lambda: len(self.out) >= count, f"line {count} of the access log")
        return json.loads(self.out[count - 1])

    def admin(self, path, method="GET"):
        """The status and text of the admin listener's answer."""
        connection = http.client.HTTPConnection(self.admin_url.removeprefix("http://"), timeout=PATIENCE_S)
        with contextlib.closing(connection):
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def status(self):
        return json.loads(self.admin("/status")[1])

    def metric(self, name, **labels):
        return sum_of(self.admin("/metrics")[1], name, **labels)

    def workers(self):
        return [worker["pid"] for worker in self.status()["workers"]]

    def reload(self):
        """Sends SIGHUP, and waits until every worker has the new config. Needs the admin listener."""
        before = self.status()["config"]["reloads"]
        self.signal(signal.SIGHUP)
        self.reloaded(before + 1)

    def reloaded(self, count):
        def applied():
            status = self.status()
            in_use = {worker["config"] for worker in status["workers"]}
            return status["config"]["reloads"] >= count and in_use == {status["config"]["hash"]}

        wait_until(applied, f"reload {count}")

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self):
        status = self.popen.wait(PATIENCE_S)
        for reader in self._readers:
            reader.join(PATIENCE_S)
        return status

    def stop(self):
        """Drains, and gives the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def close(self):
        """Ends the process. Two different signals make it skip the drain, but still clear up."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(10)
        self.popen.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
        print(*self.err, sep="\n", file=sys.stderr)  # pytest shows this if the test failed.

    def __getattr__(self, name):
        """The clients of the in-thread harness work here too."""
        if name not in ("openai", "anthropic", "send", "request", "stream"):
            raise AttributeError(name)
        from tests.support.harness import Proxy

        return getattr(Proxy, name).__get__(self)


def sum_of(exposition, name, **labels):
    """Returns the sum of a metric's series that have these labels."""
    samples = (sample for family in text_string_to_metric_families(exposition) for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def _collect(pipe, lines):
    with pipe:
        for line in pipe:
            lines.append(line.decode().rstrip("\n"))
