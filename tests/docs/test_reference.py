"""The manual's links lead somewhere, and it names all that an operator can set or see."""

import json
import re
import tomllib

import pytest

from rawproxy.llm.errors.failure import Code
from rawproxy.observe.record import AttemptRecord, Record
from tests.support.manual import PAGES, ROOT
from tests.support.process import run, serve

TEXTS = {page: page.read_text("utf-8") for page in PAGES}
MANUAL = "\n".join(TEXTS.values())
CODE = " ".join(re.findall(r"```.*?```|`.*?`", MANUAL, re.DOTALL))


def missing(names):
    assert names
    return set(names) - set(re.findall(r"[\w-]+", CODE))


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", TEXTS[page])
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", TEXTS[page]):
        linked = (page.parent / path).resolve() if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in TEXTS[PAGES[0]]] == []


def test_it_names_every_config_key():
    keys = []

    def note_keys(schema):
        keys.extend(schema.get("properties", ()))
        return schema

    json.loads((ROOT / "config.schema.json").read_text("utf-8"), object_hook=note_keys)
    # Traits and repair rules are explained at the top of the shipped files, to which the manual links.
    shipped = "".join((ROOT / "rawproxy/config" / name).read_text("utf-8") for name in ("models.yaml", "repairs.yaml"))
    assert missing(keys) - set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^#.*", shipped)))) == set()


def test_it_names_every_command_and_flag():
    commands = re.findall(r"(?m)^    (\w+)  ", run("--help").stdout)
    flags = [flag for command in commands for flag in re.findall(r"--[\w-]+", run(command, "--help").stdout)]
    assert missing(commands + flags) <= {"--help"}


def test_it_names_every_log_field_and_error_code():
    assert not missing([*Record.__struct_fields__, *AttemptRecord.__struct_fields__, *(code.name for code in Code)])


def test_it_names_the_metrics_that_exist(tmp_path, vendor):
    with serve(tmp_path, f"admin: 127.0.0.1:0\nroutes: [{{path: /, to: '{vendor.url}'}}]") as proxy:
        exported = set(re.findall(r"# TYPE (\w+)", proxy.admin("/metrics")[1]))
        assert not missing(proxy.status())
    assert not missing(exported)
    assert set(re.findall(r"\brawproxy_\w+", CODE)) <= exported


def test_the_manifest_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"image: rawproxy:{version} " in (ROOT / "deploy/kubernetes.yaml").read_text("utf-8")
