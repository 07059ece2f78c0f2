"""What a cloud's library hands us in place of a key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

REQUEST_TIMEOUT_S = 10  # This is for each call to a token endpoint. The libraries' own timeouts are minutes.


@dataclass(frozen=True, slots=True)
class Credential:
    token: str = field(repr=False)  # It is a bearer token, or AWS's session token, which a long-lived key lacks.
    expires_at: float = math.inf  # It is in seconds since 1970.
    access_key: str = field(default="", repr=False)  # Only AWS has one.
    secret_key: str = field(default="", repr=False)  # Only AWS has one. It signs requests, and is never sent.
    headers: Mapping[str, str] = field(default_factory=dict)  # These are sent beside a bearer token.

    @property
    def secrets(self) -> list[str]:
        return [secret for secret in (self.token, self.access_key, self.secret_key) if secret]
