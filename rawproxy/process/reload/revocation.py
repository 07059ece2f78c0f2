"""Revokes a token whose file was deleted or emptied, even while some other fault makes every reload fail."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from rawproxy.config.schema import Client, Config


def missing_token_files(config: Config) -> set[Path]:
    """Returns the token files that are now missing or empty. It reads the disk, so call it off the loop."""
    return set(filter(_is_gone, config.token_files.keys() - config.revoked_files))


def _is_gone(path: Path) -> bool:
    try:
        return not path.exists() or (path.is_file() and not path.read_bytes().strip())
    except OSError:
        return False  # A file that we cannot read just now may still hold the token.


def revoke(config: Config, files: Collection[Path]) -> Config:
    """Returns the config without the tokens, or hashes of tokens, that these files held."""
    revoked = {config.token_files[path] for path in files if path in config.token_files}
    revoked_hashes = {secret.lower() for secret in revoked}

    def without_revoked(client: Client) -> Client:
        tokens = tuple(token for token in client.tokens if token not in revoked)
        hashes = tuple(digest for digest in client.token_hashes if digest not in revoked_hashes)
        return replace(client, tokens=tokens, token_hashes=hashes)

    clients = {name: without_revoked(client) for name, client in config.clients.items()}
    return replace(config, clients=clients, revoked_files=config.revoked_files.union(files))
