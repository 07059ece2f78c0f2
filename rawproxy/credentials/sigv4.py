"""Signs requests with AWS Signature Version 4.

We avoid botocore's signer, which would block the loop to hash a body.
"""

import asyncio
import hashlib
import hmac
import posixpath
import time
from collections.abc import Mapping
from urllib.parse import quote

from rawproxy.credentials.credential import Credential

ALGORITHM = "AWS4-HMAC-SHA256"
SERVICE = "bedrock"
MAX_INLINE_BYTES = 512 * 1024  # A larger body is hashed in a thread. Hashing this much takes a millisecond or two.


async def hash_body(body: bytes) -> str:
    if len(body) <= MAX_INLINE_BYTES:
        return hashlib.sha256(body).hexdigest()
    # The loop keeps running while the thread hashes, since hashlib releases the GIL.
    return (await asyncio.get_running_loop().run_in_executor(None, hashlib.sha256, body)).hexdigest()


def sign(
    credential: Credential, region: str, target: str, headers: Mapping[str, str], body_hash: str, now: float
) -> dict[str, str]:
    """Returns the headers to add to a POST. `target` is as in the request line. `headers` has lower-case names."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    added = {"x-amz-date": stamp} | ({"x-amz-security-token": credential.token} if credential.token else {})
    signed = dict(sorted((name, value) for name, value in {**headers, **added}.items() if _is_signed(name)))
    names = ";".join(signed)
    lines = "".join(f"{name}:{' '.join(value.split())}\n" for name, value in signed.items())
    request = "\n".join(["POST", *_canonical_target(target), lines, names, body_hash])

    scope = [stamp[:8], region, SERVICE, "aws4_request"]
    text = "\n".join([ALGORITHM, stamp, "/".join(scope), hashlib.sha256(request.encode()).hexdigest()])
    key = f"AWS4{credential.secret_key}".encode()
    for step in [*scope, text]:
        key = hmac.digest(key, step.encode(), "sha256")
    signer = "/".join([credential.access_key, *scope])
    return added | {"authorization": f"{ALGORITHM} Credential={signer}, SignedHeaders={names}, Signature={key.hex()}"}


def _is_signed(name: str) -> bool:
    """Returns whether to sign a header. Few are signed, since a proxy on the way may change some, like the trace id."""
    return name in ("host", "content-type") or (name.startswith("x-amz") and name != "x-amzn-trace-id")


def _canonical_target(target: str) -> tuple[str, str]:
    """Returns the path and query to sign. The path is escaped again, so the colon in a model's id becomes %253A."""
    path, _, query = target.partition("?")
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    return quote(posixpath.normpath(path)), "&".join(f"{name}={value}" for name, value in pairs)
