"""Keeps the compiled pump of an editable install up to date. pip makes the first build, through `setup.py`."""

import os
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_name("compiled.c")
LIBRARY = SOURCE.with_suffix(".abi3.so")


def is_out_of_date() -> bool:
    """Whether this is a checkout whose C has changed since it was built. An installed wheel never is."""
    is_checkout = (SOURCE.parents[2] / "setup.py").exists() and SOURCE.exists()
    return is_checkout and LIBRARY.exists() and SOURCE.stat().st_mtime > LIBRARY.stat().st_mtime


def build(library: Path = LIBRARY, *options: str) -> bool:
    """Compiles the pump with the compiler and flags that built this Python's own modules. Returns False on failure."""
    import shlex
    import subprocess

    # The library is built under another name and then renamed, since another process may be loading or building it.
    unfinished = library.with_suffix(f".{os.getpid()}.so")
    command = shlex.split(" ".join(sysconfig.get_config_vars("LDSHARED", "CCSHARED")))
    command += ["-O2", *options, "-I", sysconfig.get_path("include"), str(SOURCE), "-o", str(unfinished)]
    try:
        subprocess.run(command, check=True)
        unfinished.replace(library)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True
