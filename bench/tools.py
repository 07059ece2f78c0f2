"""What the bench needs from the machine: programs, its own C parts, a certificate and its peers' venvs."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent
ROOT = BENCH.parent
OUT = BENCH / "out"
RELEASE = "0ea2751"  # The commit of the earlier release that is measured as a peer.
# The peers that pip installs.
PACKAGES = {"vllm-router": "vllm-router", "smg": "smg", "switchyard": "nemo-switchyard", "litellm": "litellm[proxy]"}

DEBIAN_PACKAGES = {"cc": "gcc libssl-dev", "perf": "linux-perf", "ss": "iproute2"}


class BenchError(Exception):
    """Something kept a measurement from being made. The message says what, and the fix if there is one."""


def program(name: str) -> str:
    path = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if path is None:
        raise BenchError(f"{name} is not installed (Debian: apt-get install {DEBIAN_PACKAGES.get(name, name)})")
    return path


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT)
    if done.returncode:
        raise BenchError(f"{Path(command[0]).name} failed: {done.stdout.strip()}")
    return done.stdout.strip()


@functools.cache
def compiled(name: str) -> str:
    """Builds `name`.c, or the folder of that name, if it has changed. Returns the program's path."""
    sources = [*BENCH.glob(f"{name}.c"), *BENCH.glob(f"{name}/*.[ch]")]
    binary = OUT / "bin" / name
    if not binary.exists() or binary.stat().st_mtime < max(source.stat().st_mtime for source in sources):
        binary.parent.mkdir(parents=True, exist_ok=True)
        fresh = binary.with_suffix(f".{os.getpid()}")  # Another run may be using the old binary.
        units = [source for source in sources if source.suffix == ".c"]
        try:
            output_of(program("cc"), "-O2", "-Wall", "-Wextra", "-Werror", "-o", fresh, *units, "-lssl", "-lcrypto")
        except BenchError as error:
            raise BenchError(f"{name} needs Linux, a C compiler and OpenSSL's headers (libssl-dev): {error}") from None
        fresh.replace(binary)
    return str(binary)


def make_certificate(folder: Path) -> Path:
    """Returns the path of a new PEM file with a key and a self-signed certificate for loopback."""
    pem = folder / "loopback.pem"
    key = folder / "loopback.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=localhost"
    names = "-addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    names += " -addext basicConstraints=CA:FALSE"  # rustls refuses a server whose certificate is an authority's.
    output_of(program("openssl"), *request.split(), *names.split(), "-keyout", key, "-out", pem)
    pem.write_text(pem.read_text() + key.read_text())
    return pem


def venv_of(peer: str) -> Path:
    return ROOT / f".venv-{peer}"


def install(peer: str) -> None:
    output_of(sys.executable, "-m", "venv", venv_of(peer))
    output_of(venv_of(peer) / "bin" / "pip", "install", "--quiet", PACKAGES[peer])


@functools.cache
def release_folder() -> Path:
    """Returns a folder with the earlier release's package, which is taken from this repository's history."""
    folder = OUT / f".{RELEASE}"  # The folder is hidden, or mypy would check it too.
    if not (folder / "rawproxy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        output_of(program("git"), "archive", "-o", folder / "source.tar", RELEASE, "rawproxy")
        output_of(program("tar"), "-xf", folder / "source.tar", "-C", folder)
    return folder
