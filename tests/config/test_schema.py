"""config.schema.json and the loader know the same names and words, and agree on what is sound."""

import copy
import json
import random
import re
from pathlib import Path

import pytest
import trustme
import yaml
from jsonschema import Draft7Validator

from rawproxy.config.loader import ConfigError
from rawproxy.config.node import Node

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "config.schema.json").read_text())
VALIDATOR = Draft7Validator(SCHEMA)
EVERY_KEY = Path(__file__).with_name("every_key.yaml").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [text for page in PAGES for text in re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.DOTALL)]
VALUES = [None, True, False, 0, 3, -1, 1.5, 10**6, "off", "yes", "5 s", "2k", "1_000", "word", [], ["word"], {}]


@pytest.fixture(autouse=True)
def files(tmp_path):
    trustme.CA().issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "a.pem")
    (tmp_path / "key").write_text("key-five")


def places(value, path=()):
    yield path, value
    for step, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(each, (*path, step))


def changed(document, path, value):
    part = document = copy.deepcopy(document)
    for step in path[:-1]:
        part = part[step]
    part[path[-1]] = value
    return document


def loads(load, document):
    try:
        return bool(load(json.dumps(document)))
    except ConfigError:
        return False


def offered(monkeypatch, load, method):
    """Each set of names that the loader passes to that method of a node in the user's file."""
    found, real = set(), getattr(Node, method)

    def spy(node, known, *args, **options):
        if "config.yaml" in node.place:
            found.add(frozenset(known))
        return real(node, known, *args, **options)

    monkeypatch.setattr(Node, method, spy)
    assert load(EVERY_KEY).warnings == ()
    return found


def in_schema(keyword):
    return [value for path, value in places(SCHEMA) if path[-1:] == (keyword,)]


def test_each_mapping_has_the_same_keys_in_both(monkeypatch, load):
    assert offered(monkeypatch, load, "fields") == set(map(frozenset, in_schema("properties")))


def test_each_choice_has_the_same_words_in_both(monkeypatch, load):
    enums = {frozenset(str(word).lower() for word in words) for words in in_schema("enum")}
    assert offered(monkeypatch, load, "word") <= enums


def test_the_shipped_config_and_the_manuals_examples_are_valid():
    Draft7Validator.check_schema(SCHEMA)
    ours = [text for text in EXAMPLES if re.search("^(providers|clients|listen|tunnels):", text, re.MULTILINE)]
    for text in EVERY_KEY, (ROOT / "config.yaml").read_text(), *ours:
        VALIDATOR.validate(json.loads(json.dumps(yaml.safe_load(text), default=str)))


def test_both_refuse_an_unknown_key_in_the_same_places(load):
    document = yaml.safe_load(EVERY_KEY)
    for path in (path for path, value in places(document) if isinstance(value, dict)):
        wrong = changed(document, (*path, "unknown"), "word")
        assert VALIDATOR.is_valid(wrong) == loads(load, wrong), path


def test_the_schema_refuses_no_value_that_loads(load):
    document = yaml.safe_load(EVERY_KEY)
    changes = [(path, value) for path, _ in places(document) if path for value in VALUES]
    for path, value in random.Random(1).sample(changes, 60):
        other = changed(document, path, value)
        assert VALIDATOR.is_valid(other) or not loads(load, other), (path, value)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("workers",), 0),
        (("drain",), "soon"),
        (("admin",), 9090),
        (("limits", "body"), "big"),
        (("providers", "fleet", "vendor"), "nobody"),
        (("providers", "fleet", "base_url"), "gpu1:8000"),
        (("routes", 0, "resume"), "maybe"),
        (("routes", 0, "to"), []),
        (("clients", "web", "quota", "cost_per_day"), "a lot"),
    ],
)
def test_both_refuse_a_wrong_value(load, path, value):
    wrong = changed(yaml.safe_load(EVERY_KEY), path, value)
    assert not VALIDATOR.is_valid(wrong) and not loads(load, wrong)
