"""Runs atheris on each target in turn: `python -m fuzz [--seconds N] [TARGET...]`. Exit 1 if one finds a fault."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from fuzz.seeds import SEEDS

MAX_INPUT_BYTES = 4096
MAX_SECONDS_PER_INPUT = 10


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="Fuzzes rawproxy's own parsers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(SEEDS)}; all unless given")
    parser.add_argument("--seconds", type=int, default=120, help="for each target (default: 120)")
    parser.add_argument("--seeds", type=Path, metavar="FOLDER", help="more files to start from; only read")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(SEEDS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    if arguments.seconds < 1:
        parser.error("--seconds must be at least 1")
    failed = [name for name in arguments.targets or SEEDS if not _passes(name, arguments.seconds, arguments.seeds)]
    print(f"failed: {', '.join(failed)}" if failed else "nothing found")
    return 1 if failed else 0


def _passes(name: str, seconds: int, more_seeds: Path | None) -> bool:
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[name]):
            Path(corpus, str(number)).write_bytes(seed)
        options = [
            f"-max_total_time={seconds}",
            f"-max_len={MAX_INPUT_BYTES}",
            f"-timeout={MAX_SECONDS_PER_INPUT}",
            f"-artifact_prefix={tempfile.gettempdir()}/rawproxy-{name}-",
            corpus,
            *([str(more_seeds)] if more_seeds else []),
        ]
        process = multiprocessing.Process(target=_fuzz, args=(name, options))  # libFuzzer never returns.
        process.start()
        process.join()
    return process.exitcode == 0


def _fuzz(name: str, options: list[str]) -> None:
    import atheris

    with atheris.instrument_imports(include=["rawproxy", "h11"]):
        from fuzz import pump, reader, wire

    check = getattr({"reader": reader, "pump": pump, "lane": pump}.get(name, wire), name)

    def check_and_show(data: bytes) -> None:
        try:
            check(data)
        except Exception:
            print(f"{name} failed on {data!r}", flush=True)  # This can be pasted into a test.
            raise

    atheris.Setup([name, *options], check_and_show)
    atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
