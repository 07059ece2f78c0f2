"""Keeps the clouds' libraries away from metadata addresses and the clouds themselves.

Copied into a folder on PYTHONPATH as sitecustomize.py, it guards a child process too.
"""

import ipaddress
import os
import sys

REPORT = "RAWPROXY_TEST_STRAYS"  # While this variable names a file, the guard is on and logs there.

# These keep the clouds' libraries from asking a metadata address, or using the developer's own credentials.
SWITCHES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",  # google-auth reads it once, when it is imported
    "CLOUDSDK_CONFIG": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}


def switch_off_searches():
    theirs = ("AWS_", "AZURE_", "GOOGLE_", "GCE_", "GCLOUD_", "IDENTITY_", "MSI_", "IMDS_")
    for name in [name for name in os.environ if name.startswith(theirs)]:
        del os.environ[name]
    os.environ.update(SWITCHES)


def _is_loopback(host):
    try:
        return host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _guard(event, arguments):
    """An audit hook: it runs before the call, and so before anything is sent."""
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]
    else:
        return
    if (report := os.environ.get(REPORT)) and not _is_loopback(host):
        with open(report, "a") as file:
            print(event, host, file=file)
        raise PermissionError(f"a test may not reach {host}")


def audited(resolve):
    """Wraps the gateway's resolver to raise an audit event, which uvloop's own lookups do not."""

    def resolve_audited(resolver, host, port):
        sys.audit("socket.getaddrinfo", host, port, 0, 0, 0)
        return resolve(resolver, host, port)

    return resolve_audited


sys.addaudithook(_guard)
if __name__ == "sitecustomize":
    from rawproxy.net.dns import Resolver

    Resolver.resolve = audited(Resolver.resolve)
