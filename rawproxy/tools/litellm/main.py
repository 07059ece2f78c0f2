"""Reads a LiteLLM config, and prints ours with a comment for each thing that was not carried over."""

import io
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rawproxy.llm.request import Json, present
from rawproxy.tools.litellm.deployments import VARIABLE, Deployment, read_deployment, read_limits
from rawproxy.tools.litellm.environment import Environment
from rawproxy.tools.litellm.routes import Routes
from rawproxy.tools.litellm.source import CannotImport, Reading, Section, read_config

LITELLM_PORT = 4000
BAD_FILE = 2
COMMENT_WIDTH = 118

_EXTRAS = {"bedrock": "aws", "vertex": "google", "azure": "azure"}
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SECRET_NAME = re.compile(r"key|secret|pass|signature|credential|auth|cookie|(?<!first_)token(?!s)", re.IGNORECASE)


def run(path: Path) -> int:
    try:
        config, reading = convert(read_config(path))
    except CannotImport as error:
        print(error, file=sys.stderr)
        return BAD_FILE
    if not config["routes"]:
        for line in f"{path}: there is no deployment in `model_list` that can be carried over", *_notes(reading):
            print(_printable(line), file=sys.stderr)
        return BAD_FILE
    warnings = [
        f"WARNING: {place} may hold a secret in plain text; use ${{NAME}} instead" for place in _secrets(config)
    ]
    body = _as_yaml(config)
    comments = ["Imported from a LiteLLM config.", *_needs(config, body), *warnings]
    if unset := [name for name in reading.environment.unset if f"${{{name}}}" not in body]:
        advice = f"LiteLLM also reads {', '.join(unset)}. If its environment has any of them, set it and import again."
        comments += textwrap.wrap(advice, COMMENT_WIDTH)
    if reading.notes:
        comments += ["", "Not carried over, or not exactly:", *_notes(reading)]
        warnings.append(f"Not carried over, or not exactly: {len(reading.notes)}, listed in the comments")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A config is read as UTF-8, whatever the locale is.
    print(*(f"# {_printable(line)}".rstrip() for line in comments), "", body, sep="\n", end="")
    for warning in warnings:
        print(_printable(warning), file=sys.stderr)
    return 0


def convert(document: dict[Any, Any]) -> tuple[Json, Reading]:
    has_variables = isinstance(document.get("environment_variables"), dict)
    environment = Environment(document.pop("environment_variables") if has_variables else {})
    root = Section(document, "", Reading(environment))
    shared, router, general = map(root.section, ("litellm_settings", "router_settings", "general_settings"))
    defaults = read_limits(shared) | read_limits(router)
    routes = Routes(_deployments(root, shared), [router, shared, general], defaults.get("retries"))
    built = routes.build()
    config = present(
        listen=f"127.0.0.1:{int(general.number('port', 1, 65535) or LITELLM_PORT)}",
        defaults=defaults or None,
        clients=_clients(general),
        providers=routes.providers.by_name,
        routes=built,
    )
    for name in environment.written:
        if name not in environment.used:
            root.note(f"environment_variables.{name}", "nothing here reads it; if a library needs it, set it yourself")
    root.reading.note_leftovers()
    return config, root.reading


def _clients(general: Section) -> Json | None:
    """Returns our `clients`. It has one client, for the master key, since LiteLLM's file lists no others."""
    token = general.text("master_key") or general.reading.secret_from(["LITELLM_MASTER_KEY"])
    if not token:
        return None
    if not re.fullmatch("[!-~]+", token):
        general.note("master_key", "it is not one word of ASCII, so the variable LITELLM_MASTER_KEY stands in")
        token = "${LITELLM_MASTER_KEY}"
    header = _user_header(general)
    return {"master": present(token=token, users=header and {"header": header})}


