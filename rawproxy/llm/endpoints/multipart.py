"""Finds the fields of a `multipart/form-data` body (RFC 7578), and changes one of them. Files are never copied out.

The standard library's parser goes through a file line by line, which would hold up every stream during a large upload.
This one also refuses whatever two parsers might read differently, so that a vendor cannot find another `model` in a
body than the one that we checked.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_PARTS = 1000
MAX_HEAD_BYTES = 4096  # The most bytes that the headers of one part may take.
MAX_FALSE_DELIMITERS = 10_000  # How many times the boundary's text may appear in a body without being a delimiter line.

_PARAMETER = r';[ \t]*([\w*.-]+)=(?:"((?:[^"\\\r\n]|\\.)*)"|([^";\s]+))[ \t]*'
_WITH_PARAMETERS = re.compile(rf"[ \t]*([\w/-]+)[ \t]*((?:{_PARAMETER})*);?", re.ASCII)
_HEADER = re.compile(r"([\w-]+):([^\r\n]*)", re.ASCII)
_AFTER_DELIMITER = re.compile(rb"(--)?[ \t]{0,64}(\r\n|\r|\n|\Z)")


class Part(NamedTuple):
    name: str
    start: int  # The part's content is `body[start:end]`.
    end: int


class Form(NamedTuple):
    body: bytes
    content_type: str
    delimiter: bytes
    parts: list[Part]

    def text(self, name: str, max_bytes: int) -> str | None:
        """Returns a field's value, or None if there is no such field. Raises ValueError."""
        found = [part for part in self.parts if part.name == name]
        if len(found) > 1:
            raise ValueError(f"has the field {name} more than once")
        if not found:
            return None
        if found[0].end - found[0].start > max_bytes:
            raise ValueError(f"has a field {name} that is too long")
        return self.body[found[0].start : found[0].end].decode(errors="replace")

    def with_field(self, name: str, value: str) -> bytes:
        """Returns the body with one field set to a value. Every other byte stays as it is."""
        view = memoryview(self.body)
        encoded = value.encode()
        for part in self.parts:
            if part.name == name:
                unchanged = view[part.start : part.end] == encoded
                return self.body if unchanged else b"".join((view[: part.start], encoded, view[part.end :]))
        head = f'\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode()
        end = self.parts[-1].end
        return b"".join((view[:end], b"\r\n", self.delimiter, head, encoded, view[end:]))


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/")


def read_form(body: bytes, content_type: str) -> Form:
    """Finds the parts of a form. Raises ValueError, with a message that reads on from "the body ..."."""
    boundary = _parameter(content_type, "multipart/form-data", "boundary")
    if boundary is None or not boundary.isascii():
        raise ValueError("needs a Content-Type of multipart/form-data with one boundary")
    delimiter = b"--" + boundary.encode()
    parts: list[Part] = []
    part_start = None
    for start, end, is_last in _delimiters(body, delimiter):
        if part_start is not None:
            parts.append(_part(body, part_start, start))
        if len(parts) > MAX_PARTS:
            raise ValueError(f"has over {MAX_PARTS} parts")
        if is_last:
            if not parts or body.find(delimiter, end) >= 0:
                raise ValueError("has its closing boundary before a part")
            return Form(body, content_type, delimiter, parts)
        part_start = end
    raise ValueError("ends before its closing boundary")


def _delimiters(body: bytes, delimiter: bytes) -> Iterator[tuple[int, int, bool]]:
    """Yields where each delimiter starts and ends, with the line ends around it, and whether it closes the body."""
    at = -1
    for _ in range(MAX_PARTS + MAX_FALSE_DELIMITERS):
        at = body.find(delimiter, at + 1)
        if at < 0:
            return
        after = _AFTER_DELIMITER.match(body, at + len(delimiter))
        if after is None or (at and body[at - 1] not in b"\r\n"):
            continue
        # A delimiter next to a lone CR or LF is refused, since parsers disagree on whether those end a line.
        is_last = after[1] is not None
        if (at and not body.endswith(b"\r\n", 0, at)) or (after[2] != b"\r\n" and not is_last):
            raise ValueError("has a boundary whose lines do not end in CRLF")
        yield max(at - 2, 0), after.end(), is_last
    raise ValueError("has its boundary inside a part")


def _part(body: bytes, start: int, end: int) -> Part:
    head_end = body.find(b"\r\n\r\n", start, min(start + MAX_HEAD_BYTES, end + 2))
    headers = [_HEADER.fullmatch(line) for line in body[start : max(head_end, start)].decode("latin-1").split("\r\n")]
    dispositions = [header[2] for header in headers if header and header[1].lower() == "content-disposition"]
    name = _parameter(dispositions[0], "form-data", "name") if all(headers) and len(dispositions) == 1 else None
    if name is None or head_end + 4 > end:
        raise ValueError("has a part without one plain Content-Disposition header that names it")
    return Part(name, head_end + 4, end)


def _parameter(header: str, kind: str, name: str) -> str | None:
    """Returns the parameter `name` of a header's value, such as the `boundary` of `multipart/form-data`.

    Returns None unless the value starts with `kind`, and has that parameter exactly once and with no escapes.
    """
    whole = _WITH_PARAMETERS.fullmatch(header)
    if whole is None or whole[1].lower() != kind:
        return None
    found = [each for each in re.findall(_PARAMETER, whole[2]) if each[0].lower().partition("*")[0] == name]
    if len(found) != 1:
        return None
    spelling, quoted, bare = found[0]
    value: str = quoted or bare
    return value if value and "\\" not in value and "*" not in spelling else None
