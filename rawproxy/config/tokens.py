"""Reads a client's tokens, plain or hashed, and the day on which they expire."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from typing import NamedTuple

from rawproxy.config import values
from rawproxy.config.node import Node
from rawproxy.config.source import MissingFile

WARN_DAYS = 7  # We warn this many days before a token expires, to leave time for handing out a new one.


class Tokens(NamedTuple):
    plain: tuple[str, ...]
    hashes: tuple[str, ...]  # The hashes of the tokens that the config gives only as `{sha256: HEX}`.

    def all_hashes(self) -> Iterator[str]:
        yield from map(hash_of, self.plain)
        yield from self.hashes


def hash_of(token: str) -> str:
    """Returns the token's SHA-256 in lower-case hex, as `sha256sum` prints it."""
    return hashlib.sha256(token.encode()).hexdigest()


def read_tokens(node: Node, client: str) -> Tokens:
    """Reads a client's tokens, leaving out revoked ones.

    A client with none left stays in the config, since a config with no clients would let everyone in.
    """
    plain = []
    hashes = []
    for item in node.items() or [node]:
        forms = item.fields(["file", "sha256"]) if item.is_mapping else {}
        if len(forms) > 1:
            raise item.error(
                "a token is either a `file` or a `sha256`; for a hash in a file, write sha256: {file: PATH}"
            )
        if "sha256" in forms:
            hashes.append(_read_hash(forms["sha256"], client))
        else:
            plain.append(_read_secret(item, client))
    return Tokens(_distinct(plain), _distinct(hashes))


def _distinct(found: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, found)))


def _read_hash(node: Node, client: str) -> str:
    digest = _read_secret(node, client).lower()
    if digest and not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise node.must_be("the token's hash in 64 hex digits, and not the token; `rawproxy token NAME` makes both")
    if digest == hash_of(""):
        raise node.error("this is the hash of empty text, which is no token; make one with `rawproxy token NAME`")
    return digest


def _read_secret(node: Node, client: str) -> str:
    """Reads a token or its hash. Returns "" if it is revoked, which means that its file is missing or empty."""
    token = ""
    with contextlib.suppress(MissingFile):
        token = values.secret(node) if node.value != [] else ""
    origin = values.secret_origin(node)
    if token:
        if node.is_mapping:
            node.source.token_files[origin.path()] = token
        return token
    if not node.is_mapping or origin.value is None or origin.unset_variables():
        raise node.error(f"a client's token cannot be empty; set {values.how_to_fill(node)}")
    fix = f"remove it here too, or check the path (a relative one starts at {node.source.folder})"
    node.warn(f"a token of client {client} is revoked, as its file is missing or empty; {fix}")
    return ""


def read_expiry(node: Node, client: str) -> date:
    """Returns the last day on which the client's tokens work, and warns if that is near or past."""
    try:
        last_day = date.fromisoformat(node.text())
    except ValueError:
        raise node.must_be("a date, written as year, month and day, such as 2027-06-30") from None
    days_left = (last_day - datetime.now(UTC).date()).days
    if days_left < 0:
        node.warn(
            f"the token of client {client} expired on {last_day}; give it a later `expires`, or remove the client"
        )
    elif days_left <= WARN_DAYS:
        node.warn(f"the token of client {client} expires at the end of {last_day} (UTC); renew it, and move `expires`")
    return last_day
