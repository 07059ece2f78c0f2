"""Describes OpenAI's Responses API to the rest of the gateway."""

from rawproxy.llm.formats.chat.description import base_path
from rawproxy.llm.formats.common.description import Api, Dialect, Format
from rawproxy.llm.formats.common.layout import Layout
from rawproxy.llm.formats.common.openai import error_body
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.responses.decode import ResponsesDecoder
from rawproxy.llm.formats.responses.encode import ResponsesEncoder
from rawproxy.llm.formats.responses.read_request import (
    check,
    is_pinned,
    read,
)
from rawproxy.llm.formats.responses.relay import ResponsesRelay
from rawproxy.llm.formats.responses.write_request import RESPONSES_PATH, SERVER_TOOLS, write

# Codex's headers tell OpenAI which form its request has, and which server holds its conversation's cache.
_CODEX_HEADERS = ("session-id", "session_id", "thread-id", "x-codex-*", "x-openai-internal-*", "x-openai-subagent")


RESPONSES_DIALECT = Dialect(
    name="responses",
    form="responses",
    layout=Layout(
        fields={
            "max_tokens": "max_output_tokens",
            "effort": "reasoning.effort",
            "summary": "reasoning.summary",
            "verbosity": "text.verbosity",
            "answer": "text.format",
            "answer_spec": "text.format",
            "answer_schema": "text.format.schema",
        },
        lacks=("stop",),
        turns="input",
        tools="tools.*function tools.*namespace.tools.*function",
        schema="parameters",
        calls="input.*function_call",
        arguments="arguments",
        names="tool_choice.name tool_choice.tools.*function.name",
        ids="input.*.call_id",
        text=lambda text: {"type": "input_text", "text": text},
    ),
    write=write,
    decoder=lambda reading: ResponsesRelay(reading) if reading.same_dialect else ResponsesDecoder(reading),
    client_headers=dict.fromkeys(("openai-beta", *_CODEX_HEADERS)),
    base_path=base_path,
    endpoint=RESPONSES_PATH,
    telltales=(RESPONSES_PATH,),
    server_tools=tuple(SERVER_TOOLS),
    search_limits=("allowed_domains",),
    logprobs=True,
    media_in_results=True,
    sample=lambda prompt: Written(RESPONSES_PATH, {"input": prompt, "stream": True}),
    format=Format(
        "responses",
        marks=("type=response.*",),
        text=("delta",),
        ends=("type=response.completed", "type=response.incomplete"),
        fails=("type=response.failed",),
        only_if=tuple(
            f"type=response.{part}.delta"
            for part in ("output_text", "refusal", "reasoning_text", "reasoning_summary_text")
        ),
    ),
)


RESPONSES_API = Api("responses", check, read, ResponsesEncoder, error_body, is_pinned)
