"""How an upstream is reached: the authorities that we trust, our client certificate, and the egress proxy."""

import base64
import ipaddress
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from rawproxy.config import certificates, values
from rawproxy.config.addresses import Url, host_of, split_url
from rawproxy.config.node import Node
from rawproxy.net.address import Address, EgressProxy, Origin
from rawproxy.net.tls import Pair

ORIGIN_KEYS = ("ca_file", "client_cert", "proxy")


class Origins:
    """Makes origins. Those with the same certificate files share one TLS context.

    Each context costs a read of the system's trust store, and has its own pool of connections.
    """

    def __init__(self) -> None:
        self._contexts: dict[tuple[Path | None, Pair | None], ssl.SSLContext] = {}

    def make(self, url: Url, fields: Mapping[str, Node], parent: Node) -> Origin:
        """Returns the origin for a URL. `fields` are the settings of `parent`, a provider or a path route."""
        client_cert = fields.get("client_cert")
        if client_cert and not url.secure:
            raise client_cert.error("a certificate can be shown only over TLS; use https://, or remove `client_cert`")
        if "ca_file" in fields and not url.secure:
            fields["ca_file"].warn("`ca_file` has no effect, as the address is not TLS; use https://, or remove it")
        tls = self._context(fields.get("ca_file"), client_cert) if url.secure else None
        if "proxy" not in fields:
            return Origin(url.address, tls, _proxy_from_environment(url, parent))
        node = fields["proxy"]
        if values.is_off(node):
            return Origin(url.address, tls)
        if url.address.unix:
            raise node.error("a Unix socket cannot be reached through a proxy; remove `proxy`")
        return Origin(url.address, tls, _proxy(node.text(), "`proxy`", node))

    def _context(self, ca_file: Node | None, client_cert: Node | None) -> ssl.SSLContext:
        files = ca_file.path() if ca_file else None, certificates.read_pair(client_cert) if client_cert else None
        if files not in self._contexts:
            self._contexts[files] = certificates.for_upstream(ca_file, client_cert)
        return self._contexts[files]


def _proxy_from_environment(url: Url, parent: Node) -> EgressProxy | None:
    environ = parent.source.environ
    name, text = _variable(environ, "https_proxy" if url.secure else "http_proxy")
    exempt = re.split(r"[,\s]+", _variable(environ, "no_proxy")[1].lower())
    if not text or url.address.is_local or any(_covers(entry, url.address) for entry in exempt):
        return None
    return _proxy(text, f"the environment variable {name}", parent)


def _variable(environ: Mapping[str, str], name: str) -> tuple[str, str]:
    """Returns an environment variable's name and value. The lower-case name wins over the upper-case, as in curl."""
    name = name if environ.get(name, "").strip() else name.upper()
    return name, environ.get(name, "").strip()


def _covers(entry: str, address: Address) -> bool:
    """Returns whether an entry of NO_PROXY matches the address.

    An entry is `*`, a domain, an IP address or an IP range, and may end in a port.
    """
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]+)", entry):
        return with_port[2] == str(address.port) and _covers(with_port[1], address)
    try:
        return ipaddress.ip_address(address.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.lstrip("*").strip(".")
        return entry == "*" or (bool(domain) and f".{address.host.rstrip('.')}".endswith(f".{domain}"))


def _proxy(text: str, subject: str, node: Node) -> EgressProxy:
    parts = split_url(text if "://" in text else f"http://{text}") if text.isprintable() else None
    if not parts or parts.scheme != "http" or parts.path.strip("/") or parts.query or parts.fragment or parts.port == 0:
        form = "http://[USER:PASSWORD@]HOST:PORT (not SOCKS or https://), with marks in a password percent-escaped"
        raise node.error(f"{subject} must be {form}; fix it, or set `proxy: off` here")
    if "://" not in text and parts.port is None:
        raise node.error(f"{subject} must be a URL, such as http://proxy:3128; fix it, or set `proxy: off` here")
    address = Address(host_of(parts), parts.port or 80)
    if parts.username is None:
        return EgressProxy(address)
    password = parts.password or ""
    encoded = base64.b64encode(unquote_to_bytes(f"{parts.username}:{password}")).decode()
    node.source.secrets.update(filter(None, (password, unquote(password), encoded)))
    return EgressProxy(address, f"Basic {encoded}")
