"""A name that the last release showed to its users is still there, unless the upgrade steps say that it has gone."""

import json
import re

from tests.support.process import ROOT


def keys_of(schema_file):
    keys = set()

    def note_keys(schema):
        keys.update(schema.get("properties", ()))
        keys.update(value for value in schema.get("enum", ()) if isinstance(value, str))
        return schema

    json.loads(schema_file.read_bytes(), object_hook=note_keys)
    return keys


def names_in_manual(folder):
    """The endpoints, headers, variables, metrics and error codes that the pages for users show."""
    pages = [page for page in folder.glob("docs/*.md") if page.stem not in ("architecture", "performance")]
    manual = "".join(page.read_text("utf-8") for page in [folder / "README.md", *pages])
    code = " ".join(re.findall(r"(?s)```.*?```|`.*?`", manual))
    return set(re.findall(r"/v1(?:beta)?/[a-z_/]*[a-z]|\bX-[\w-]+|\brawproxy_\w+|\b[A-Z]+(?:_[A-Z]+)+\b", code))


def test_every_config_key_and_choice_is_still_there(releases):
    old = keys_of(releases["0.2"].folder / "config.schema.json")
    assert len(old) > 100
    assert old - keys_of(ROOT / "config.schema.json") == set()


def test_the_manual_still_explains_every_name(releases):
    old = names_in_manual(releases["0.2"].folder)
    assert len(old) > 50
    assert old - names_in_manual(ROOT) == set()
