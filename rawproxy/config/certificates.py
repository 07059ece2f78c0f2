"""Readers of certificates, keys and authorities. Each file is watched, so a renewed one causes a reload."""

import contextlib
import ssl
from collections.abc import Iterator, Mapping

from rawproxy.config import values
from rawproxy.config.node import Node
from rawproxy.net.tls import Pair, client_context, present, server_context


def for_listener(fields: Mapping[str, Node], *, http: bool) -> ssl.SSLContext | None:
    tls = fields.get("tls")
    client_ca = fields.get("client_ca")
    if tls is None or values.is_off(tls):
        if client_ca:
            raise client_ca.error("clients can show a certificate only over TLS; add `tls: {cert: FILE, key: FILE}`")
        return None
    pairs = [read_pair(item) for item in tls.items()]
    if not pairs:
        raise tls.must_be("{cert: FILE, key: FILE}, or a list of these")
    if client_ca:
        _check_authorities(client_ca)
    with _errors_reported_at(tls):
        return server_context(pairs, http=http, client_ca=client_ca.path() if client_ca else None)


def for_upstream(ca_file: Node | None, client_cert: Node | None) -> ssl.SSLContext:
    if ca_file:
        _check_authorities(ca_file)
    context = client_context(ca_file.path() if ca_file else None)
    if client_cert:
        with _errors_reported_at(client_cert):
            present(context, read_pair(client_cert))
    return context


def read_pair(node: Node) -> Pair:
    if not node.is_mapping:
        or_list = ", or a list of these" if node.name == "tls" else ""
        raise node.must_be("{cert: FILE, key: FILE}" + or_list)
    fields = node.fields(["cert", "key"], required=["cert", "key"])
    for file in fields.values():
        file.read()
    return fields["cert"].path(), fields["key"].path()


def _check_authorities(node: Node) -> None:
    node.read()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(node.path())
    except OSError:
        raise node.must_be("a file of certificates in PEM form") from None


@contextlib.contextmanager
def _errors_reported_at(pair: Node) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "reason", None) or "not readable as PEM"
        fix = "give a PEM certificate chain and its own PEM key, with no passphrase"
        raise pair.error(f"cannot use this certificate and key ({reason}); {fix}") from None
