"""Fetches a credential by AWS's chain: environment, web identity (IRSA), profiles, ECS and Pod Identity, instance."""

import functools
import math

from botocore.config import Config
from botocore.credentials import create_credential_resolver
from botocore.exceptions import NoCredentialsError
from botocore.session import Session

from rawproxy.credentials.credential import REQUEST_TIMEOUT_S, Credential


def fetch(region: str) -> Credential:
    found = create_credential_resolver(_session(region), region_name=region).load_credentials()
    if found is None:
        raise NoCredentialsError
    # botocore has no public way to learn the expiry, or to read what it has just fetched without perhaps fetching
    # again. Where these attributes are absent, the keys are treated as long-lived, and read again now and then.
    keys = getattr(found, "_frozen_credentials", None) or found.get_frozen_credentials()
    expiry = getattr(found, "_expiry_time", None)
    return Credential(keys.token or "", expiry.timestamp() if expiry else math.inf, keys.access_key, keys.secret_key)


@functools.cache  # The session is reused, since each new one parses megabytes of JSON when it first calls STS.
def _session(region: str) -> Session:
    session = Session()
    limits = Config(connect_timeout=REQUEST_TIMEOUT_S, read_timeout=REQUEST_TIMEOUT_S, retries={"max_attempts": 1})
    session.set_default_client_config(limits)
    return session