def _user_header(general: Section) -> str | None:
    """Finds the header that names the person behind a request, in LiteLLM's order of preference."""
    mappings = general.take("user_header_mappings", list) or [general.take("user_header_mappings", dict)]
    by_role: dict[str, list[Any]] = {"customer": [], "internal_user": []}
    for mapping in mappings:
        if isinstance(mapping, dict):
            by_role.setdefault(str(mapping.get("litellm_user_role")).lower(), []).append(mapping.get("header_name"))
    written = [*by_role["customer"], general.text("user_header_name"), *by_role["internal_user"]]
    headers = list(dict.fromkeys(str(name).strip() for name in written if name))
    usable = next((name for name in headers if _HEADER_NAME.fullmatch(name)), None)
    if any(name != usable for name in headers):
        general.note("user_header_mappings", "a client names its users in one header, so the others are left out")
    return usable


def _deployments(root: Section, shared: Section) -> list[Deployment]:
    credentials = {
        entry.text("credential_name") or "": entry.take("credential_values", dict) or {}
        for entry in root.sections("credential_list")
    }
    deployments = []
    for entry in root.sections("model_list"):
        sections_before = len(root.reading.sections)
        try:
            deployments.append(read_deployment(entry, shared, credentials))
        except CannotImport as error:
            # We forget the deployment's sections, so that it gets one note and not one for each unread setting.
            del root.reading.sections[sections_before:]
            entry.note("", f"a deployment is left out: {error}")
    return deployments


def _needs(config: Json, body: str) -> Iterator[str]:
    yield "It listens on this machine only. For others, listen on 0.0.0.0, with `clients`."
    if names := sorted({name for name, default in VARIABLE.findall(body) if not default}):
        yield f"Set these variables before `rawproxy check`: {', '.join(names)}"
    keyless = [each for each in config["providers"].values() if "keys" not in each]
    extras = {_EXTRAS[each["vendor"]] for each in keyless if each.get("vendor") in _EXTRAS}
    models = [model for each in config["providers"].values() for model in each.get("models", {}).values()]
    if any("like" in model.get("price", {}) for model in models):
        extras.add("prices")
    if extras:
        yield f"It needs extras. In the clone, run: pip install '.[{','.join(sorted(extras))}]'"


def _notes(reading: Reading) -> Iterator[str]:
    for (place, text), models in reading.notes.items():
        named = f" ({', '.join(models)})" if models else ""
        yield f"- {place}{named}: {text}"


def _secrets(value: Any, place: str = "", suspect: bool = False) -> Iterator[str]:
    """Yields the name of each setting whose literal text may be a secret, as any header or URL's query may."""
    if isinstance(value, dict):
        for name, each in value.items():
            is_setting = place not in ("providers", "clients") and not place.endswith(".models")
            named = is_setting and (name == "headers" or (name != "auth" and bool(_SECRET_NAME.search(name))))
            yield from _secrets(each, f"{place}.{name}".strip("."), suspect or named)
    elif isinstance(value, list):
        yield from dict.fromkeys(found for each in value for found in _secrets(each, place, suspect))
    elif isinstance(value, str | int):
        literal = VARIABLE.sub(lambda use: use[2] or "", str(value)).removeprefix("Bearer").strip()
        if (suspect and literal) or (place.endswith("base_url") and "?" in literal):
            yield place


def _as_yaml(config: Json) -> str:
    """Writes the config with one line for each provider, client and route."""

    def line(value: Any) -> str:
        return yaml.safe_dump(
            [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=sys.maxsize
        ).strip()[1:-1]

    lines = []
    for name, section in config.items():
        if isinstance(section, dict):
            lines += ["", f"{name}:", *(f"  {line(key)}: {line(value)}" for key, value in section.items())]
        elif isinstance(section, list):
            lines += ["", f"{name}:", *(f"  - {line(item)}" for item in section)]
        else:
            lines.append(f"{name}: {line(section)}")
    return "\n".join(lines) + "\n"


def _printable(text: str) -> str:
    """Replaces control characters, since a line break in a name would end its comment."""
    return "".join(char if char.isprintable() else "?" for char in text)
