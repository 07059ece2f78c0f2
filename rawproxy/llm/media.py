"""An image, a sound, a video or a document in a request."""

import base64
import mimetypes
import re

from msgspec import Struct

from rawproxy.llm.errors.failure import Refused
from rawproxy.llm.node import JsonNode, bad_field

_USUAL_TYPES = {"image": "image/jpeg", "audio": "audio/mpeg", "video": "video/mp4", "document": "application/pdf"}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml", "application/x-yaml")
_TYPES = mimetypes.MimeTypes()  # its own table, so that every machine guesses alike
_TYPES_BY_SUFFIX = _TYPES.types_map[True] | {".webp": "image/webp", ".md": "text/markdown"}


class Media(Struct):
    """Base64 `data` of `media_type`, or a `url`, which we never fetch."""

    kind: str  # image, audio, video or document
    field: str
    url: str = ""
    media_type: str = ""
    data: str = ""
    name: str = ""

    @classmethod
    def at(cls, url: JsonNode, kind: str, name: str | None = None) -> "Media":
        """A file that is really an image, a sound or a video is taken as that."""
        address = url.need(str)
        media = cls(kind, url.path, name=name or "")
        if inline := re.match(r"data:([^;,]*+)[^,]{0,1024};base64,", address):
            media.media_type, media.data = inline[1], address[inline.end() :]
        elif address.startswith(("http://", "https://", "gs://")):
            media.url = address
            media.media_type = type_by_name(address.partition("?")[0], kind)
        else:
            raise url.bad("must be an http(s) URL or a base64 data URL")
        if kind == "document":
            media.kind = kind_of(media.media_type)
        return media

    @classmethod
    def file(cls, data: JsonNode, name: str | None) -> "Media":
        """OpenAI's `file_data`. Some clients send bare base64 there, so that only the name gives the type."""
        if not name or ":" in data.need(str)[:8]:
            return cls.at(data, "document", name)
        media_type = type_by_name(name, "document")
        return cls(kind_of(media_type), data.path, "", media_type, data.value, name)

    def as_url(self) -> str:
        return self.url or f"data:{self.media_type};base64,{self.data}"

    def file_name(self) -> str:
        """OpenAI wants one, and goes by its suffix."""
        return self.name or f"document{_TYPES.guess_extension(self.media_type) or '.pdf'}"

    def is_text(self) -> bool:
        return not self.url and self.media_type.startswith(_TEXT_TYPES)

    def text(self) -> str | None:
        """What a plain-text document says. Any dialect can carry that."""
        if not self.is_text():
            return None
        try:
            return base64.b64decode(self.data).decode(errors="replace")
        except ValueError:
            raise bad_field(self.field, "must be base64") from None

    def refused(self, dialect: str) -> Refused:
        form = "by its URL" if self.url else f"of type {self.media_type[:100]}"
        return bad_field(self.field, f"the {dialect} dialect cannot carry this {self.kind} {form}")


def kind_of(media_type: str) -> str:
    family = media_type.partition("/")[0]
    return family if family in _USUAL_TYPES else "document"


def type_by_name(name: str, kind: str) -> str:
    """A guess at a file's media type, for vendors that insist on one."""
    guess = _TYPES_BY_SUFFIX.get(name[name.rfind(".") :].lower(), "")
    fits = kind_of(guess) == kind or kind == "document"
    return guess if guess and fits and guess != "application/octet-stream" else _USUAL_TYPES[kind]
