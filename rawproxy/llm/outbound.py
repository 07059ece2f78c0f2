"""A request as one target is to get it."""

from msgspec import Struct, field

from rawproxy.llm.request import Expected
from rawproxy.llm.stream.codec import Decoder


class Outbound(Struct, gc=False):
    dialect: str
    path: str  # This path is appended to the path of the provider's base URL.
    headers: list[tuple[str, str]]
    body: bytes
    same_dialect: bool  # The answer is relayed, and not translated.
    decoder: Decoder | None  # None where the answer is one document that passes unchanged.
    # What the answer's encoder must know of a translated request. None for a relayed one.
    expected: Expected | None = None
    adapted: list[str] = field(default_factory=list)  # The decoder may add to these as it reads the answer.
    settings: bytes = b""  # The members of the client's request that a translated Response must echo, as JSON.
    made_plain: frozenset[str] = frozenset()  # What the last-resort repair changed: history or schemas.
    beside: str = ""  # A suffix to remove from the base URL, if it is there, before `path` is added.
