"""Records which settings a config file has and where it ends, so that a reload can detect a half-written file."""

from collections.abc import Iterator

from rawproxy.config.node import Node
from rawproxy.config.schema import Outline

_NAMED_SECTIONS = ("clients", "providers")
# What is nested under these settings is not recorded, so that changing `{file: ...}` to `{sha256: ...}` does not look
# like the loss of a setting.
_FORMS_OF_A_SECRET = ("token", "keys")


def read_outline(sections: dict[str, Node], inode: int) -> Outline:
    """Returns the file's outline. `sections` are its top-level settings, in the order in which they are written."""
    settings = {
        (section, name): frozenset(_setting_names(entry))
        for section in _NAMED_SECTIONS
        if section in sections
        for name, entry in sections[section].entries().items()
    }
    return Outline(inode, settings, _open_end(sections))


def _setting_names(node: Node) -> Iterator[str]:
    """Yields the name of each setting under the node, and of each nested one, such as `quota.streams`."""
    for written, child in node.entries().items() if node.is_mapping else ():
        name = written.lower()
        yield name
        if name not in _FORMS_OF_A_SECRET:
            yield from (f"{name}.{nested}" for nested in _setting_names(child))


def _open_end(sections: dict[str, Node]) -> tuple[str, ...]:
    """Returns the names of the last section and of its last entry, which lines added to the file would extend.

    A section or entry that is closed by a bracket cannot be extended, and is left out.
    """
    if not sections:
        return ()
    section, node = next(reversed(sections.items()))
    if node.bracketed:
        return ()
    if node.is_mapping and node.entries():
        name, entry = next(reversed(node.entries().items()))
        if not entry.bracketed:
            return section, name
    return (section,)
