"""Runs one peer under one scenario, and works out the run's figures and whether they count."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.answers import APIS, DOCUMENTS, BadAnswer, check_answer, check_document, http_body
from bench.peers import TOKEN, Site, peer_named
from bench.processes import CORES, LOAD_CORE, Meter, pinned, serving, socket_buffer_kib
from bench.results import Run
from bench.scenarios import Scenario
from bench.script import Address, write_script
from bench.tools import OUT, BenchError, compiled

SAMPLES = 8
KEPT_UP = 0.95
SATURATED = 0.95  # SATURATED and BUSY are shares of one core.
BUSY = 0.75


class Rig:
    """A running streamrig, the C program that plays both clients and vendor. streamrig/main.c lists its phases."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.meter = Meter(process.pid)

    def await_phase(self, phase: str) -> str:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line.startswith(phase):
            raise BenchError(f"the rig ended early, with status {self._process.wait()}")
        return line

    def go_on(self) -> None:
        print(file=self._process.stdin, flush=True)


def client_options(scenario: Scenario, address: Address, folder: Path) -> dict[str, object]:
    """Writes the scenario's script into the folder, and returns the rig's options for its clients."""
    write_script(scenario, folder, address)
    api = APIS[scenario.way.api]
    numbers = "streams rate seconds burst ramp most_joining probes probe_rate uneven english"
    numbers += " turn_tokens answer_tokens reconnect tickets"
    return {name: int(getattr(scenario, name)) for name in numbers.split()} | {
        "proxy_host": address.host,
        "proxy_port": address.port,
        "client_tls": int(address.tls),
        "arguments": int(scenario.way.channel == "arguments"),
        "text_key": f'"{api.text_keys[scenario.way.channel]}":',
        "end_marker": f'"{DOCUMENTS[scenario.way.api][0]}"' if scenario.unstreamed else api.end_marker,
        "probe_end_marker": api.end_marker,
        "samples": SAMPLES,
        "folder": folder,
    }


def _rig(scenario: Scenario, site: Site, port: int) -> contextlib.AbstractContextManager[Rig]:
    prefix = "/app" if scenario.path_route else ""
    address = Address(port=port, tls=site.listener_pem is not None, prefix=prefix, token=TOKEN)
    options = client_options(scenario, address, site.folder) | {"upstream_port": site.upstream_port}
    return running_rig(options | ({"upstream_pem": site.pem} if site.pem else {}))


@contextlib.contextmanager
def running_rig(options: dict[str, object]) -> Iterator[Rig]:
    """Starts the rig, and yields it once its upstream is listening. Its clients wait for `run_phases`."""
    arguments = pinned([LOAD_CORE], [compiled("streamrig"), *(f"{name}={value}" for name, value in options.items())])
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            rig = Rig(process)
            rig.await_phase("ready")
            yield rig
        finally:
            process.kill()


@contextlib.contextmanager
def scratch_site(tls: bool = False, plain_clients: bool = False) -> Iterator[Site]:
    with tempfile.TemporaryDirectory(prefix="rawproxy-bench-") as folder:
        yield Site.prepare(Path(folder), tls, plain_clients)


def measure(scenario: Scenario, peer: str, count_system_calls: bool = False) -> Run:
    """Runs one peer under one scenario. Each run has a fresh process, so that none inherits another's memory."""
    command = peer_named(peer).command
    scenario = scenario.as_run_by(peer)
    with scratch_site(scenario.tls, scenario.plain_clients) as site, contextlib.ExitStack() as stack:
        # The rig and its mock upstream are started first, since a router does not start without an upstream.
        rig = stack.enter_context(_rig(scenario, site, site.port if command else site.upstream_port))
        proxy = None
        if command:
            proxy = stack.enter_context(
                serving(command(scenario, site), site.port, site.folder / "log", scenario.workers)
            )
        run = run_phases(rig, scenario, site.folder, proxy, site, count_system_calls)
        if not run.sound:
            kept = shutil.copytree(site.folder, OUT / "broken" / site.folder.name)
            print(f"The config, log and samples of a run with broken streams are in {kept}", file=sys.stderr)
    run.void = why_void(scenario, peer, run.figures)
    if count_system_calls:  # Counting system calls slows the proxy, so this run's other figures are not kept.
        run.figures = {name: value for name, value in run.figures.items() if name == "system_calls_per_token"}
    return run


