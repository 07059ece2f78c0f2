"""Fetches Google's Application Default Credentials: from a named file, gcloud's login, or the metadata server."""

import functools
import math
from datetime import UTC

import google.auth
import requests
from google.auth.transport.requests import Request

from rawproxy.credentials.credential import REQUEST_TIMEOUT_S, Credential


def fetch(scope: str) -> Credential:
    with requests.Session() as session:
        send = functools.partial(Request(session), timeout=REQUEST_TIMEOUT_S)
        # The scope is added afterwards. Given a scope, `default` would also look up a federated identity's project,
        # which we do not need.
        found, _ = google.auth.default(request=send)
        found = google.auth.credentials.with_scopes_if_required(found, [scope])
        found.refresh(send)
    expires_at = found.expiry.replace(tzinfo=UTC).timestamp() if found.expiry else math.inf
    billed = found.quota_project_id  # Google refuses a person's own login unless it names a project to bill.
    return Credential(found.token, expires_at, headers={"x-goog-user-project": billed} if billed else {})
