"""Which settings a config file writes out, and where it ends. A reload compares two of these."""

from collections.abc import Iterator

from rawproxy.config.node import Node
from rawproxy.config.schema import Outline

_NAMED_SECTIONS = ("clients", "providers")
_FORMS_OF_A_SECRET = ("token", "keys")  # Going from `{file: ...}` to `{sha256: ...}` removes no setting.


def read_outline(sections: dict[str, Node], inode: int) -> Outline:
    """`sections` are the file's top-level settings, in the order in which they are written."""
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
    """Returns the last section, and its last entry, as far as further lines could still belong to them."""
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
