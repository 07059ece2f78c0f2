"""What the rig sends: a client's request in each API, and a vendor's frames in each dialect.

Each control character is a placeholder that the rig fills in (`Hole` in streamrig/rig.h).
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.answers import APIS
from bench.scenarios import Scenario

TOKEN, PADDING, BLANKS, COUNT, WHOLE_TEXT, FRAME_END = "\1\2\3\4\5\6"
# Each prompt starts with this. The rig writes the stream's parameters over the zeros (PLAN_FORMAT in rig.h).
MARK = "rig-stream-00000.0000000000.0000000.000000.0"
ROUNDS = 90  # A round is a tool call and its result. With the task, these make 181 messages.
TOOLS = 30

# What the OpenAI SDK for Python sends with every call. A proxy must parse them all.
SDK_HEADERS = {
    "Accept-Encoding": "gzip, deflate",
    "Connection": "keep-alive",
    "Accept": "application/json",
    "User-Agent": "OpenAI/Python 2.15.0",
    "X-Stainless-Lang": "python",
    "X-Stainless-Package-Version": "2.15.0",
    "X-Stainless-OS": "Linux",
    "X-Stainless-Arch": "x64",
    "X-Stainless-Runtime": "CPython",
    "X-Stainless-Runtime-Version": "3.11.7",
    "X-Stainless-Async": "false",
    "x-stainless-retry-count": "0",
    "x-stainless-read-timeout": "600",
}

Json = dict[str, Any]
Frames = tuple[list[str], str, list[str]]  # The opening frames, one token's frame, and the closing frames.


def _json(document: Json, separators: tuple[str, str] = (",", ":")) -> str:
    text = json.dumps(document, separators=separators).replace('"\\u0004"', COUNT)
    for hole in TOKEN, PADDING, WHOLE_TEXT:
        text = text.replace(f"\\u{ord(hole):04x}", hole)
    return text


def _openai(channel: str) -> Frames:
    def frame(delta: Json, finish: str | None = None, **more: Any) -> str:
        head = {"id": "chatcmpl-9f2b7c1e5a8d4f60b3", "object": "chat.completion.chunk", "created": 1767225600}
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return f"data: {_json(head | {'model': 'rig', 'system_fingerprint': 'fp_rig', 'choices': [choice]} | more)}\n\n"

    call = {"index": 0, "id": "call_Xq3v", "type": "function", "function": {"name": "write", "arguments": ""}}
    deltas: dict[str, tuple[Json, Json]] = {
        "text": ({"content": ""}, {"content": TOKEN}),
        "reasoning": ({"content": ""}, {"content": None, "reasoning_content": TOKEN}),
        "arguments": ({"tool_calls": [call]}, {"tool_calls": [{"index": 0, "function": {"arguments": TOKEN}}]}),
    }
    first, delta = deltas[channel]
    usage = {"prompt_tokens": 9, "completion_tokens": COUNT, "total_tokens": COUNT}
    last = frame({}, "tool_calls" if channel == "arguments" else "stop", usage=usage)
    return [frame({"role": "assistant"} | first)], frame(delta, obfuscation=PADDING), [last + "data: [DONE]\n\n"]


def _openai_document() -> str:
    message = {"role": "assistant", "content": WHOLE_TEXT, "refusal": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    head = {"id": "chatcmpl-9f2b7c1e5a8d4f60b3", "object": "chat.completion", "created": 1767225600, "model": "rig"}
    usage = {"prompt_tokens": 9, "completion_tokens": COUNT, "total_tokens": COUNT}
    return _json(head | {"choices": [choice], "usage": usage, "system_fingerprint": "fp_rig"})


def _anthropic(channel: str) -> Frames:
    def frame(kind: str, **members: Any) -> str:
        return f"event: {kind}\ndata: {_json({'type': kind} | members)[:-1]}{BLANKS}}}\n\n"

    block, delta = {
        "text": ({"type": "text", "text": ""}, {"type": "text_delta", "text": TOKEN}),
        "reasoning": ({"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": TOKEN}),
        "arguments": (
            {"type": "tool_use", "id": "toolu_01Xq3v", "name": "write", "input": {}},
            {"type": "input_json_delta", "partial_json": TOKEN},
        ),
    }[channel]
    message = {"id": "msg_01MyidfNbi7uY1Lb3ERn9pVi", "type": "message", "role": "assistant", "model": "rig"}
    empty: Json = {"content": [], "stop_reason": None, "usage": {"input_tokens": 9, "output_tokens": 1}}
    stop = {"stop_reason": "tool_use" if channel == "arguments" else "end_turn", "stop_sequence": None}
    return (
        [frame("message_start", message=message | empty), frame("content_block_start", index=0, content_block=block)],
        frame("content_block_delta", index=0, delta=delta),
        [
            frame("content_block_stop", index=0),
            frame("message_delta", delta=stop, usage={"output_tokens": COUNT}),
            frame("message_stop"),
        ],
    )


def _responses(channel: str) -> Frames:
    def frame(kind: str, **members: Any) -> str:
        document = {"type": f"response.{kind}", **members, "sequence_number": COUNT}
        return f"event: response.{kind}\ndata: {_json(document)}\n\n"

    def item(text: str) -> Json:
        items: dict[str, Json] = {
            "text": {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]},
            "reasoning": {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]},
            "arguments": {"type": "function_call", "call_id": "call_Xq3v", "name": "write", "arguments": text},
        }
        return {"id": item_id} | items[channel]

    item_id = "msg_01e6373e5adbe54d0169fb7ca31df8819daa4ef9c711ff96e0"
    kinds: dict[str, tuple[str, Json]] = {
        "text": ("output_text.delta", {"content_index": 0, "logprobs": []}),
        "reasoning": ("reasoning_summary_text.delta", {"summary_index": 0}),
        "arguments": ("function_call_arguments.delta", {}),
    }
    kind, place = kinds[channel]
    response = {"id": "resp_01e6373e5adbe54d0169fb7ca2cd48", "object": "response", "model": "rig"}
    usage = {"input_tokens": 9, "output_tokens": COUNT, "total_tokens": COUNT}
    return (
        [
            frame("created", response=response | {"status": "in_progress", "output": []}),
            frame("output_item.added", output_index=0, item=item("")),
        ],
        frame(kind, **place, delta=TOKEN, item_id=item_id, obfuscation=PADDING, output_index=0),
        [
            frame("output_item.done", output_index=0, item=item(WHOLE_TEXT)),
            frame(
                "completed", response=response | {"status": "completed", "output": [item(WHOLE_TEXT)], "usage": usage}
            ),
        ],
    )


def _gemini(channel: str) -> Frames:
    """Returns Gemini's frames. Gemini sends a tool call whole, so there are none for arguments."""

    def frame(part: Json, **more: Any) -> str:
        candidate = {"content": {"parts": [part], "role": "model"}, **more, "index": 0}
        usage = {"promptTokenCount": 9, "candidatesTokenCount": COUNT, "totalTokenCount": COUNT}
        usage["promptTokensDetails"] = [{"modality": "TEXT", "tokenCount": 9}]
        document = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "rig"}
        return f"data: {_json(document | {'responseId': '4NYZarKQLqm4jrEPh-7ZmQg'}, (',', ': '))}\r\n\r\n"

    parts: dict[str, Json] = {"text": {"text": TOKEN}, "reasoning": {"text": TOKEN, "thought": True}}
    return [], frame(parts[channel]), [frame({"text": ""}, finishReason="STOP")]


