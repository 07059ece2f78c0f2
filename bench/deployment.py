"""Measures a gateway that is already running: the mock vendor runs alone, and the clients are pointed at a URL."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from bench.processes import Meter
from bench.results import Run
from bench.run import client_options, run_phases, running_rig
from bench.scenarios import Scenario, Way
from bench.script import Address, write_script
from bench.tools import BenchError, compiled

DEFAULT = ("500x80", "500x20", "10x20", "call")
# The time added to each stream, because the rig lets the load settle before it measures, and reads its counters
# afterwards.
SPARE_SECONDS = 2


@dataclass(frozen=True)
class Deployment:
    url: str
    model: str
    token: str
    pids: Sequence[int]

    @property
    def address(self) -> Address:
        not_a_url = BenchError(f"{self.url!r} is not a URL such as http://127.0.0.1:8080")
        try:
            url = urlsplit(self.url)
            usual_port = {"http": 80, "https": 443}[url.scheme]
            port = url.port or usual_port
        except (ValueError, KeyError):
            raise not_a_url from None
        if not url.hostname:
            raise not_a_url
        # An SDK's base URL ends in /v1. We remove that, since the API's own path starts with it too.
        prefix = url.path.rstrip("/").removesuffix("/v1")
        return Address(url.hostname, port, url.scheme == "https", prefix, self.model, self.token)


def serve_upstream(host: str, port: int, dialect: str, pem: Path | None) -> int:
    """Runs the mock vendor until it is interrupted, and returns its exit status."""
    with tempfile.TemporaryDirectory(prefix="rawproxy-bench-") as folder:
        write_script(Scenario("", "", 1, way=Way(dialect=dialect)), Path(folder), Address())
        options = ["only=upstream", f"upstream_host={host}", f"upstream_port={port}", f"folder={folder}"]
        options += [f"upstream_pem={pem}"] if pem else []
        with subprocess.Popen([compiled("streamrig"), *options], stdout=subprocess.PIPE) as process:
            try:
                if process.stdout and process.stdout.readline():
                    print(f"The mock vendor is at {'https' if pem else 'http'}://{host}:{port}/v1", flush=True)
                return process.wait()
            finally:
                process.kill()


def measure(deployment: Deployment, scenario: Scenario) -> Run:
    """Puts a scenario's load through the gateway. Its operator must apply the scenario's proxy settings."""
    for pid in deployment.pids:
        if not os.path.isdir(f"/proc/{pid}"):
            raise BenchError(f"no process has the id {pid} on this machine")
    scenario = replace(scenario, path_route=False, uneven=False)
    run_seconds = scenario.streams / scenario.ramp + scenario.seconds + scenario.probes / scenario.probe_rate
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rawproxy-bench-")))
        options = client_options(scenario, deployment.address, folder)
        options |= {"only": "clients", "run_tokens": int((run_seconds + SPARE_SECONDS) * scenario.rate)}
        rig = stack.enter_context(running_rig(options))
        run = run_phases(rig, scenario, folder, Meter(*deployment.pids) if deployment.pids else None)
    if not run.whole:
        raise BenchError(f"no answer from {deployment.url} was whole; {run.faults[0] if run.faults else 'is it up?'}")
    return run
