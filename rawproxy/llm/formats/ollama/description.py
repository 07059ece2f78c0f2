"""Describes Ollama's native API to the rest of the gateway."""

from dataclasses import replace

from rawproxy.llm.formats.chat.write_request import HINTS
from rawproxy.llm.formats.common.description import Dialect, Format
from rawproxy.llm.formats.common.layout import chat_layout
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.ollama.decode import OllamaDecoder
from rawproxy.llm.formats.ollama.write_request import write

OLLAMA_DIALECT = Dialect(
    name="ollama",
    form="ollama",
    layout=replace(
        chat_layout("messages", "", max_tokens="options.num_predict", reasoning="think", tool_choice="tool_choice"),
        options="options.",
        any_tool=None,
    ),
    write=write,
    decoder=OllamaDecoder,
    base_path=lambda path, sharing: path.removesuffix("/v1").removesuffix("/api"),
    endpoint="/api/(?:chat|generate)",
    telltales=("/api/chat",),
    hints=("top_k", *HINTS),
    logprobs=True,
    sample=lambda prompt: Written("/api/chat", {"messages": [{"role": "user", "content": prompt}], "stream": True}),
    format=Format(
        "ollama",
        marks=("created_at",),
        needs="done",
        text=("message.content", "message.thinking", "response", "thinking"),
        ends=("done",),
        other=("message.tool_calls",),
    ),
)
