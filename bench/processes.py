"""Starts a server on chosen cores, meters it from /proc and the kernel's counters, and stops it."""

import contextlib
import os
import re
import resource
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.tools import ROOT, BenchError, output_of, program

START_SECONDS = 60  # How long a server may take to start. LiteLLM needs a good part of this time.
CORES = sorted(os.sched_getaffinity(0))
LOAD_CORE = CORES[-1]


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path = ROOT  # The working directory.
    is_ready: Callable[[], bool] = lambda: True  # It is called once the server is listening.


class Meter:
    """Reads what some processes and all their descendants have used."""

    def __init__(self, *roots: int) -> None:
        self.roots = roots
        self.root = roots[0]

    def pids(self) -> list[int]:
        found = list(self.roots)
        for pid in found:
            found += [int(child) for text in _read(pid, "task/*/children") for child in text.split()]
        return list(dict.fromkeys(found))

    def cpu_seconds(self) -> float:
        return sum(int(text.split()[0]) for pid in self.pids() for text in _read(pid, "task/*/schedstat")) / 1e9

    def resident_kib(self) -> int:
        return self._status("VmRSS")

    def peak_kib(self) -> int:
        """Returns the most memory that was resident since `reset_peak`."""
        return self._status("VmHWM")

    def reset_peak(self) -> None:
        for pid in self.pids():
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def descriptors(self) -> int:
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.pids())

    def system_calls_per_second(self, seconds: float) -> float:
        """Counts system calls at a kernel tracepoint. A tracer would slow the process, and so change its batching."""
        pids = ",".join(map(str, self.pids()))
        counter = ["stat", "-x,", "-e", "raw_syscalls:sys_enter", "-p", pids]
        counts = re.search(r"^(\d+),", output_of(program("perf"), *counter, "--", "sleep", str(seconds)), re.MULTILINE)
        if counts is None:
            raise BenchError("perf could not count system calls: that takes root, or CAP_PERFMON")
        return int(counts[1]) / seconds

    def _status(self, name: str) -> int:
        texts = [text for pid in self.pids() for text in _read(pid, "status")]
        return sum(int(kib) for text in texts for kib in re.findall(rf"{name}:\s+(\d+)", text))


def _read(pid: int, pattern: str) -> list[str]:
    texts = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread or a child may end meanwhile.
        for path in Path(f"/proc/{pid}").glob(pattern):
            texts.append(path.read_text())
    return texts


def socket_buffer_kib(port: int, upstream_port: int) -> float:
    """Returns the KiB that the kernel has queued or reserved for the proxy's client and upstream sockets."""
    listing = output_of(program("ss"), "-tmnH", "state", "established", f"sport = :{port} or dport = :{upstream_port}")
    charges = re.findall(r"skmem:\(r(\d+),.*?,f(\d+),w(\d+)", listing)
    return sum(int(size) for charge in charges for size in charge) / 1024


def raise_descriptor_limit() -> int:
    """Raises this process's limit on open files. The servers that it starts inherit the limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def pinned(cores: Sequence[int], arguments: Sequence[str]) -> list[str]:
    return [program("taskset"), "-c", ",".join(map(str, cores)), *arguments]


@contextlib.contextmanager
def serving(command: Command, port: int, log: Path, cores: int = 1) -> Iterator[Meter]:
    """Runs a server until the block ends. Raises BenchError if the server fails to start, or ends by itself."""
    # Variables such as HTTPS_PROXY are removed, so that the server's requests cannot leave loopback through a proxy.
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            pinned(CORES[:cores], command.arguments),
            env=inherited | dict(command.environment),
            cwd=command.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (_is_listening(port) and command.is_ready()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"the server did not start: {_tail(log)}")
            time.sleep(0.02)
        yield Meter(process.pid)
        if process.poll() is not None:
            raise BenchError(f"the server ended by itself, with status {process.returncode}: {_tail(log)}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _tail(log: Path) -> str:
    return log.read_bytes()[-2000:].decode(errors="replace").strip()
