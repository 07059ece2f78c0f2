"""One tool call, in the markup that each family of models writes into its text."""

import json

ARGUMENTS = {"path": "12", "lines": 3}
JSON = json.dumps(ARGUMENTS)
QWEN = "<tool_call>\n<function=read>\n<parameter=path>\n12\n</parameter>\n<parameter=lines>\n3\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
MARKUP = {
    "qwen": QWEN,
    "qwen with no opening tag": QWEN.removeprefix("<tool_call>\n"),
    "hermes": f'<tool_call>\n{{"name": "read", "arguments": {JSON}}}\n</tool_call>',
    "glm": "<tool_call>read\n<arg_key>path</arg_key><arg_value>12</arg_value>\n"
    "<arg_key>lines</arg_key><arg_value>3</arg_value></tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="read">\n<parameter name="path">12</parameter>\n'
    '<parameter name="lines">3</parameter>\n</invoke>\n</minimax:tool_call>',
    "deepseek 3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>read\n```json\n{JSON}\n```"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek 4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="read">\n'
    '<｜DSML｜parameter name="path" string="true">12</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="lines" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    "deepseek 4, named after the tool": "<｜DSML｜read>\n <path>12</path>\n <lines>3</lines>\n</｜DSML｜read>",
    "kimi": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.read:0<|tool_call_argument_begin|>{JSON}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "mistral": f"[TOOL_CALLS]read[ARGS]{JSON}",
    "older mistral": f'[TOOL_CALLS] [{{"name": "read", "arguments": {JSON}}}]',
    "llama 3": f'<|python_tag|>{{"name": "read", "parameters": {JSON}}}',
    "llama 4": '<|python_start|>[read(path="12", lines=3)]<|python_end|>',
    "gemma": '<|tool_call>call:read{path:<|"|>12<|"|>,lines:3}<tool_call|>',
    "gpt-oss": f"<|channel|>commentary to=functions.read <|constrain|>json<|message|>{JSON}<|call|>",
}
MARKUP["deepseek 4 with doubled bars"] = MARKUP["deepseek 4"].replace("｜", "｜｜")
MARKUP["deepseek 4 in ASCII"] = MARKUP["deepseek 4"].replace("｜", "|")
