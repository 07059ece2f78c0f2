"""Every recorded request, translated for each other dialect, and put to that dialect's strict mock."""

import base64
import json
import re
from collections import Counter

import pytest

from rawproxy.llm.errors.failure import Refused
from rawproxy.routing.repairs import PLAIN_FORM
from tests.llm.adapt.worn import WAYS_IN, profile_of
from tests.llm.drive import outbound
from tests.support import recorded
from tests.support.strict import refusal

TARGETS = [
    ("openai", "openai", "gpt-4.1"),
    ("openai", "deepseek", "deepseek-v4-pro"),
    ("responses", "openai", "gpt-5.6-sol"),
    ("anthropic", "anthropic", "claude-opus-5"),
    ("anthropic", "anthropic", "claude-haiku-4-5"),
    ("gemini", "gemini", "gemini-3.5-flash"),
]
# Our own refusals, by their words. The first three are of what the target could not have, and do not count.
REASONS = {
    "stored state": r"only the vendor that made|^background:|stored at Google",
    "medium": r"cannot take \w+ input|cannot carry this|^(audio|modalities):|responseModalities|speechConfig",
    "server tool": r"cannot run the server tool|^mcp_servers:",
    "logprobs": r"cannot give logprobs",
    "a file of no stated type": r"file_url.url: must be",
    "several answers": r"^n:|candidateCount",
}
EXCUSED = ("stored state", "medium", "server tool")
# The members whose strings are a conversation's content.
HISTORY = (
    "system",
    "instructions",
    "systemInstruction",
    "system_instruction",
    "messages",
    "input",
    "contents",
    "tools",
)
TEXTS = {"text", "content", "output", "instructions", "system", "input", "description", "stdout", "code", "result"}
MEDIA = {"data", "url", "file_data", "image_url", "file_url", "fileUri", "file_uri"}
THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning.text", "reasoning.encrypted", "reasoning.summary")


def crossings(dialect, vendor, model):
    """Each recorded request of another dialect, with its translation or our refusal."""
    for each in recorded.requests():
        if each.dialect != dialect:
            body = json.dumps({"model": "asked"} | each.request).encode()
            try:
                yield each, outbound(WAYS_IN[each.dialect].parse(body, {}), dialect, model, vendor=vendor)
            except Refused as refused:
                yield each, refused.failure


def contents(value, name=""):
    """The texts, media and tools' names in a request. Reasoning is its own vendor's, and a schema may be reworded."""
    if isinstance(value, list):
        return [found for each in value for found in contents(each, name)]
    if isinstance(value, str):
        return [value] if name in TEXTS | MEDIA else []
    if not isinstance(value, dict) or value.get("type") in THOUGHTS or value.get("thought"):
        return []
    if re.search("schema|parameters|citations|annotations", name, re.I) or str(value.get("type")).startswith(
        "tool_search_tool_"
    ):
        return []
    return [found for key, each in value.items() for found in contents(each, key)]


def strings(value):
    """Every string in a body, those inside JSON that is itself a string included."""
    if isinstance(value, dict | list):
        return [found for each in (value.values() if isinstance(value, dict) else value) for found in strings(each)]
    if not isinstance(value, str):
        return []
    try:
        return [value, *strings(json.loads(value[value.index("{") : value.rindex("}") + 1]))]
    except ValueError:
        return [value]


def forms(content):
    """The ways in which it may have crossed: a data URL as bare base64, and a text file as its text."""
    data = content.rpartition("base64,")[2].replace("-", "+").replace("_", "/")
    yield from (content.strip(), data)
    yield (
        base64.b64decode(data + "==").decode(errors="replace")
        if re.fullmatch("[A-Za-z0-9+/=]{8,}", data) and len(data) % 4 != 1
        else content
    )


@pytest.mark.parametrize(("dialect", "vendor", "model"), TARGETS)
def test_recorded_requests_cross_whole_and_are_accepted(dialect, vendor, model):
    outcomes, faults = Counter(), []
    for source, out in crossings(dialect, vendor, model):
        if not hasattr(out, "body"):
            reason = next((name for name, words in REASONS.items() if re.search(words, out.message)), "other")
            outcomes[reason] += 1
            faults += [(source.name, out.message)] * (reason == "other")
            continue
        body = json.loads(out.body)
        if refused := refusal(dialect, model, body, vendor, {name.lower(): text for name, text in out.headers}):
            faults.append((source.name, json.dumps(refused[1])[:300]))
        outcomes["refused by the mock" if refused else "accepted"] += 1
        arrived = "\n".join(strings(body))
        for content in contents({name: source.request.get(name) for name in HISTORY}):
            is_hidden = "forbidden_tools_hidden" in out.adapted and content in strings(source.request["tools"])
            if not is_hidden and not any(form in arrived for form in forms(content)):
                faults.append((source.name, f"lost {content[:80]!r}"))
    print(dict(outcomes))  # the figures in docs/dialects.md
    assert not faults, faults
    assert outcomes["accepted"] >= 0.98 * sum(count for name, count in outcomes.items() if name not in EXCUSED)


def test_the_plain_form_of_a_recorded_request_is_accepted_and_loses_nothing():
    faults = []
    for each in recorded.requests():
        call = WAYS_IN[each.dialect].parse(json.dumps({"model": "asked"} | each.request).encode(), {})
        profiles = {each.dialect: profile_of(each.dialect, each.vendor)}
        out = call.prepare(profiles, each.model, frozenset(), False, repairs=[PLAIN_FORM])
        if not out.made_plain:
            continue
        body = json.loads(out.body)
        if refused := refusal(each.dialect, each.model, body, each.vendor, trusting=True):
            faults.append((each.name, json.dumps(refused[1])[:300]))
        arrived = "\n".join(strings(body))
        for content in contents({name: each.request.get(name) for name in HISTORY}):
            if not any(form in arrived for form in forms(content)):
                faults.append((each.name, f"lost {content[:80]!r}"))
    assert not faults, faults
