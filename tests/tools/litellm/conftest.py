import os
import re
import textwrap
from dataclasses import dataclass

import pytest
import yaml

from rawproxy.cli import main
from rawproxy.config.loader import load
from tests.tools.litellm.parts import deployment, models


@dataclass
class Imported:
    text: str
    warnings: str

    def __getitem__(self, section):
        return yaml.safe_load(self.text)[section]

    @property
    def comments(self):
        return "\n".join(line for line in self.text.splitlines() if line.startswith("#"))


@pytest.fixture
def imported(tmp_path, capsys, monkeypatch):
    """Imports YAML text or a document, and has the loader accept the result."""
    for name in list(os.environ):  # The import reads the environment, which may hold the developer's own settings.
        if re.search("_(KEY|TOKEN|BASE|URL|ORGANIZATION)$|^(AWS|VERTEX)", name):
            monkeypatch.delenv(name)

    def run(config):
        text = textwrap.dedent(config) if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False)
        (tmp_path / "theirs.yaml").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
        assert main(["import", "litellm", str(tmp_path / "theirs.yaml")]) == 0
        result = Imported(*capsys.readouterr())
        (tmp_path / "ours.yaml").write_text(result.text, "utf-8")
        needed = re.search("before `rawproxy check`: (.*)", result.text)
        names = needed[1].split(", ") if needed else []
        environ = {name: "http://127.0.0.1:1/" if name.endswith("BASE") else "some-value" for name in names}
        assert load(tmp_path / "ours.yaml", environ).warnings == ()
        return result

    return run


@pytest.fixture(params=["in the config", "in the environment"])
def with_variables(request, imported, monkeypatch):
    """Imports one deployment, with variables set in either of the two places where LiteLLM finds them."""

    def run(model, variables):
        if request.param == "in the config":
            return imported(models(deployment("chat", model), environment_variables=variables))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return imported(models(deployment("chat", model)))

    return run
