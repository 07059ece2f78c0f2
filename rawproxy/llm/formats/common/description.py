"""The types that describe a format: `Api` for what clients speak to us, and `Dialect` for what we speak to vendors."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.formats.common.decode import Reading
from rawproxy.llm.formats.common.encode import Asked
from rawproxy.llm.formats.common.layout import Layout
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.node import JsonNode, Members
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import ModelRequest
from rawproxy.llm.stream.codec import Decoder, Encoder
from rawproxy.llm.tags import holds_mark


@dataclass(frozen=True, slots=True)
class Format:
    """How `rawproxy probe` recognises a stream's format from its events alone, and finds the text in them.

    Paths are dotted, and `*` is each item of a list.
    A test is a path that must lead to something true, or `path=value`, where the value may end in `*`.
    """

    name: str
    marks: tuple[str, ...] = ()  # An event that passes one of these tests is in this format.
    needs: str | None = None  # An event must also have this field. It is set where `marks` alone is too general.
    text: tuple[str, ...] = ()  # An event's text lies at one of these paths.
    ends: tuple[str, ...] = ()  # An event that passes one of these tests shows that the answer is whole.
    fails: tuple[str, ...] = ()  # These tests find the errors that have no `error` member.
    other: tuple[str, ...] = ()  # These tests find the events that carry something other than text.
    only_if: tuple[str, ...] = ()  # If there are any, only an event that passes one of these tests may hold text.
    end_event: str | None = None
    end_data: str = "[DONE]"
    may_repeat: bool = False  # Each event may hold all the text so far.

    @property
    def has_terminator(self) -> bool:
        return bool(self.marks)


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    # The *form* is the layout of a body's JSON. A client of the same form is relayed. One form may have several
    # dialects, since the clouds serve Anthropic's at addresses of their own.
    form: str
    layout: Layout
    write: Callable[[ModelRequest, str, Profile], Written]
    decoder: Callable[[Reading], Decoder]
    # The last step for every request, translated or not. It gets the model and whether a stream is wanted, and may
    # move them into the path. The body's members may be unparsed.
    address: Callable[[Written, str, bool], Written] = lambda written, model, stream: written
    # A client's headers that reach a vendor of its own form, and their defaults. None of them picks an account.
    # A name may end in `*`.
    client_headers: Mapping[str, str | None] = field(default_factory=dict)
    # Turns the path of `base_url` into the one that this dialect appends to. It is also given all the dialects that
    # share the URL, which may have been written for any of them.
    base_path: Callable[[str, Collection[str]], str] = lambda path, sharing: path
    whole_path: str | None = None  # If this is set, a request from a client that does not stream goes to this path.
    endpoint: str | None = None  # A pattern for the endpoint that people paste at the end of a base URL.
    telltales: tuple[str, ...] = ()  # A URL that ends in one of these is clearly meant for this dialect.
    server_tools: tuple[str, ...] = ()  # The kinds of server tool that its writer can ask for.
    forces_server_tools: bool = True  # It is false where the model alone decides whether to use a server tool.
    search_limits: tuple[str, ...] = ()  # Which of `allowed_domains` and `blocked_domains` it has a field for.
    hints: tuple[str, ...] = ()  # Which of `top_k`, `seed` and the penalties its writer sends.
    logprobs: bool = False
    media_in_results: bool = False  # A tool's result can hold images and documents, and not only text.
    format: Format | None = None
    # Makes the probe's request for a prompt. Its `path` is how a URL for this dialect ends.
    sample: Callable[[str], Written] | None = None

    def passed_headers(self, headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
        """Returns those of a client's headers that go on to the vendor, by their lower-case names."""
        passed = []
        for name, default in self.client_headers.items():
            if name[-1] == "*":
                passed += [(sent, value) for sent, value in headers.items() if value and sent.startswith(name[:-1])]
            elif value := headers.get(name) or default:
                passed.append((name, value))
        return tuple(passed)


@dataclass(frozen=True, slots=True)
class Api:
    form: str  # The dialects of this form take the API's requests as they are.
    check: Callable[[Members], None]  # It checks a request's top level, which is all that a relay needs.
    read: Callable[[JsonNode], ModelRequest]
    encoder: Callable[[Asked, str, int], Encoder]
    error_body: Callable[[Failure], tuple[str, bytes]]
    # Whether a request names something that one vendor's account stores, so that no other account could serve it.
    is_pinned: Callable[[Members], bool] = field(default=lambda fields: False)
    holds_ours: Callable[[bytes], bool] = holds_mark  # Whether a body may hold ids or signatures that we made.
    wants_thoughts: Callable[[Members], bool] = field(default=lambda fields: True)
