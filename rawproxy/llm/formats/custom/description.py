"""Describes the custom dialect to the rest of the gateway."""

from rawproxy.llm.formats.chat.write_request import HINTS
from rawproxy.llm.formats.common.description import Dialect
from rawproxy.llm.formats.common.layout import chat_layout
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.custom.decode import CustomDecoder
from rawproxy.llm.formats.custom.write_request import write

CUSTOM_DIALECT = Dialect(
    name="custom",
    form="openai",
    layout=chat_layout("messages", ""),
    hints=HINTS,
    write=write,
    decoder=CustomDecoder,
    address=lambda written, model, stream: Written("", written.body),  # Its `base_url` is the whole address.
)
