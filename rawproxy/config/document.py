"""Turns YAML text into nodes, and the YAML parser's errors into messages that say how to fix them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rawproxy.config.node import Node
from rawproxy.config.source import ConfigError, Source

# These bound the tree of nodes. A YAML alias is expanded each time it is used, so a small file could otherwise stand
# for a huge or endless tree.
MAX_NODES = 200_000
MAX_DEPTH = 32

# These tables map a pattern in the faulty line to a message that names the likely cause of the syntax error.
_BAD_COLON = {
    r"\t": "YAML does not allow a tab here; use spaces",
    r"[\u00a0\u3000\u200b\ufeff]": "the line has an unusual space; type it again with plain ones",
    r"^[^:]*：": "the colon is a full-width one; type `: `",
    r"^\s*(?:- )?\w+(?::[^\s:]|\s*=)": "write a setting as `name: value`, with a space after the colon",
}
_BAD_VALUE = {
    r"[\[{,] *(?:[\w-]+: +)?[^\s\"'\[{,]*\$\{": 'a variable inside [...] or {...} needs quotes; write "${NAME}"',
    r"(?:^|[\s\[,])\*": 'this is no known alias; a value that starts with * needs quotes, as in "*"',
    r"(?<!\")\[[0-9A-Fa-f:]*:[0-9A-Fa-f:]*\]": 'an IPv6 address needs quotes here, as in "[::1]:8080"',
    r"^---": "a config is one YAML document; remove this `---`",
    r"^\s*```": "this is Markdown's code fence, not YAML; remove it, and the closing one",
}


def read_document(path: Path, source: Source, *, optional: bool = False) -> Node:
    try:
        text = source.read(path).decode("utf-8-sig")
    except OSError as error:
        if not (optional and isinstance(error, FileNotFoundError)):
            raise source.error(f"{path}:1", f"cannot read the file: {error.strerror}; name another with -c") from None
        text = ""
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise source.error(f"{path}:{line}", "this is not UTF-8 text; save the file as UTF-8") from None
    return parse(text, str(path), source)


def parse(text: str, file: str, source: Source) -> Node:
    class Loader(yaml.SafeLoader):
        def get_event(self) -> Any:
            source.give_way()
            return super().get_event()  # type: ignore[no-untyped-call]

    try:
        root = yaml.compose(text, Loader=Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file, source) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"the control character U+{error.character:04X} is not allowed; remove it, and save the file as UTF-8"
        raise source.error(f"{file}:{line}", problem) from None
    except RecursionError:
        raise source.error(f"{file}:1", "the file is nested too deeply; check its brackets") from None
    except (ValueError, OverflowError):
        raise source.error(f"{file}:1", "a \\U escape names no character; use single quotes") from None
    if root is None:
        return Node(None, False, "", f"{file}:1", source)
    return _Converter(file, source).convert(root, "", root, 0)


def shipped_file(name: str, source: Source | None = None) -> Node:
    """Reads one of the YAML files that ship beside this module."""
    root = _compose_shipped(name)
    return _Converter(name, source or Source(Path(name), {})).convert(root, "", root, 0)


def _compose_shipped(name: str) -> Any:
    """Parses with libyaml, which is ten times as fast as PyYAML's own parser.

    Users' files are not parsed this way. libyaml words its errors differently, and cannot pause during a reload to let
    the event loop run.
    """
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    return yaml.compose(Path(__file__).with_name(name).read_bytes(), Loader=loader)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str, source: Source) -> ConfigError:
    lines = [re.sub(r"(?<![^ \t])#.*", "", line[:1000]) for line in text.splitlines()]
    marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
    # If a quote or bracket was left open, the line that opened it is a better suspect than the line where the parser
    # gave up.
    left_open = re.search("quoted|simple key|flow (?:seq|map)", error.context or "")
    suspects = marks if left_open else marks[:1]
    # The line before is checked too, since YAML reads a setting with a bad colon as plain text, and reports an error
    # only at the next setting.
    before = [number for number in range(suspects[-1]) if lines[number].strip()][-1:]
    places = [(number, causes) for number in suspects for causes in (_BAD_COLON, _BAD_VALUE)]
    for number, causes in [*places, *((number, _BAD_COLON) for number in before)]:
        for symptom, cause in causes.items():
            if re.search(symptom, lines[number]):
                return source.error(f"{file}:{number + 1}", cause)
    # Any alias or tag that PyYAML's message quotes is removed, since it may really be an unquoted API key.
    problem = re.sub(r" '[^'<\s]{3,}'", "", error.problem or "")
    fix = "check the indent, quotes and brackets"
    return source.error(f"{file}:{suspects[-1] + 1}", f"not valid YAML ({problem}); {fix}")


class _Converter:
    def __init__(self, file: str, source: Source) -> None:
        self._file = file
        self._source = source
        self._count = 0

    def convert(self, item: yaml.Node, name: str, start: yaml.Node, depth: int) -> Node:
        """Converts a YAML node. Errors will name the line of `start`, which for a setting is the line of its name."""
        node = Node(None, False, name, f"{self._file}:{start.start_mark.line + 1}", self._source)
        self._source.give_way()
        self._count += 1
        if self._count > MAX_NODES or depth > MAX_DEPTH:
            raise node.error("the file is too large or deep once its aliases are expanded; look for one inside itself")
        if not item.tag.startswith("tag:yaml.org,2002:"):
            raise node.error("YAML tags are not supported; put a value that starts with ! in quotes")
        if isinstance(item, yaml.MappingNode):
            return replace(node, value=self._mapping(item, depth + 1), bracketed=bool(item.flow_style))
        if isinstance(item, yaml.SequenceNode):
            items = [self.convert(each, name, each, depth + 1) for each in item.value]
            return replace(node, value=items, bracketed=bool(item.flow_style))
        assert isinstance(item, yaml.ScalarNode)
        if not item.style and item.value.startswith(tuple("“”‘’„")):
            raise node.error('curly quotes are not quotes in YAML; type straight ones (")')
        return node if item.tag.endswith(":null") else replace(node, value=item.value, quoted=bool(item.style))

    def _mapping(self, item: yaml.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in item.value:
            key_node = self.convert(key, "", key, depth)
            name = key.value
            if not isinstance(name, str):
                raise key_node.error("a name is expected here; put a value that starts with `{` or `[` in quotes")
            if not name.isprintable():
                raise key_node.error("a name has an unusual space or an invisible character; type the line again")
            node = self.convert(value, name, key, depth)
            if key.tag.endswith(":merge"):
                for other in node.items():
                    merged = other.entries() | merged
            elif name in own and node.value is not None:
                raise node.error(f"`{name}` is set twice (also at {own[name].place}); keep one, or join the two")
            elif name in own:
                raise node.error(f"a name is repeated (also at {own[name].place}); put a value with a comma in quotes")
            else:
                own[name] = node
        return merged | own
