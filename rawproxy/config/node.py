"""One value of a config file, which knows its line, and so can say what is wrong with it.

A scalar stays text until its setting asks for a type, so YAML's guesses (`off`, `1:30`, `010`) never apply.
No message repeats a value: any of them might be a key, written or pasted in the wrong place.
"""

import difflib
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from rawproxy.config.source import ConfigError, MissingFile, Source

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?", re.ASCII)

# Other gateways' names for our settings. A search for a similar spelling would not find these.
_KNOWN_AS = {
    "api_key": "keys",
    "apikey": "keys",
    "api_base": "base_url",
    "url": "base_url",
    "port": "listen",
    "host": "listen",
    "target": "to",
    "targets": "to",
    "upstream": "to",
    "provider": "to",
    "type": "dialect",
    "preset": "vendor",
    "key": "token",
}


@dataclass(frozen=True, slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    quoted: bool
    name: str  # The name of the setting that this value belongs to.
    place: str  # Where it is written, as FILE:LINE.
    source: Source
    bracketed: bool = False  # True if the value is written in [...] or {...}, so that no later line can add to it.

    def error(self, problem: str) -> ConfigError:
        return self.source.error(self.place, problem)

    def must_be(self, what: str) -> ConfigError:
        return self.error(f"{self.subject} must be {what}")

    def warn(self, problem: str) -> None:
        self.source.warnings.append(f"{self.place}: {problem}")

    @property
    def subject(self) -> str:
        return f"`{self.name}`" if self.name else "the file"

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    def items(self) -> "list[Node]":
        """Reads a list. A single item may be written without brackets."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def entries(self) -> "dict[str, Node]":
        """Reads a mapping whose keys are names that the user chose, and so keep their letter case."""
        self.source.give_way()
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.must_be("a mapping: `name: value` pairs, with a space after each colon and no `-` in front")
        return self.value

    def fields(self, known: Collection[str], required: Iterable[str] = ()) -> "dict[str, Node]":
        """Reads a mapping of settings, and returns them by their lower-case names. An unknown one is an error."""
        found: dict[str, Node] = {}
        for written, node in self.entries().items():
            name = written.lower()
            if name not in known:
                raise node.error(_unknown_setting(written, node, self.subject, known))
            if name in found:
                raise node.error(f"`{name}` is set twice (also at {found[name].place}); keep one")
            found[name] = replace(node, name=name)
        for name in required:
            if name not in found:
                raise self.error(f"`{name}` is missing in {self.subject}; add it")
        return found

    def unset_variables(self) -> list[str]:
        """Returns the environment variables that this value uses, and that have neither a value nor a default."""
        uses = _VARIABLE.finditer(self.value) if isinstance(self.value, str) else ()
        names = (use["name"] for use in uses if use["name"] and not use["default"])
        return [name for name in names if not self.source.environ.get(name, "").strip()]

    def raw_text(self) -> str:
        """Returns the text with its variables filled in. It may be empty."""
        if self.value is None:
            raise self.error(f"{self.subject} has no value; give it one, or remove the line")
        if not isinstance(self.value, str):
            raise self.must_be("one value, not a list or mapping; if it starts with `[` or `{`, put it in quotes")
        text = _VARIABLE.sub(self._fill, self.value)
        if re.search(r"[\0\ud800-\udfff]", text):
            raise self.must_be("valid text, with no NUL or stray bytes")
        return text

    def text(self) -> str:
        """Returns the text, trimmed. It must be one line, and not empty."""
        text = self.raw_text().strip()
        if not text:
            fix = " and ".join(self.unset_variables())
            raise self.error(f"{self.subject} is empty; " + (f"set {fix}" if fix else "give it a value"))
        if not text.isprintable():
            raise self.must_be("one line, with no control or invisible characters; type it again")
        return text

    def word(self, choices: Collection[str]) -> str:
        word = self.text().lower()
        if word not in choices:
            raise self.must_be(f"one of {', '.join(choices)}{suggest(word, choices)}")
        return word

    def path(self) -> Path:
        return self.source.folder / os.path.expanduser(self.text())

    def read(self) -> bytes:
        """Reads the file that this value names. From then on, a change to that file causes a reload."""
        try:
            return self.source.read(self.path())
        except OSError as error:
            fix = f"check the path (a relative one starts at {self.source.folder})"
            kind = MissingFile if isinstance(error, FileNotFoundError) else ConfigError
            problem = f"cannot read the file named by {self.subject}: {error.strerror}; {fix}"
            raise kind(f"{self.place}: {problem}", self.source.files) from None

    def _fill(self, use: re.Match[str]) -> str:
        if use[0] == "$${":
            return "${"
        name = use["name"]
        default = use["default"]
        if name is None:
            raise self.error("a variable is malformed; write ${NAME} or ${NAME:-default}, or $${ for a plain ${")
        value = self.source.environ.get(name)
        if default is not None:
            return value or default
        if value is None:
            raise self.error(f"the environment variable {name} is not set; set it, or write ${{{name}:-default}}")
        return value


def suggest(word: str, choices: Collection[str]) -> str:
    """Returns a 'did you mean' to end a message with, or nothing if no choice is close to the word."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower()[:100], by_lower, n=1, cutoff=0.65)
    return f"; did you mean `{by_lower[near[0]]}`?" if near else ""


def _unknown_setting(written: str, node: Node, parent: str, known: Collection[str]) -> str:
    other_name = _KNOWN_AS.get(written.lower(), "")
    fix = suggest(other_name if other_name in known else written, known)
    if node.value is None and not (fix and written.isidentifier()):
        return f"{parent} has a word with no value; put a space after each colon, and a value with a comma in quotes"
    shown = f"`{written}`" if len(written) <= 32 else "name"
    return f"unknown setting {shown} in {parent}" + (fix or f"; use one of {', '.join(known)}, or check the indent")
