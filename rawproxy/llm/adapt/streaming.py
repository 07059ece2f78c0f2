"""Changes whether a vendor is asked for a stream. The client gets the kind of answer that it asked for either way."""

from rawproxy.llm.formats.common.description import Dialect
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.node import Members, peek

# The names in `adapted` for asking for a stream, or for a whole answer, when the client wanted the other.
STREAMED = "streamed"
WHOLE_ANSWER = "whole_answer"


def ask_for_stream(written: Written, dialect: Dialect) -> None:
    written.body |= dialect.layout.streaming
    written.path = dialect.layout.streaming_path or written.path


def ask_for_whole_answer(written: Written, dialect: Dialect) -> None:
    """Asks the vendor not to stream. The decoder reads a whole answer as if it had been streamed."""
    written.body = {name: value for name, value in written.body.items() if name != "stream_options"}
    if "stream" in written.body:
        written.body["stream"] = False
    written.path = dialect.whole_path or written.path.replace(":streamGenerateContent?alt=sse", ":generateContent")
    written.adapted.append(WHOLE_ANSWER)


def ask_for_usage(fields: Members) -> None:
    """Asks for usage at the end of a stream of chat or text completions, which otherwise reports none."""
    fields["stream_options"] = (peek(fields, "stream_options").get(dict) or {}) | {"include_usage": True}
