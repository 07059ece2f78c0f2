"""Readers of where to listen and where to dial: addresses, URLs and listeners."""

import ipaddress
import os
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, quote, urlsplit

from rawproxy.config import certificates, values
from rawproxy.config.node import Node
from rawproxy.config.schema import Listener
from rawproxy.net.address import Address

DEFAULT_PORTS = {"http": 80, "https": 443}
MAX_SOCKET_PATH = 103  # macOS allows a socket's path this many bytes. Linux allows four more.
_LISTENER_KEYS = ("address", "tls", "client_ca")
_URL_MARKS = "%/:=&?~+!$,;'@()*[]"


@dataclass(frozen=True, slots=True)
class Url:
    address: Address
    secure: bool
    path: str
    query: str


def split_url(text: str) -> SplitResult | None:
    """Returns the URL's parts, or None if it has a space, or a host or port that is not valid."""
    try:
        parts = urlsplit(text)
        _ = parts.port, host_of(parts)  # Reading the port or the host raises ValueError if it is malformed.
    except ValueError:
        return None
    return None if re.search(r"\s", text) else parts


def host_of(parts: SplitResult) -> str:
    """Returns the host in ASCII and lower case. Raises ValueError if it is neither a name nor an IP address."""
    host = parts.hostname or ""
    if ":" in host or re.fullmatch(r"[0-9.]+", host):
        return str(ipaddress.ip_address(host))
    host = host.encode("idna").decode()
    if not re.fullmatch(r"[a-z0-9_.-]{1,253}", host):
        raise ValueError("not a host name")
    return host


def address(node: Node, *, least_port: int = 1) -> Address:
    text = node.text()
    if text.lower().startswith("unix:"):
        return _socket_file(node, text[5:])
    if port := re.fullmatch(r"[*]?:?([0-9]{1,5})", text):
        fix = f"127.0.0.1:{port[1]} for this machine" + ("" if least_port else f", or 0.0.0.0:{port[1]} for any")
        raise node.error(f"{node.subject} needs a host as well as a port; write {fix}")
    parts = split_url(f"//{text}")
    if not parts or parts.netloc != text or "@" in text or parts.port is None or parts.port < least_port:
        raise node.must_be(
            f'HOST:PORT with a port from {least_port} to 65535 and no scheme, "[IPv6]:PORT" or unix:PATH'
        )
    return Address(host_of(parts), parts.port)


def url(node: Node) -> Url:
    """Reads a URL: http://, https://, or unix:SOCKET with an optional :/path, as nginx writes it."""
    text = node.text()
    if unix := re.fullmatch(r"(?:http://)?unix:([^:]*)(?::(/[^\s#]*))?", text, re.IGNORECASE):
        path, _, query = (unix[2] or "").partition("?")
        return _url(node, _socket_file(node, unix[1]), False, path, query)
    parts = split_url(text)
    if not parts or parts.scheme not in DEFAULT_PORTS or parts.port == 0 or "#" in text:
        raise node.must_be("a URL such as https://host/v1, http://127.0.0.1:8000 or unix:/run/app.sock")
    if "@" in parts.netloc:
        raise node.error(f"{node.subject} cannot hold a user or password; use `keys` or `headers`")
    where = Address(host_of(parts), parts.port or DEFAULT_PORTS[parts.scheme])
    return _url(node, where, parts.scheme == "https", parts.path, parts.query)


def _url(node: Node, where: Address, secure: bool, path: str, query: str) -> Url:
    if re.search("[{}<>]", path + query):
        raise node.error(f"{node.subject} still has a placeholder in brackets; fill it in")
    for name, value in parse_qsl(query):
        values.note_if_secret(node, name, value)
    return Url(where, secure, escape(path), escape(query))


def escape(path: str) -> str:
    """Escapes a path or query for a request line. What is escaped already stays as it is."""
    return quote(path, safe=_URL_MARKS)


def _socket_file(node: Node, text: str) -> Address:
    path = os.path.normpath(node.source.folder / os.path.expanduser(re.sub("^//(?=/)", "", text.strip())))
    if not text or len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise node.must_be(f"unix:PATH, with a full path of at most {MAX_SOCKET_PATH} bytes")
    return Address(unix=path)


def web_origin(node: Node) -> str:
    """Reads an entry of `cors`, and returns it as a browser would send it in the Origin header."""
    text = node.text()
    if text == "*":
        return text
    parts = split_url(text)
    if not parts or not parts.scheme or "@" in text or parts.path.strip("/") or parts.query or parts.fragment:
        raise node.must_be('"*", or origins such as https://app.example.com, with no path or wildcard')
    host = str(Address(host_of(parts))).removesuffix(":0")
    port = "" if parts.port in (None, DEFAULT_PORTS.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"


def listeners(node: Node, taken: dict[Address, Node], *, http: bool) -> tuple[Listener, ...]:
    """Reads one or more listeners. `taken` collects the whole file's addresses, so that none is used twice."""
    if not node.items():
        raise node.must_be("an address, such as 127.0.0.1:8080")
    return tuple(listener(item, taken, http=http) for item in node.items())


def listener(node: Node, taken: dict[Address, Node], *, http: bool) -> Listener:
    fields = node.fields(_LISTENER_KEYS, required=["address"]) if node.is_mapping else {"address": node}
    where = address(fields["address"], least_port=0)
    if where in taken and (where.port or where.unix):
        raise node.error(f"{where} is already listened on (see {taken[where].place}); choose another address")
    taken[where] = node
    return Listener(where, certificates.for_listener(fields, http=http))
