"""The same request with many features, in each client's format."""

from tests.llm.drive import CHAT, MESSAGES, RESPONSES

OWN = {CHAT: "openai", MESSAGES: "anthropic", RESPONSES: "responses"}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
DATA_URL = f"data:image/png;base64,{PIXEL}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside"}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": SCHEMA}}
CITIES = {"call_1": "Oslo", "call_2": "Lima"}
# One conversation, as each API spells it.
FULL = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {
                "role": "user",
                "content": [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": DATA_URL}}],
            },
            {
                "role": "assistant",
                "content": "Checking.",
                "tool_calls": [
                    {
                        "id": key,
                        "type": "function",
                        "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'},
                    }
                    for key, city in CITIES.items()
                ],
            },
            *[{"role": "tool", "tool_call_id": key, "content": f"Rain in {city}"} for key, city in CITIES.items()],
            {"role": "user", "content": "And so?"},
        ],
        "tools": [CHAT_TOOL],
        "tool_choice": "auto",
        "max_completion_tokens": 777,
        "temperature": 0.25,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Where?"},
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "text": "Checking."},
                    *[
                        {"type": "tool_use", "id": key, "name": "weather", "input": {"city": city}}
                        for key, city in CITIES.items()
                    ],
                ],
            },
            {
                "role": "user",
                "content": [
                    *[
                        {"type": "tool_result", "tool_use_id": key, "content": f"Rain in {city}"}
                        for key, city in CITIES.items()
                    ],
                    {"type": "text", "text": "And so?"},
                ],
            },
        ],
        "tools": [WEATHER | {"input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "max_tokens": 777,
        "temperature": 0.25,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": DATA_URL}],
            },
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Checking."}]},
            *[
                {"type": "function_call", "call_id": key, "name": "weather", "arguments": f'{{"city":"{city}"}}'}
                for key, city in CITIES.items()
            ],
            *[
                {"type": "function_call_output", "call_id": key, "output": f"Rain in {city}"}
                for key, city in CITIES.items()
            ],
            {"role": "user", "content": "And so?"},
        ],
        "tools": [WEATHER | {"type": "function", "parameters": SCHEMA}],
        "tool_choice": "auto",
        "max_output_tokens": 777,
        "temperature": 0.25,
        "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
    },
}
