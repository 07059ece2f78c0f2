"""Describes chat completions to the rest of the gateway."""

from collections.abc import Collection

from rawproxy.llm.formats.chat.decode import ChatDecoder
from rawproxy.llm.formats.chat.encode import ChatEncoder
from rawproxy.llm.formats.chat.read_request import (
    check,
    read,
)
from rawproxy.llm.formats.chat.relay import ChatRelay
from rawproxy.llm.formats.chat.write_request import CHAT_PATH, HINTS, write
from rawproxy.llm.formats.common.description import Api, Dialect, Format
from rawproxy.llm.formats.common.layout import chat_layout
from rawproxy.llm.formats.common.openai import error_body
from rawproxy.llm.formats.common.write_request import Written


def base_path(path: str, sharing: Collection[str]) -> str:
    if "dashscope" in sharing:
        return path.removesuffix("/api/v1").removesuffix("/compatible-mode/v1") + "/compatible-mode/v1"
    return path or ("/v1" if {"anthropic", "gemini", "ollama"} & set(sharing) else "")


CHAT_DIALECT = Dialect(
    name="openai",
    form="openai",
    layout=chat_layout("messages", ""),
    write=write,
    decoder=lambda reading: ChatRelay(reading) if reading.same_dialect else ChatDecoder(reading),
    client_headers={"openai-beta": None},
    base_path=base_path,
    endpoint=CHAT_PATH,
    telltales=(CHAT_PATH, "/v1beta/openai"),
    server_tools=("web_search",),
    hints=HINTS,
    logprobs=True,
    sample=lambda prompt: Written(CHAT_PATH, {"messages": [{"role": "user", "content": prompt}], "stream": True}),
    format=Format(
        "openai",
        marks=("choices=*",),
        text=(
            *(f"choices.*.delta.{name}" for name in ("content", "refusal", "reasoning_content", "reasoning")),
            "choices.*.delta.content.*.text",
            "choices.*.delta.content.*.thinking.*.text",
            "choices.*.text",
        ),
        ends=("choices.*.finish_reason",),
        fails=tuple(
            f"choices.*.finish_reason={why}" for why in ("error", "network_error", "insufficient_system_resource")
        ),
        other=("choices.*.delta.tool_calls", "choices.*.delta.reasoning_details"),
    ),
)


CHAT_API = Api("openai", check, read, ChatEncoder, error_body)
