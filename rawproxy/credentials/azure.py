"""Fetches a token by Microsoft Entra's chain: environment, workload identity (AKS), managed identity, `az login`."""

from azure.identity import DefaultAzureCredential

from rawproxy.credentials.credential import REQUEST_TIMEOUT_S, Credential


def fetch(scope: str) -> Credential:
    limits = {"connection_timeout": REQUEST_TIMEOUT_S, "read_timeout": REQUEST_TIMEOUT_S, "retry_total": 1}
    with DefaultAzureCredential(**limits) as chain:
        found = chain.get_token(scope)
    return Credential(found.token, found.expires_on)
