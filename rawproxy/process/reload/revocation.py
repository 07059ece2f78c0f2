"""Deleting a token's file revokes it even while reloads are refused, since access must not wait on another fault."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from rawproxy.config.schema import Config


def gone(config: Config) -> set[Path]:
    """The files of the tokens in force that are now missing or empty. It reads the disk, so keep it off the loop."""
    return set(filter(_is_gone, config.token_files.keys() - config.revoked_files))


def _is_gone(path: Path) -> bool:
    try:
        return not path.exists() or (path.is_file() and not path.read_bytes().strip())
    except OSError:
        return False  # it may be there


def revoke(config: Config, files: Collection[Path]) -> Config:
    tokens = {config.token_files.get(path) for path in files}
    clients = {
        name: replace(client, tokens=tuple(token for token in client.tokens if token not in tokens))
        for name, client in config.clients.items()
    }
    return replace(config, clients=clients, revoked_files=config.revoked_files.union(files))