def drive(scenario: Scenario, site: Site, proxy: Meter) -> Run:
    """Puts the scenario's load through a proxy that is up already."""
    with _rig(scenario, site, site.port) as rig:
        return run_phases(rig, scenario, site.folder, proxy, site)


def run_phases(
    rig: Rig,
    scenario: Scenario,
    folder: Path,
    proxy: Meter | None,
    site: Site | None = None,
    count_system_calls: bool = False,
) -> Run:
    """Steps the rig through one run. With a `site`, the kernel's socket buffers are counted too."""
    rig.go_on()
    if proxy:
        figures = _meter_phases(rig, proxy, scenario, site, count_system_calls)
    else:
        figures = {}
        rig.await_phase("idle")
        rig.go_on()
        for phase in ("start", "stop", "loaded"):
            rig.await_phase(phase)
    rig.go_on()
    figures |= json.loads(rig.await_phase("{"))
    exchanges = int(figures.pop("exchanges"))
    whole = int(figures.pop("whole"))
    faults = list(_sample_faults(folder, scenario))
    return Run(figures | _unit_costs(figures), exchanges, whole, faults)


def _meter_phases(
    rig: Rig, proxy: Meter, scenario: Scenario, site: Site | None, count_system_calls: bool
) -> dict[str, float]:
    rig.await_phase("idle")
    idle_kib = proxy.resident_kib()
    rig.go_on()

    rig.await_phase("start")
    figures = {"idle_mib": idle_kib / 1024}
    cpu = proxy.cpu_seconds()
    rig_cpu = rig.meter.cpu_seconds()
    began = time.monotonic()
    if count_system_calls:
        figures["system_calls_per_second"] = proxy.system_calls_per_second(scenario.seconds)
    rig.await_phase("stop")
    figures["cores"] = (proxy.cpu_seconds() - cpu) / (time.monotonic() - began)
    figures["rig_cores"] = (rig.meter.cpu_seconds() - rig_cpu) / (time.monotonic() - began)

    rig.await_phase("loaded")
    figures["kib_per_stream"] = (proxy.resident_kib() - idle_kib) / scenario.streams
    if site:
        figures["socket_kib_per_stream"] = socket_buffer_kib(site.port, site.upstream_port) / scenario.streams
    return figures


def _unit_costs(figures: dict[str, float]) -> dict[str, float]:
    quotients = {
        "cpu_us_per_token": ("cores", "delivered", 1e6),
        "cpu_us_per_request": ("cores", "requests_per_second", 1e6),
        "system_calls_per_token": ("system_calls_per_second", "delivered", 1),
    }
    return {
        name: figures[cost] / figures[work] * scale
        for name, (cost, work, scale) in quotients.items()
        if cost in figures and figures.get(work)
    }


def _sample_faults(folder: Path, scenario: Scenario) -> Iterator[str]:
    for response in sorted(folder.glob("*.http")):
        expected = response.with_suffix(".txt").read_bytes().decode()
        try:
            if scenario.unstreamed:
                check_document(http_body(response.read_bytes(), "application/json"), scenario.way.api, expected)
            else:
                check_answer(http_body(response.read_bytes()), APIS[scenario.way.api], expected)
        except BadAnswer as fault:
            yield f"stream {response.stem}: {fault}"


def why_void(scenario: Scenario, peer: str, figures: dict[str, float]) -> str:
    """Returns why a run says nothing about its peer, or "" if it counts. A peer's own failure never voids a run."""
    if scenario.answer_tokens:
        # Each client waits for its answer, so there is no pace to keep. But one side or the other should be busy.
        busiest = max(figures.get("cores", 1), figures.get("rig_cores", 1))
        return f"neither the proxy nor the rig got over {busiest:.0%} of a core" if busiest < BUSY else ""
    if figures["paced"] < KEPT_UP * scenario.offered:
        return f"the load fell behind, to {figures['paced'] / scenario.offered:.0%} of its pace"
    # nginx sends each read on at once, so it should send a packet for each of the upstream's writes. If it sent fewer
    # while it had CPU to spare, something else on the machine kept it waiting.
    packets_per_write = figures["packets_per_token"] * scenario.burst
    has_own_cores = scenario.workers == 1 or scenario.workers < len(CORES)
    if peer == "nginx" and has_own_cores and packets_per_write < KEPT_UP and figures["cores"] < SATURATED:
        return f"a busy machine batched nginx's reads ({packets_per_write:.2f} packets a write)"
    return ""
