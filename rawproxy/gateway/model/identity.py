"""The steps that a provider with a cloud identity adds to a request: get a credential, and sign."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from rawproxy.config.schema import Identity, Target
from rawproxy.credentials import sigv4
from rawproxy.credentials.cache import CredentialCache
from rawproxy.credentials.credential import Credential
from rawproxy.llm.errors.failure import Code, Failure, Refused


@dataclass(frozen=True, slots=True)
class Signer:
    """For one request."""

    identity: Identity
    credential: Credential
    body_hash: str | None  # only AWS signs the body

    @property
    def secret(self) -> str:
        """What is sent, and so might be echoed."""
        return self.credential.token or self.credential.access_key

    def headers(self, target: str, others: Mapping[str, str]) -> Mapping[str, str]:
        if self.body_hash is None:
            return {**self.credential.headers, "Authorization": f"Bearer {self.credential.token}"}
        return sigv4.sign(self.credential, self.identity.scope, target, others, self.body_hash, time.time())


async def signer_for(target: Target, cache: CredentialCache, body: bytes) -> Signer | Failure | None:
    """None for a provider with keys. It seldom waits: for a first credential, or to hash a large body."""
    if (identity := target.provider.identity) is None:
        return None
    try:
        credential = await cache.get(identity, target.settings.timeouts.connect)
    except Refused as refusal:
        return refusal.failure
    return Signer(identity, credential, await sigv4.hash_body(body) if credential.secret_key else None)


def forget_if_refused(target: Target, cache: CredentialCache, failure: Failure, status: int | None) -> None:
    """Only if the vendor said so. With no status, there was no credential to send."""
    if failure.code is Code.AUTH_FAILED and status:
        cache.refused(target.provider.identity)
