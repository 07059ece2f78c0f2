"""`rawproxy token NAME`: makes a client's token, and shows the config lines that hold only its hash."""

import re
import secrets
import sys

import yaml

from rawproxy.config.tokens import hash_of
from rawproxy.credentials.redactor import TOKEN_PREFIX

RANDOM_BYTES = 24  # Nobody can guess 192 bits, so a plain hash of the token is safe to store.


def run(name: str) -> int:
    """Prints the token alone on standard output, so that it can be piped into a file or a secret store."""
    if not name.strip() or not name.isprintable():
        print("rawproxy token: NAME must be the client's name, on one line, such as webui", file=sys.stderr)
        return 2
    token = TOKEN_PREFIX + secrets.token_hex(RANDOM_BYTES)
    print(token, flush=True)
    lines = (
        "# Give the token to the client: it cannot be shown again.",
        "# Add this entry to your config. If that has a `clients:` line already, do not repeat it.",
        "clients:",
        f"  {_as_yaml(name.strip())}:",
        f'    token: {{sha256: "{hash_of(token)}"}}',
    )
    print(*lines, sep="\n", file=sys.stderr)
    return 0


def _as_yaml(name: str) -> str:
    if re.fullmatch(r"\w[\w.@-]*", name):
        return name
    return yaml.safe_dump(name, default_style='"', allow_unicode=True, width=sys.maxsize).strip()
