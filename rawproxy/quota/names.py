"""The names under which activity is counted: those of clients, of their users, and of vendors' rates."""

import hashlib

REQUESTS = "requests"
TOKENS = "tokens"
COST = "cost"

Key = tuple[str, str]  # A name, and one of the units above.

# Joins the parts of a name. No client's or user's name holds a newline, so a joined name is never taken for one.
SEPARATOR = "\n"


def user_name(client: str, user: str) -> str:
    return client + SEPARATOR + user


def rate_name(provider: str, key: str, rate: str) -> str:
    """Returns the name under which one key's use of a rate is counted. It goes to the store, so the key is hashed."""
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    return f"{SEPARATOR}rate {provider} {digest} {rate}"


def is_rate(name: str) -> bool:
    return name.startswith(SEPARATOR)


def is_client(name: str) -> bool:
    return SEPARATOR not in name


def is_user(name: str) -> bool:
    return name.find(SEPARATOR) > 0
