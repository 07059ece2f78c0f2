"""What one load reads from outside (files and the environment), and the error that ends a bad one."""

import errno
import hashlib
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from rawproxy.config.schema import MIB, FileContents

MAX_FILE = 4 * MIB
SLICE_S = 0.002


class ConfigError(Exception):
    """A fault in the config. The message is `FILE:LINE: what is wrong, and the fix`.

    `files` are those that the load had tried to read. A change in one of them may cure the fault.
    """

    def __init__(self, message: str, files: tuple[Path, ...] = ()) -> None:
        super().__init__(message)
        self.files = files


class MissingFile(ConfigError):
    """A file that the config names is not there."""


class Source:
    """The state of one load. Loads share none, so a reload can run in a thread beside the loop."""

    def __init__(self, path: Path, environ: Mapping[str, str], contents: FileContents | None = None) -> None:
        """If `contents` is given, files are taken from it and not from the disk."""
        self.folder = path.absolute().parent
        self.environ = environ
        self.secrets: set[str] = set()
        self.token_files: dict[Path, str] = {}
        self.inodes: dict[Path, int] = {}
        self.warnings: list[str] = []
        self.contents: dict[Path, bytes] = {}  # What each file held when it was read.
        self._given_contents = contents
        self._files: dict[Path, None] = {}
        self._hash = hashlib.sha256()
        self._slice_ends = 0.0

    def give_way(self) -> None:
        """Sleeps for SLICE_S after each SLICE_S of work, if the load runs outside the main thread.

        While a thread is busy, the loop must wait for the GIL after each system call, which delays every stream. In a
        reload of 3,000 clients, the worst delay was 30 to 100 ms without these pauses, and about 20 ms with them.
        """
        if time.monotonic() > self._slice_ends and threading.current_thread() is not threading.main_thread():
            time.sleep(SLICE_S)
            self._slice_ends = time.monotonic() + SLICE_S

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self._files)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def read(self, path: Path) -> bytes:
        """Reads a file, and adds it to those that are watched. Raises OSError.

        Symbolic links are left unresolved in `files`, since Kubernetes updates a file by swapping a link.
        """
        self._files[path.absolute()] = None
        if self._given_contents is None:
            with path.open("rb") as file:
                self.inodes[path] = os.fstat(file.fileno()).st_ino
                data = file.read(MAX_FILE + 1)
        elif path in self._given_contents:
            data = self._given_contents[path]
        else:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if len(data) > MAX_FILE:
            raise OSError(0, f"It is over {MAX_FILE // MIB} MiB")
        self.contents[path] = data
        self._hash.update(hashlib.sha256(data).digest())
        return data

    def error(self, place: str, problem: str) -> ConfigError:
        return ConfigError(f"{place}: {problem}", self.files)
