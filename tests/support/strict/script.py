"""What a mock model says, in no dialect."""

from dataclasses import dataclass


@dataclass
class Thought:
    """A piece of reasoning, signed if the vendor signs. Its text may be empty, as Claude 5's is by default."""

    text: str


@dataclass
class Call:
    """`name` finds an offered tool as `Conversation.tool` does. `arguments` is a string for a free-text tool."""

    name: str
    arguments: dict | str
    id: str | None = None  # by default a new one, in the vendor's style
    namespace: str | None = None  # by default the offered tool's


@dataclass
class Search:
    """A web search that the vendor runs. The text that follows cites what it found."""

    query: str
    url: str = "https://example.com/found"
    title: str = "Found"


@dataclass
class Usage:
    input: int  # This includes the tokens read from and written to the cache.
    output: int  # This includes the reasoning.
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0


class Answer:
    """Parts in order: strings, thoughts, calls and searches. `finish` is `stop` or `length`."""

    def __init__(self, *parts, usage=None, finish="stop"):
        self.parts = parts
        self.usage = usage
        self.finish = finish

    def all(self, kind):
        return [part for part in self.parts if isinstance(part, kind)]

    def with_sources(self):
        """Each part, and for a text the search just before it."""
        for before, part in zip((None, *self.parts), self.parts, strict=False):
            yield part, before if isinstance(before, Search) and isinstance(part, str) else None

    def thoughtful(self):
        """Returns the answer with a thought in it, since a model that is told to think always does."""
        parts = self.parts if self.all(Thought) else (Thought("Let me see."), *self.parts)
        return Answer(*parts, usage=self.usage, finish=self.finish)


def pieces(text):
    """A text as a stream's deltas: small enough to split words and JSON, and never very many."""
    size = max(7, len(text) // 20)
    return [text[at : at + size] for at in range(0, len(text), size)]
