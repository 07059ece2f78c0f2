"""The description of Gemini's API."""

import dataclasses
import re
from collections.abc import Collection
from urllib.parse import quote

from msgspec.structs import replace

from rawproxy.llm.formats.common.description import Api, Dialect, Format
from rawproxy.llm.formats.common.layout import Layout, untyped_text
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.gemini.decode import (
    GeminiDecoder,
)
from rawproxy.llm.formats.gemini.encode import ArrayEncoder, GeminiEncoder
from rawproxy.llm.formats.gemini.errors import error_body
from rawproxy.llm.formats.gemini.read_request import check, is_pinned, read, wants_thoughts
from rawproxy.llm.formats.gemini.relay import GeminiRelay
from rawproxy.llm.formats.gemini.signatures import holds_ours
from rawproxy.llm.formats.gemini.write_request import SERVER_TOOLS, write

GEMINI_API = Api("gemini", check, read, GeminiEncoder, error_body, is_pinned, holds_ours, wants_thoughts)
GEMINI_ARRAY_API = dataclasses.replace(GEMINI_API, encoder=ArrayEncoder)


def _address(written: Written, model: str, stream: bool) -> Written:
    """Puts the model in the path, which so far holds only the method, such as `:countTokens`."""
    name = quote(model.removeprefix("publishers/google/").removeprefix("models/"), safe="")
    return replace(written, path=f"/models/{name}{written.path}")


def _base_path(path: str, sharing: Collection[str]) -> str:
    path = path.removesuffix("/v1") if len(sharing) > 1 else path
    if re.search(r"/projects/[^/]+/locations/[^/]+$", path):  # Vertex keeps Google's models under their publisher.
        return f"{path}/publishers/google"
    return path if re.search(r"/v[0-9]\w*(?:$|/projects/|/publishers/)", path) else f"{path}/v1beta"


_CONFIG_FIELDS = {
    "max_tokens": "maxOutputTokens",
    "stop": "stopSequences",
    "top_p": "topP",
    "top_k": "topK",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
    "reasoning": "thinkingConfig",
    "effort": "thinkingConfig.thinkingLevel",
    "budget": "thinkingConfig.thinkingBudget",
    "answer": "responseMimeType",
}


GEMINI_DIALECT = Dialect(
    name="gemini",
    form="gemini",
    layout=Layout(
        fields={name: f"generationConfig.{path}" for name, path in _CONFIG_FIELDS.items()}
        | {
            "answer_schema": "generationConfig.responseJsonSchema generationConfig.responseSchema",
            "tool_choice": "toolConfig.functionCallingConfig",
        },
        options="generationConfig.",
        turns="contents",
        tools="tools.*.functionDeclarations.*",
        schema="parametersJsonSchema parameters",
        calls="contents.*.parts.*.functionCall",
        arguments="args",
        names="toolConfig.functionCallingConfig.allowedFunctionNames.* contents.*.parts.*.functionResponse.name",
        ids="contents.*.parts.*.functionCall.id contents.*.parts.*.functionResponse.id",
        system="systemInstruction.parts",
        assistant="model",
        content="parts",
        bare_text=False,
        text=untyped_text,
        any_tool={"mode": "AUTO"},
        turn_rules=("system_first", "alternate"),
        streaming={},
        streaming_path=":streamGenerateContent?alt=sse",
    ),
    write=write,
    decoder=lambda reading: GeminiRelay(reading) if reading.same_dialect else GeminiDecoder(reading),
    address=_address,
    base_path=_base_path,
    endpoint=r"/models(?:/[^/]+:\w+)?",
    telltales=("/v1beta", ":generateContent", ":streamGenerateContent"),
    server_tools=tuple(SERVER_TOOLS),
    forces_server_tools=False,
    hints=("top_k", "seed"),
    logprobs=True,
    sample=lambda prompt: Written(
        ":streamGenerateContent", {"contents": [{"role": "user", "parts": [{"text": prompt}]}]}
    ),
    format=Format(
        "gemini",
        marks=("candidates", "promptFeedback"),
        text=("candidates.*.content.parts.*.text",),
        ends=("candidates.*.finishReason",),
        fails=("promptFeedback.blockReason",),
        other=("candidates.*.content.parts.*.functionCall",),
    ),
)
