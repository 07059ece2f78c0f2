"""The environment variables that LiteLLM falls back on when its config leaves out an address, a key or a region."""

import os
from collections.abc import Iterable
from typing import Any


class Environment:
    """The config's `environment_variables`, which LiteLLM lays over the environment of its process.

    The import's own environment stands in for LiteLLM's. It may be another machine's, so the variables that were
    looked for and not found are remembered, and the operator is told of them.
    """

    def __init__(self, written: dict[Any, Any]) -> None:
        self.written = {str(name): str(value).strip() for name, value in written.items() if value is not None}
        self.used: set[str] = set()
        self.unset: dict[str, None] = {}

    def first_set(self, names: Iterable[str]) -> str | None:
        """Returns the first of the names whose variable has a value."""
        for name in names:
            if self.written.get(name) or os.environ.get(name, "").strip():
                return name
            self.unset[name] = None
        return None

    def as_written(self, name: str) -> str | None:
        """Returns the config's value for a variable, which may be a reference to another."""
        self.used.add(name)
        return self.written.get(name)
