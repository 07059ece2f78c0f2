"""The release's commands, flags and exit statuses, and the configs that it shipped or showed."""

import json
import re
import subprocess
import sys

import pytest
import trustme
import yaml

from tests.support.process import ROOT, environment
from tests.support.release import TODAY


def test_every_command_and_flag_is_still_there(release, tmp_path):
    def names(text):
        return set(re.findall(r"(?m)(?<![\w-])--?[a-z][\w-]*|^    [a-z]+(?=  )", text))

    listed = re.findall(r"(?m)^    ([a-z]+)  ", release.run("--help", cwd=tmp_path).stdout)
    assert "serve" in listed
    commands = [["--help"], *([name, "--help"] for name in listed)]
    old, new = (version.run_each(commands, cwd=tmp_path) for version in (release, TODAY))
    for before, after in zip(old, new, strict=True):
        assert {"--help"} <= names(before) <= names(after)


@pytest.mark.parametrize(
    ("words", "status", "output"),
    [
        ("--version", 0, r"rawproxy \S+"),
        ("check", 2, r"config\.yaml:\d+: "),
        ("serve -c absent.yaml", 2, r"absent\.yaml"),
        ("serve --config store.yaml", 1, r"store"),
    ],
)
def test_exit_statuses(tmp_path, words, status, output):
    (tmp_path / "config.yaml").write_text("rutes: []\n")
    (tmp_path / "usage.db").write_text("not a database, though long enough to be taken for one" * 9)
    (tmp_path / "store.yaml").write_text(
        "{listen: '127.0.0.1:0', store: usage.db, routes: [{path: /, to: 'http://127.0.0.1:9'}]}"
    )
    result = TODAY.run(*words.split(), cwd=tmp_path)
    assert result.returncode == status
    assert re.search(output, result.stdout + result.stderr)


def released_configs(folder):
    sections = json.loads((ROOT / "config.schema.json").read_bytes())["properties"].keys()
    yield from ((folder / name).read_text() for name in ("config.yaml", "deploy/config.yaml"))
    for page in [folder / "README.md", *sorted(folder.glob("docs/*.md"))]:
        for example in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text()):
            is_ours = yaml.safe_load(re.sub(r"\$\{.*?\}", "value", example)).keys() <= sections
            if is_ours and "- match:" not in example:  # Envoy's file has `routes` too.
                yield completed(example)


def completed(example):
    """Adds the routes or the providers that an example leaves to its reader."""
    if not re.search(r"(?m)^routes:", example):
        return example + "routes: [{path: /app, to: 'http://127.0.0.1:9'}]\n"
    if not re.search(r"(?m)^providers:", example):
        names = set(re.findall(r"[ \[]([a-z]+)/\w", example))
        return example + yaml.safe_dump({"providers": {name: {"base_url": "http://127.0.0.1:9"} for name in names}})
    return example


def write_named_files(config, folder):
    for name in re.findall(r"\{file: ([\w./-]+)", config):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"secret-of-{name}")
    certificate = trustme.CA().issue_cert("localhost")
    for name in re.findall(r"[\w-]+\.pem", config):
        pem = certificate.private_key_pem if "key" in name else certificate.cert_chain_pems[0]
        pem.write_to_path(folder / name)


def test_released_configs_open_with_the_same_routes(release, tmp_path):
    configs = list(released_configs(release.folder))
    assert len(configs) >= 10
    for number, config in enumerate(configs):
        (tmp_path / f"{number}.yaml").write_text(config)
        write_named_files(config, tmp_path)
    environ = {name: f"value-of-{name}" for name in re.findall(r"\$\{(\w+)\}", "".join(configs))}
    commands = [["check", "-c", f"{number}.yaml"] for number in range(len(configs))]
    old, new = (version.run_each(commands, cwd=tmp_path, environ=environ) for version in (release, TODAY))
    for config, before, after in zip(configs, old, new, strict=True):
        assert set(re.findall(r"[\w./*:-]*[\w*]", before)) <= set(re.findall(r"[\w./*:-]*[\w*]", after)), config


def test_the_installed_script_still_finds_its_function(tmp_path):
    """It is the one public function: the docs name no other."""
    script = "import sys; from rawproxy.cli import main; sys.exit(main(['check', '-c', 'absent.yaml']))"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment()).returncode == 2
