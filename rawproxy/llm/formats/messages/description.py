"""Describes Anthropic's Messages API to the rest of the gateway."""

from rawproxy.llm.formats.common.description import Api, Dialect, Format
from rawproxy.llm.formats.common.layout import Layout
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.messages.decode import MessagesDecoder
from rawproxy.llm.formats.messages.encode import MessagesEncoder, error_body
from rawproxy.llm.formats.messages.read_request import (
    check,
    is_pinned,
    read,
)
from rawproxy.llm.formats.messages.relay import MessagesRelay
from rawproxy.llm.formats.messages.write_request import MESSAGES_PATH, SERVER_TOOLS, VERSION, write


def _sample(prompt: str) -> Written:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "max_tokens": 1024}
    return Written("/messages", body, (("anthropic-version", VERSION),))


MESSAGES_DIALECT = Dialect(
    name="anthropic",
    form="anthropic",
    layout=Layout(
        fields={
            "stop": "stop_sequences",
            "reasoning": "thinking",
            "effort": "output_config.effort",
            "budget": "thinking.budget_tokens",
            "answer": "output_config.format",
            "answer_schema": "output_config.format.schema",
        },
        turns="messages",
        tools="tools.*",
        schema="input_schema",
        calls="messages.*.content.*tool_use",
        arguments="input",
        names="tool_choice.name messages.*.content.*tool_result.content.*tool_reference.tool_name",
        ids="messages.*.content.*tool_use.id messages.*.content.*tool_result.tool_use_id",
        system="system",
        any_tool={"type": "auto"},
        has_json_mode=False,
        turn_rules=("system_first", "alternate"),
    ),
    write=write,
    decoder=lambda reading: MessagesRelay(reading) if reading.same_dialect else MessagesDecoder(reading),
    client_headers={"anthropic-version": VERSION, "anthropic-beta": None},
    base_path=lambda path, sharing: path.removesuffix("/v1"),
    endpoint="/messages",
    telltales=(MESSAGES_PATH, "/anthropic", "/anthropic/v1"),
    server_tools=tuple(SERVER_TOOLS),
    search_limits=("allowed_domains", "blocked_domains"),
    hints=("top_k",),
    media_in_results=True,
    sample=_sample,
    format=Format(
        "anthropic",
        marks=("type=message_start", "type=content_block_*"),
        text=("delta.text", "delta.thinking"),
        ends=("type=message_stop",),
        other=("delta.partial_json=*", "delta.signature", "delta.citation"),
        only_if=("type=content_block_delta",),
    ),
)


MESSAGES_API = Api("anthropic", check, read, MessagesEncoder, error_body, is_pinned)
