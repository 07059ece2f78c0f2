"""An image, a sound, a video or a document in a request."""

import base64
import mimetypes
import re

from msgspec import Struct

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.node import JsonNode, bad_field

_USUAL_TYPES = {"image": "image/jpeg", "audio": "audio/mpeg", "video": "video/mp4", "document": "application/pdf"}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/x-yaml")
_VAGUE_TYPES = ("", "application/octet-stream", "binary/octet-stream")
_MISSPELLED_TYPES = {"image/jpg": "image/jpeg", "image/pjpeg": "image/jpeg", "image/x-png": "image/png"}
_TYPES = mimetypes.MimeTypes()  # A new instance ignores the system's MIME files, so every machine guesses alike.
_TYPES_BY_SUFFIX = _TYPES.types_map[True] | {".webp": "image/webp", ".md": "text/markdown"}
_TYPES_BY_SUFFIX |= dict.fromkeys(
    (".yaml", ".yml", ".toml", ".log", ".ts", ".go", ".rs", ".java", ".sql"), "text/plain"
)
# Patterns for the first bytes of each type of file, in base64. They correct a wrongly stated type, which vendors would
# refuse.
_TYPES_BY_START = {
    "image/png": re.compile("iVBORw0KGg"),
    "image/jpeg": re.compile("/9j/"),
    "image/gif": re.compile("R0lGOD"),
    "image/webp": re.compile("UklGR.{6}XRUJQ"),
    "application/pdf": re.compile("JVBERi"),
}


class Media(Struct):
    """Either base64 `data` of `media_type`, or a `url`, which we never fetch."""

    kind: str  # One of image, audio, video or document.
    field: str  # Its path in the client's request.
    url: str = ""
    media_type: str = ""
    data: str = ""
    name: str = ""

    @classmethod
    def inline(cls, field: str, stated_type: str, data: str, name: str = "", kind: str = "document") -> "Media":
        """Makes media from base64. The type comes from the first bytes, or else `stated_type`, or else `name`."""
        media_type = true_type(stated_type, data)
        if media_type in _VAGUE_TYPES:
            media_type = _type_by_name(name, kind)
        is_misfiled = kind == "document" or media_type == "application/pdf"
        return cls(kind_of(media_type) if is_misfiled else kind, field, "", media_type, data, name)

    @classmethod
    def at(cls, url: JsonNode, kind: str, name: str | None = None) -> "Media":
        """Makes media from a URL or data URL. A document that is really an image, a sound or a video becomes that."""
        address = url.need(str)
        if head := re.match(r"data:([^;,]*+)[^,]{0,1024};base64,", address):
            return cls.inline(url.path, head[1], address[head.end() :], name or "", kind)
        if not address.startswith(("http://", "https://", "gs://")):
            raise url.bad("must be an http(s) URL or a base64 data URL")
        media_type = _type_by_name(address.partition("?")[0], kind)
        return cls(kind_of(media_type) if kind == "document" else kind, url.path, address, media_type, name=name or "")

    @classmethod
    def file(cls, data: JsonNode, name: str | None) -> "Media":
        """Makes media from OpenAI's `file_data`. That may be bare base64, and then only the name gives the type."""
        if not name or ":" in data.need(str)[:8]:
            return cls.at(data, "document", name)
        return cls.inline(data.path, "", data.value, name)

    def as_url(self) -> str:
        return self.url or f"data:{self.media_type};base64,{self.data}"

    def file_name(self) -> str:
        """Returns its name, or makes one with the right suffix. OpenAI requires a name, and reads the type from it."""
        return self.name or f"document{_TYPES.guess_extension(self.media_type) or '.pdf'}"

    def is_text(self) -> bool:
        return not self.url and self.media_type.startswith(_TEXT_TYPES)

    def text(self) -> str | None:
        """Returns the text of a plain-text document, which any dialect can carry. Returns None for other media."""
        if not self.is_text():
            return None
        try:
            return base64.b64decode(self.data).decode(errors="replace")
        except ValueError:
            raise bad_field(self.field, "must be base64") from None

    def refused(self, dialect: str) -> Refused:
        form = "by its URL" if self.url else f"of type {self.media_type[:100]}"
        return bad_field(self.field, f"the {dialect} dialect cannot carry this {self.kind} {form}")


def true_type(stated_type: str, data: str) -> str:
    """Returns the type that the first bytes of some base64 show, or else the stated one in its standard spelling."""
    stated_type = stated_type.lower()
    shown = (each for each, start in _TYPES_BY_START.items() if start.match(data))
    return next(shown, _MISSPELLED_TYPES.get(stated_type, stated_type))


def kind_of(media_type: str) -> str:
    family = media_type.partition("/")[0]
    return family if family in _USUAL_TYPES else "document"


def _type_by_name(name: str, kind: str) -> str:
    """Guesses a file's media type from its name, for vendors that insist on a type."""
    guess = _TYPES_BY_SUFFIX.get(name[name.rfind(".") :].lower(), "")
    fits = kind_of(guess) == kind or kind == "document"
    return guess if fits and guess not in _VAGUE_TYPES else _USUAL_TYPES[kind]
