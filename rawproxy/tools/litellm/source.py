"""Reads a LiteLLM config, and keeps track of which settings were used, so that the rest can be reported."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import yaml

from rawproxy.tools.litellm.environment import Environment

T = TypeVar("T")

FACTS = yaml.safe_load(Path(__file__).with_name("facts.yaml").read_bytes())
MAX_VALUES = 500_000  # The most values that a file may hold, counted with YAML's aliases expanded.

_REFERENCE = re.compile(r"os\.environ/([A-Za-z_]\w*)", re.ASCII)
_NO_VARIABLE = re.compile(r"\$\{(?![A-Za-z_]\w*(?::-[^{}]*)?\})", re.ASCII)


class CannotImport(Exception):
    """The file, or one deployment in it, cannot be carried over."""


def read_config(path: Path) -> dict[Any, Any]:
    """Reads a config and the files that it includes, whose lists add to its own."""
    document = _read_file(path)
    included = document.pop("include", None) or []
    for name in included if isinstance(included, list) else [included]:
        for key, value in _read_file(path.parent / str(name)).items():
            adds = isinstance(value, list) and isinstance(document.get(key), list)
            document[key] = document[key] + value if adds else value
    return document


def _read_file(path: Path) -> dict[Any, Any]:
    try:
        document = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise CannotImport(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # We report only the line's number. The error's own text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise CannotImport(f"{path}{f':{mark.line + 1}' if mark else ''}: this is not valid YAML") from None
    if not isinstance(document, dict):
        raise CannotImport(f"{path}: this is not a LiteLLM config, which is a mapping with a `model_list`")
    waiting: list[Any] = [document]
    for value in waiting:
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(waiting) > MAX_VALUES:
            raise CannotImport(f"{path}: this holds over {MAX_VALUES} values, or an alias that holds itself")
    return document


@dataclass(slots=True)
class Reading:
    """The state that the sections of one config share: the environment, and the notes for the operator."""

    environment: Environment
    # The key is a setting's place and a note's text. The value lists the models that the note is about.
    notes: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    sections: list["Section"] = field(default_factory=list)

    def note(self, place: str, text: str, model: str = "") -> None:
        """Records something to tell the operator. The text must not hold a setting's value, which may be a secret."""
        models = self.notes.setdefault((place, text), [])
        if model and model not in models:
            models.append(model)

    def note_leftovers(self) -> None:
        for section in self.sections:
            for name in section.left:
                reasons = FACTS["reasons"].items()
                fitting = (why for names, why in reasons if any(fnmatchcase(name, each) for each in names.split()))
                section.note(name, next(fitting))

    def in_our_words(self, value: Any) -> Any:
        """Rewrites each `os.environ/NAME` as `${NAME}`. An existing `${NAME}` is kept: it was meant for envsubst."""
        if isinstance(value, dict):
            return {str(key): self.in_our_words(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.in_our_words(each) for each in value]
        if not isinstance(value, str):
            return value
        if reference := _REFERENCE.fullmatch(value.strip()):
            value = self.environment.as_written(reference[1]) or value
        reference = _REFERENCE.fullmatch(value.strip())
        return f"${{{reference[1]}}}" if reference else _NO_VARIABLE.sub("$${", value)

    def variable(self, name: str) -> str:
        """Returns a reference to a variable, or its value if `environment_variables` has one."""
        text: str = self.in_our_words(f"os.environ/{name}")
        return text

    def secret_from(self, names: Iterable[str]) -> str | None:
        """Returns a reference to the first of these variables that is set, so that its value is not in the config."""
        name = self.environment.first_set(names)
        return name and self.variable(name)


class Section:
    """One mapping of the config, from which settings are taken as they are carried over.

    What is left at the end is reported. A value of the wrong kind is not taken, and so is reported too.
    """

    def __init__(self, members: dict[Any, Any], place: str, reading: Reading, model: str = "") -> None:
        self.left = {str(name): value for name, value in members.items() if value is not None}
        self.place = place
        self.reading = reading
        self.model = model  # The name of the deployment that this section is part of.
        self._inherited: dict[str, str | None] = {}
        reading.sections.append(self)

    def note(self, name: str, text: str) -> None:
        self.reading.note(f"{self.place}.{name}".strip("."), text, self.model)

    def take(self, name: str, kind: type[T]) -> T | None:
        if not isinstance(self.left.get(name), kind):
            return None
        value: T = self.reading.in_our_words(self.left.pop(name))
        return value

    def text(self, *names: str) -> str | None:
        """Takes a setting as text, under the first of its spellings that is present."""
        for name in names:
            if type(self.left.get(name)) in (str, int, float):
                return self.reading.in_our_words(str(self.left.pop(name))).strip() or None
        return None

    def from_variables(self, setting: str, names: Iterable[str]) -> str | None:
        """Returns the value of the first of these variables that is set, or None.

        Addresses and regions are copied into the config, and not written as `${NAME}`. Otherwise, if the variable went
        missing later, prompts would be sent to the default address.
        """
        name = self.reading.environment.first_set(names)
        if name is None:
            return None
        if name in self.reading.environment.written:
            return self.reading.variable(name)
        self.note(setting, f"taken from the variable {name} as it is now")
        return os.environ[name].strip().replace("${", "$${")

    def inherited(self, name: str) -> str | None:
        """Reads a default that every deployment inherits. Unlike `text`, this can be called again for a name."""
        if name not in self._inherited:
            self._inherited[name] = self.text(name)
        return self._inherited[name]

    def number(self, name: str, least: float = 0, most: float = 10**9) -> float | None:
        try:
            number = float(self.left.get(name, math.nan))
        except (TypeError, ValueError, OverflowError):
            return None
        if not least <= number <= most:
            return None
        del self.left[name]
        return int(number) if number.is_integer() else number

    def section(self, name: str) -> "Section":
        members = self.left.pop(name) if isinstance(self.left.get(name), dict) else {}
        return Section(members, f"{self.place}.{name}".strip("."), self.reading, self.model)

    def sections(self, name: str) -> Iterator["Section"]:
        """Takes a list, and gives each mapping in it as a section."""
        for item in self.left.pop(name) if isinstance(self.left.get(name), list) else ():
            if isinstance(item, dict):
                yield Section(item, name, self.reading)
            else:
                self.note(name, "an item that is not a mapping is left out")