DIALECTS: dict[str, Callable[[str], Frames]] = {
    "openai": _openai,
    "anthropic": _anthropic,
    "responses": _responses,
    "gemini": _gemini,
}


def _filler(size: int) -> str:
    line = 'Each line of this prompt is as dull as the last, and "quotes" a word.\n'
    return line * (size // len(json.dumps(line)[1:-1]))


def _source_file(size: int) -> str:
    lines = '    12\tdef größe(path):\n    13\t\treturn len(open(path + "\\\\data.txt").read())  # → bytes\n'
    return lines * (size // len(json.dumps(lines, ensure_ascii=False).encode()))


def _tools(api: str) -> list[Json]:
    fields = {name: {"type": "string", "description": f"The {name} to use."} for name in ("path", "text", "mode")}
    schema = {"type": "object", "properties": fields, "required": ["path"]}
    tools = [{"name": f"tool_{number}", "description": _filler(500)} for number in range(TOOLS)]
    if api == "messages":
        return [tool | {"input_schema": schema} for tool in tools]
    return [{"type": "function", "function": tool | {"parameters": schema}} for tool in tools]


def _round(api: str, number: int, result: str) -> list[Json]:
    call_id = f"call_{number:08}"
    name = f"tool_{number % TOOLS}"
    arguments = {"path": f"src/file_{number}.py"}
    remark = "I will read the next file."
    if api == "messages":
        use = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": remark}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": remark, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def request_body(
    api: str, prompt_bytes: int = 0, history: bool = False, model: str = "rig", stream: bool = True
) -> str:
    """Returns a request. Its prompt is one text or, with `history`, an agent's tools, calls and results."""
    prompt = MARK + ("" if history else _filler(prompt_bytes))
    if api == "gemini":
        return json.dumps({"contents": [{"role": "user", "parts": [{"text": prompt}]}]})
    body: Json = {"model": model, "stream": True} if stream else {"model": model}
    if api == "responses":
        return json.dumps(body | {"input": prompt, "store": False})
    body |= {"max_tokens": 99999, "messages": [{"role": "user", "content": prompt}]}
    if history:
        result = _source_file(prompt_bytes // ROUNDS - 200)  # The rest of a round takes about 200 bytes.
        body["messages"] += [message for number in range(ROUNDS) for message in _round(api, number, result)]
        body["tools"] = _tools(api)
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class Address:
    """Where the clients send their requests, and what they call themselves and the model."""

    host: str = "127.0.0.1"
    port: int = 0
    tls: bool = False
    prefix: str = ""  # The prefix goes before the API's own path.
    model: str = "rig"
    token: str = ""


def _request(scenario: Scenario, address: Address, body: str) -> str:
    path = address.prefix + ("/v1/tickets" if scenario.tickets else APIS[scenario.way.api].path)
    host = f"[{address.host}]" if ":" in address.host else address.host
    headers = {"Host": f"{host}:{address.port}", "Authorization": f"Bearer {address.token}"}
    headers |= SDK_HEADERS if scenario.unstreamed else {}
    headers |= {"Content-Type": "application/json", "Content-Length": str(len(body.encode()))}
    return "\r\n".join([f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", body])


def write_script(scenario: Scenario, folder: Path, address: Address) -> None:
    way = scenario.way
    opening, token, closing = DIALECTS[way.dialect](way.channel)
    load = request_body(way.api, scenario.prompt_bytes, scenario.history, address.model, not scenario.unstreamed)
    parts = {
        "request": _request(scenario, address, load),
        "probe": _request(scenario, address, request_body(way.api, model=address.model)),
        "document": _openai_document() + FRAME_END if way.dialect == "openai" else "",
        "opening": "".join(frame + FRAME_END for frame in opening),
        "token": token + FRAME_END,
        "closing": "".join(frame + FRAME_END for frame in closing),
    }
    for name, text in parts.items():
        (folder / f"{name}.script").write_bytes(text.encode())
