"""Readers of the tunable numbers: the settings that routes, providers and `defaults` share, and `limits`."""

from collections.abc import Callable, Mapping
from dataclasses import fields as fields_of
from dataclasses import replace
from functools import partial
from typing import Any

from rawproxy.config import values
from rawproxy.config.node import Node
from rawproxy.config.schema import MIB, Flush, Limits, Responses, Settings, Timeouts
from rawproxy.config.values import GIB

SETTING_KEYS = ("timeouts", "flush", "retries", "retry_first", "heartbeat", "adapt", "cache")
MAX_KEEP_S = 365 * values.DAY

# The settings that one part of the file gives, in a flat dict. A nested setting is keyed by its last name, such as
# `idle` for `timeouts.idle`. This works because no two groups share a name.
Overrides = dict[str, Any]
Readers = Mapping[str, Callable[[Node], Any]]

_TIMEOUTS: Readers = {field.name: values.duration for field in fields_of(Timeouts)} | {
    "queue": lambda node: 0 if values.is_off(node) else values.duration(node, least=0)
}
_FLUSH: Readers = {
    "mode": lambda node: "off" if values.is_off(node) else node.word(("coalesce", "smooth", "off")),
    "max_chars": partial(values.integer, most=1_000_000),
    "max_wait": partial(values.duration, most=10),
    "max_lag": partial(values.duration, most=60),
    "tick": lambda node: node.word(("auto", "always", "never")),
}
_OTHERS: Readers = {
    "retries": partial(values.integer, least=0, most=20),
    "retry_first": partial(values.integer, least=0, most=20),
    "heartbeat": lambda node: None if values.is_off(node) else values.duration(node),
    "adapt": values.boolean,
    "cache": values.boolean,
}
_LIMITS: Readers = {
    "head": partial(values.size, least=256, most=16 * MIB),
    "body": partial(values.size, least=100, most=4 * GIB),
    "bodies": partial(values.size, least=100, most=1024 * GIB),
    "responses": partial(values.size, least=1024, most=1024 * GIB),
    "event": partial(values.size, least=100, most=4 * GIB),
    "connections": partial(values.integer, most=10_000_000),
    "head_timeout": values.duration,
    "send_timeout": values.duration,
}


def read_group(node: Node, readers: Readers) -> dict[str, Any]:
    return {name: readers[name](value) for name, value in node.fields(readers).items()}


def read_overrides(fields: Mapping[str, Node]) -> Overrides:
    found = {name: read(fields[name]) for name, read in _OTHERS.items() if name in fields}
    if timeouts := fields.get("timeouts"):
        found |= read_group(timeouts, _TIMEOUTS)
    if flush := fields.get("flush"):
        found |= {"mode": _FLUSH["mode"](flush)} if isinstance(flush.value, str) else read_group(flush, _FLUSH)
    return found


def settings_from(overrides: Overrides) -> Settings:
    """Returns the built-in settings with the overrides applied."""

    def among(readers: Readers) -> Overrides:
        return {name: value for name, value in overrides.items() if name in readers}

    return Settings(Timeouts(**among(_TIMEOUTS)), Flush(**among(_FLUSH)), **among(_OTHERS))


def read_responses(node: Node) -> Responses:
    readers: Readers = {
        "keep": lambda keep: None if values.is_off(keep) else values.duration(keep, most=MAX_KEEP_S),
        "shared": values.boolean,
    }
    return Responses(**read_group(node, readers))


def read_limits(node: Node) -> Limits:
    written = read_group(node, _LIMITS)
    limits = Limits(**written)
    if limits.body <= limits.bodies:
        return limits
    # `body` may not exceed `bodies`. If only one of the two was written, the other is moved to match it.
    if "bodies" not in written:
        return replace(limits, bodies=limits.body)
    if "body" not in written:
        return replace(limits, body=limits.bodies)
    raise node.error("`bodies` bounds all request bodies together, so it cannot be less than `body`; raise it")
