"""What the passes of `adapt` know about where a request is going."""

from msgspec import Struct

from rawproxy.llm.formats.common.description import Dialect
from rawproxy.llm.traits import Traits


class TargetFacts(Struct, frozen=True):
    dialect: Dialect
    traits: Traits
    served: frozenset[str] = frozenset()  # The server tools that some target of the route has.
    may_add_cache_marks: bool = True

    @property
    def form(self) -> str:
        return self.dialect.form
