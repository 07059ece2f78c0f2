"""Describes DashScope's native API to the rest of the gateway."""

import re

from rawproxy.llm.formats.common.description import Dialect, Format
from rawproxy.llm.formats.common.layout import chat_layout, untyped_text
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.dashscope.decode import DashScopeDecoder
from rawproxy.llm.formats.dashscope.write_request import write


def _sample(prompt: str) -> Written:
    body = {"input": {"messages": [{"role": "user", "content": prompt}]}, "parameters": {"incremental_output": True}}
    return Written("-generation/generation", body, (("X-DashScope-SSE", "enable"),))


DASHSCOPE_DIALECT = Dialect(
    name="dashscope",
    form="dashscope",
    layout=chat_layout("input.messages", "parameters.", untyped_text, budget="parameters.thinking_budget"),
    write=write,
    decoder=DashScopeDecoder,
    base_path=lambda path, sharing: re.sub("/compatible-mode/v1$", "/api/v1", path) or "/api/v1",
    endpoint="/services/aigc/.*",
    server_tools=("web_search",),
    hints=("seed", "presence_penalty"),
    logprobs=True,
    sample=_sample,
    format=Format(
        "dashscope",
        marks=("output.choices", "output.finish_reason=*"),
        text=(
            "output.text",
            *(f"output.choices.*.message.{path}" for path in ("content", "content.*.text", "reasoning_content")),
        ),
        ends=("output.finish_reason", "output.choices.*.finish_reason"),
        other=("output.choices.*.message.tool_calls",),
        may_repeat=True,
    ),
)
