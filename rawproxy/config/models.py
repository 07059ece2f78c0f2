"""Reads models' traits: those that ship in models.yaml, and a provider's own `models`."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rawproxy.config import values
from rawproxy.config.document import shipped_file
from rawproxy.config.node import Node
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.traits import EFFORTS, SCHEMA_RULES, TURN_RULES, Entry, ModelTable, Traits

# These fields carry a request's meaning, so a trait such as `refuses` may not name them.
_CONTENT = ("model", "messages", "input", "instructions", "system", "contents", "tools", "tool_choice", "stream")
_NINE_CHARACTERS = "[A-Za-z0-9]{9}"


def regex(node: Node) -> str:
    try:
        return re.compile(node.text()).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise node.must_be(f"a regular expression ({getattr(error, 'msg', 'too large')})") from None


def _word(*choices: str) -> Callable[[Node], str]:
    return lambda node: node.word(choices)


def _words(choices: Collection[str]) -> Callable[[Node], tuple[str, ...]]:
    return lambda node: tuple(item.word(choices) for item in node.items())


def _names(node: Node) -> tuple[str, ...]:
    return tuple(map(values.name_in_list, node.items()))


def _optional_fields(node: Node) -> tuple[str, ...]:
    names = tuple(name.lower() for name in _names(node))
    if any(name in _CONTENT or not (name.isascii() and name.isidentifier()) for name in names):
        raise node.must_be("names of optional fields, such as temperature")
    return names


def _temperature(node: Node) -> float:
    if not re.fullmatch(r"[0-9]{1,2}(?:\.[0-9]{1,6})?", node.text()):
        raise node.must_be("a number, such as 1 or 1.5")
    return float(node.text())


_SWITCHES = [name for name, kind in Traits.__annotations__.items() if kind in (bool, bool | None)]
_READERS: dict[str, Callable[[Node], Any]] = {
    **dict.fromkeys(("max_output", "max_budget", "max_stops", "max_inputs"), partial(values.integer, most=10**9)),
    **dict.fromkeys(("min_output", "min_budget"), partial(values.integer, least=0, most=10**9)),
    **dict.fromkeys(("refuses", "refuses_while_reasoning"), _optional_fields),
    "extra_members": _names,
    **dict.fromkeys(("tool_keywords", "strict_keywords", "betas"), _names),
    **dict.fromkeys(("tool_name", "call_id"), regex),
    **dict.fromkeys(("prefers", "prefers_for_tools"), _word(*DIALECTS)),
    **dict.fromkeys(_SWITCHES, values.boolean),
    "maker": _word("anthropic", "openai", "google", "amazon"),
    "dialects": _words(DIALECTS),
    "max_temperature": _temperature,
    "reasoning": _word("none", "effort", "adaptive", "budget", "switch"),
    "efforts": _words(EFFORTS),
    "reasoning_switch": _word("thinking", "enable_thinking", "reasoning_effort"),
    "streaming": _word("always", "never"),
    "plain_form": _words(("history", "schemas")),
    "reasoning_content": _word("omit", "send", "require"),
    "forced_tool": _word("always", "without_reasoning", "never"),
    "server_tools": _words(("web_search", "web_fetch", "code_execution", "tool_search")),
    "json_output": _word("schema", "object", "without_tools", "none"),
    "schemas": _words(SCHEMA_RULES),
    "turns": _words(TURN_RULES),
    "media": _words(("image", "document", "audio", "video")),
    "extra_parts": _words(("audio_url", "video_url", "document_url", "file_url")),
    "continuation": _word("prefill", "prefix", "partial", "continue_final_message"),
}
_BESIDE_TRAITS = ("price", "rate")
# These traits may be written directly on a provider, and then apply to all its models.
PROVIDER_TRAITS = ("max_completion_tokens", "short_tool_ids", "reasoning_content")


def read_traits(node: Node, beside: Collection[str] = ()) -> dict[str, Any]:
    """Reads a model's traits. A trait that is written with no value is reset to its default.

    `beside` names other settings that may stand among the traits.
    """
    return {
        name: getattr(Traits(), name) if value.value is None else _READERS[name](value)
        for name, value in node.fields([*_READERS, *beside]).items()
        if name in _READERS
    }


def _by_pattern(node: Node) -> Iterator[tuple[str, Node]]:
    for written, entry in node.entries().items():
        patterns = [pattern.strip().lower() for pattern in written.split("|")]
        if not all(patterns) or "," in written:
            raise entry.error('a model\'s pattern is a name, with `*` for any run; write several as "a | b"')
        if written.lower() in (*_READERS, *_BESIDE_TRAITS) and not entry.is_mapping:
            raise entry.error(f'`{written}` belongs under a model\'s pattern; write "*": {{{written}: ...}} for all')
        yield from ((pattern, entry) for pattern in patterns)


def _entries(node: Node) -> list[Entry]:
    return [(pattern, read_traits(entry, beside=_BESIDE_TRAITS)) for pattern, entry in _by_pattern(node)]


def written_prices(provider: Mapping[str, Node]) -> Iterator[tuple[str, Node]]:
    for pattern, entry in _by_pattern(provider["models"]) if "models" in provider else ():
        if price := entry.fields([*_READERS, *_BESIDE_TRAITS]).get("price"):
            yield pattern, price


def written_rates(provider: Mapping[str, Node]) -> Iterator[tuple[str, str, Node]]:
    """Yields the pattern, the entry's name and the `rate` for each model pattern that has a rate.

    An entry's name may list several patterns, as in "a | b".
    """
    for written, entry in provider["models"].entries().items() if "models" in provider else ():
        if rate := entry.fields([*_READERS, *_BESIDE_TRAITS]).get("rate"):
            yield from ((pattern.strip().lower(), written, rate) for pattern in written.split("|"))


@dataclass(frozen=True, slots=True)
class _Shipped:
    forms: dict[str, list[Entry]]
    models: list[Entry]
    vendors: dict[str, list[Entry]]


@cache
def _shipped() -> _Shipped:
    forms, models, vendors = shipped_file("models.yaml").entries().values()
    return _Shipped(
        {form: _entries(node) for form, node in forms.entries().items()},
        _entries(models),
        {vendor: _entries(node) for vendor, node in vendors.entries().items()},
    )


def _of_all_models(provider: Mapping[str, Node]) -> Entry:
    """Returns the traits that are written as settings of the provider, and so apply to all its models."""
    traits = {name: _READERS[name](provider[name]) for name in PROVIDER_TRAITS if name in provider and name in _READERS}
    if "short_tool_ids" in provider:
        traits["call_id"] = _NINE_CHARACTERS if values.boolean(provider["short_tool_ids"]) else None
    return "*", traits


def model_table(dialect: str, vendor: str, preset: Mapping[str, Node], own: Mapping[str, Node]) -> ModelTable:
    """Layers the operator's traits over the shipped ones.

    Among the operator's patterns the most specific wins, whatever the order in which they are written.
    """
    shipped = _shipped()
    written = _entries(own["models"]) if "models" in own else []
    entries = (
        *shipped.forms.get(DIALECTS[dialect].form, ()),
        *shipped.models,
        _of_all_models(preset),
        *shipped.vendors.get(vendor, ()),
        _of_all_models(own),
        *sorted(written, key=lambda entry: ("*" not in entry[0], len(entry[0].replace("*", "")))),
    )
    return ModelTable(entries)
