"""The releases, taken from the repository's history so that they can be run beside today's code."""

import io
import json
import subprocess
import sys
import tarfile

from tests.support import needs
from tests.support.process import ROOT, environment, run, serve

COMMITS = {"0.1": "f9f9b2f", "0.2": "0ea2751"}

_RUN_EACH = """
import json, sys
from rawproxy.cli import main

for arguments in json.loads(sys.argv[1]):
    try:
        status = main(arguments)
    except SystemExit as exit:
        status = exit.code
    assert status == 0, arguments
    print(end="\\0")
"""


class Version:
    """One copy of the source, to be run as a process."""

    def __init__(self, name, folder):
        self.name = name
        self.folder = folder

    def run(self, *arguments, cwd, environ=None):
        return run(*arguments, cwd=cwd, environ={"PYTHONPATH": str(self.folder), **(environ or {})})

    def run_each(self, commands, cwd, environ=None):
        """Runs commands that must all succeed, and returns what each printed. One process saves a start for each."""
        environ = environment({"PYTHONPATH": str(self.folder), **(environ or {})})
        command = [sys.executable, "-c", _RUN_EACH, json.dumps(commands)]
        result = subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.split("\0")[:-1]

    def serve(self, folder, config):
        return serve(folder, config, {"PYTHONPATH": str(self.folder)})


TODAY = Version("today", ROOT)


def extract(name, folder):
    commit = COMMITS[name]
    archive = subprocess.run([needs.program("git"), "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        needs.missing(f"needs commit {commit}, which this copy's history lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return Version(name, folder)
