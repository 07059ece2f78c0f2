"""A request as one target is to get it."""

from msgspec import Struct, field

from rawproxy.llm.request import Expected
from rawproxy.llm.stream.codec import Decoder


class Outbound(Struct, gc=False):
    dialect: str
    path: str  # It follows the path of the provider's base URL.
    headers: list[tuple[str, str]]
    body: bytes
    same_dialect: bool  # The answer is relayed, and not translated.
    decoder: Decoder | None  # None where the answer is one document that passes unchanged.
    expected: Expected | None = None  # It is set where the request was translated.
    adapted: list[str] = field(default_factory=list)  # The decoder may add to these as it reads the answer.
    settings: bytes = b""  # A translated Response repeats these members of the client's request.
    made_plain: frozenset[str] = frozenset()  # What the last-resort repair changed: history or schemas.
    beside: str = ""  # If the base URL's path ends in this, `path` takes the place of that ending.
