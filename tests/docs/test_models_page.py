"""The manual's page on fitting requests agrees with the shipped traits and with the code."""

import re

from rawproxy.config.models import model_table
from tests.config.vendor_page import PRESETS
from tests.support.manual import ROOT

PAGE = (ROOT / "docs/models.md").read_text("utf-8")


def continuation(vendor, model):
    return model_table("openai", vendor, {}, {}).traits(model).continuation


def test_it_lists_the_vendors_that_can_resume():
    table = PAGE.partition("## Which vendors can resume")[2].partition("\n## ")[0]
    able = {vendor: way for vendor in PRESETS.vendors if (way := continuation(vendor, "any-model"))}
    assert dict(re.findall(r"(?m)^\| `(\w+)` \| `(\w+)` \|", table)) == able
    models = "claude-3-7-sonnet", "claude-sonnet-4-5", "claude-sonnet-4-6", "gpt-5.6-sol", "gemini-3.5-flash"
    assert [continuation("", model) for model in models] == ["prefill", "prefill", None, None, None]


def test_it_explains_every_adaptation_that_the_code_names():
    # What `flaws.py` corrects is reported under the one name `plain_form`.
    paths = [path for path in (ROOT / "rawproxy/llm").rglob("*.py") if path.name != "flaws.py"]
    source = "".join(path.read_text("utf-8") for path in paths)
    names = set(re.findall(r'(?:\.note|_note_repair|\.instruct|adapted\.append)\((?:.*, )?"(\w+)"\)', source))
    assert len(names) > 30
    assert names - set(re.findall(r"`(\w+)`", PAGE.partition("## The names in `adapted`")[2])) == set()
