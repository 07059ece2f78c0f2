"""The addresses that we listen on, and the origins that we connect to."""

import functools
import ipaddress
import ssl
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from msgspec import Struct


def is_local_host(host: str) -> bool:
    """Whether a name or address can only mean this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.lower().rstrip('.')}".endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


# The result is cached, since parsing an address each time would add a twentieth to a request's delay.
@functools.lru_cache(maxsize=8)
def names_this_machine(host_header: str) -> bool:
    """Whether a request's Host header, which may have a port, can only mean this machine."""
    try:
        return is_local_host(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


class Address(Struct, frozen=True):
    """A host and port, or else the path of a Unix socket."""

    host: str = ""  # The host is ASCII, and an IPv6 address has no brackets.
    port: int = 0
    unix: str | None = None

    @property
    def is_local(self) -> bool:
        return self.unix is not None or is_local_host(self.host)

    def __str__(self) -> str:
        if self.unix is not None:
            return f"unix:{self.unix}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class EgressProxy:
    address: Address
    authorization: str | None = field(default=None, repr=False)  # The value of the Proxy-Authorization header.


class Origin(Struct, frozen=True, cache_hash=True):
    """Whom a connection reaches, and with what TLS settings and proxy. Only equal origins share pooled connections."""

    address: Address
    tls: ssl.SSLContext | None = None
    proxy: EgressProxy | None = None
    ip: str | None = None  # If set, only this address of the host is dialled. Host and TLS still use the name.

    def at(self, ip: str) -> "Origin":
        return Origin(self.address, self.tls, self.proxy, ip)

    @property
    def destination(self) -> Address:
        return Address(self.ip, self.address.port) if self.ip else self.address

    @property
    def authority(self) -> str:
        """The value of a Host header."""
        if self.address.unix is not None:
            return "localhost"
        return str(self.address).removesuffix(":443" if self.tls else ":80")
