"""Describes Bedrock's Converse API to the rest of the gateway."""

from msgspec.structs import replace

from rawproxy.llm.formats.bedrock.decode import SERVER_TOOLS, ConverseDecoder
from rawproxy.llm.formats.bedrock.write_request import (
    HEADERS,
    WHOLE_PATH,
    path_segment,
    write,
)
from rawproxy.llm.formats.common.description import Dialect
from rawproxy.llm.formats.common.layout import Layout, untyped_text
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.jsonio import dig, dumps


def _address(written: Written, model: str, stream: bool) -> Written:
    """Puts the model in the path, and turns the answer's schema into the JSON text that Converse wants.

    The schema stays an object until this last step, so that `fit` can change it.
    """
    spec = dig(written.body, ("outputConfig", "textFormat", "structure", "jsonSchema")) or {}
    if isinstance(spec.get("schema"), dict):
        spec["schema"] = dumps(spec["schema"]).decode()
    return replace(written, path=f"/model/{path_segment(model)}{written.path}", headers=HEADERS)


BEDROCK_DIALECT = Dialect(
    name="bedrock",
    form="bedrock",
    layout=Layout(
        fields={
            "max_tokens": "inferenceConfig.maxTokens",
            "stop": "inferenceConfig.stopSequences",
            "top_p": "inferenceConfig.topP",
            "thinking": "additionalModelRequestFields.thinking",
            "budget": "additionalModelRequestFields.thinking.budget_tokens",
            "tool_choice": "toolConfig.toolChoice",
            "answer": "outputConfig.textFormat",
            "answer_schema": "outputConfig.textFormat.structure.jsonSchema.schema",
        },
        options="inferenceConfig.",
        turns="messages",
        tools="toolConfig.tools.*.toolSpec",
        schema="inputSchema.json",
        calls="messages.*.content.*.toolUse",
        arguments="input",
        names="toolConfig.toolChoice.tool.name",
        ids="messages.*.content.*.toolUse.toolUseId messages.*.content.*.toolResult.toolUseId",
        system="system",
        bare_text=False,
        text=untyped_text,
        any_tool=None,
        has_json_mode=False,
        turn_rules=("system_first", "user_first", "alternate"),
    ),
    write=write,
    decoder=ConverseDecoder,
    address=_address,
    whole_path=WHOLE_PATH,
    server_tools=tuple(SERVER_TOOLS),
    forces_server_tools=False,
    media_in_results=True,
)
