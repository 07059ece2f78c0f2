"""The short-lived credential that a cloud's library gives us, which is used in place of an API key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

REQUEST_TIMEOUT_S = 10  # The timeout for each call to a token endpoint. The libraries' own timeouts are minutes long.


@dataclass(frozen=True, slots=True)
class Credential:
    token: str = field(repr=False)  # A bearer token, or AWS's session token. It is empty for a long-lived AWS key.
    expires_at: float = math.inf  # The expiry, in seconds since 1970.
    access_key: str = field(default="", repr=False)  # Only AWS credentials have an access key.
    # Only AWS credentials have a secret key. It signs requests, and is never sent.
    secret_key: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict)  # Extra headers to send with a bearer token.

    @property
    def secrets(self) -> list[str]:
        return [secret for secret in (self.token, self.access_key, self.secret_key) if secret]
