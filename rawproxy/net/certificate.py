"""Reads the host names in a certificate, since the ssl module has no public way to read them from a file."""

import base64
import re
from collections.abc import Iterator

_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----(.+?)-----END", re.DOTALL)
_SUBJECT_ALT_NAME = (0x06, b"\x55\x1d\x11")  # OID 2.5.29.17
_EXTENSIONS = 0xA3
_DNS_NAME = 0x82


def dns_names(pem: bytes) -> list[str]:
    """Returns the host names in a chain's first certificate (RFC 5280 §4.2.1.6).

    The certificate is not validated here, so OpenSSL must already have accepted it.
    """
    block = _PEM.search(pem)
    if block is None:
        return []
    signed_part = _first(_first(base64.b64decode(block[1])))
    extensions = dict(_elements(signed_part)).get(_EXTENSIONS)
    for _, extension in _elements(_first(extensions) if extensions else b""):
        identifier, *_, (_, value) = _elements(extension)
        if identifier == _SUBJECT_ALT_NAME:
            return [name.decode("latin-1").lower() for tag, name in _elements(_first(value)) if tag == _DNS_NAME]
    return []


def _first(der: bytes) -> bytes:
    return next(_elements(der))[1]


def _elements(der: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the tag and the contents of each DER element."""
    while der:
        start = 2
        length = der[1]
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(der[2:start])
        yield der[0], der[start : start + length]
        der = der[start + length :]
