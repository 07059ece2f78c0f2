"""Seeded tool conversations, sound or worn, in each client API; and their way to a strict vendor, with repairs."""

import copy
import functools
import json
from dataclasses import dataclass, replace

from rawproxy.config import repairs as shipped
from rawproxy.config.models import model_table
from rawproxy.llm.endpoints.table import ENDPOINTS, GEMINI_ENDPOINTS
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.profile import Profile
from rawproxy.routing.repairs import LearnedRepairs, Repairs, worth_trying
from tests.llm.drive import CHAT, MESSAGES, RESPONSES
from tests.support.strict import refusal

WAYS_IN = {
    "openai": ENDPOINTS[CHAT],
    "anthropic": ENDPOINTS[MESSAGES],
    "responses": ENDPOINTS[RESPONSES],
    "gemini": replace(GEMINI_ENDPOINTS["generateContent"], model="asked"),
}
TARGETS = [
    ("openai", "openai", "gpt-4.1"),
    ("openai", "deepseek", "deepseek-v4-pro"),
    ("openai", "kimi", "kimi-k2.5"),
    ("openai", "mistral", "mistral-large-latest"),
    ("openai", "vllm", "Qwen/Qwen3.5-9B"),
    ("openai", "terse", "house-model"),
    ("responses", "openai", "gpt-5.6-sol"),
    ("anthropic", "anthropic", "claude-opus-5"),
    ("anthropic", "anthropic", "claude-haiku-4-5"),
    ("gemini", "gemini", "gemini-3.5-flash"),
    ("gemini", "vertex", "gemini-2.5-flash"),
    ("bedrock", "bedrock", "anthropic.claude-haiku-4-5"),
    ("bedrock", "bedrock", "meta.llama3-3-70b"),
    ("dashscope", "dashscope", "qwen-plus"),
    ("ollama", "ollama", "qwen3"),
]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
BROKEN_ARGUMENTS = ['{"a', "[]", "", "null", '"text"', '{"a":1}{"a":2}']
SUBJECT = ("", "p", "m")


@dataclass
class Piece:
    kind: str  # U is the user's text, A the assistant's, C a call and R its result.
    text: str  # For a call, its arguments.
    id: str = ""
    name: str = "read"


def sound(rng, rounds):
    """Every text is unique, so that it can be sought in what a vendor gets."""
    pieces = [Piece("U", "<start>")]
    for turn in range(rounds):
        ids = [f"call{turn:03}{number:02}" for number in range(rng.choice((0, 1, 1, 2, 3)))]
        if not ids or rng.random() < 0.4:
            pieces.append(Piece("A", f"<said {turn}>"))
        pieces += [Piece("C", json.dumps({"path": f"<{each}>"}), each) for each in ids]
        pieces += [Piece("R", f"<result of {each}>", each) for each in ids]
        if not ids or rng.random() < 0.2:
            pieces.append(Piece("U", f"<asked {turn}>"))
    return pieces


def worn(pieces, rng):
    pieces = copy.deepcopy(pieces)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        piece = pieces[at]
        match rng.choice(("drop", "double", "move", "empty", "break", "interrupt", "cut the start", "cut the end")):
            case "drop" if len(pieces) > 1:
                del pieces[at]
            case "double":
                pieces.insert(rng.choice((at, rng.randint(0, len(pieces)))), copy.copy(piece))
            case "move":
                pieces.insert(rng.randrange(len(pieces)), pieces.pop(at))
            case "empty":
                piece.text = rng.choice(("", " "))
            case "break" if piece.kind == "C" and rng.random() < 0.7:
                piece.text = rng.choice(BROKEN_ARGUMENTS)
            case "break":
                setattr(piece, *rng.choice((("id", ""), ("id", "other:1"), ("name", ""), ("name", "no such"))))
            case "interrupt":
                pieces.insert(at, Piece("U", f"<stop {len(pieces)} {at}>"))
            case "cut the start":
                del pieces[:at]
            case "cut the end":
                del pieces[at + 1 :]
    return pieces


def from_letters(letters):
    """As in `U C1 C2 R1`."""
    return [
        Piece(word[0], '{"path":"a"}' if word[0] == "C" else f"<{word} {at}>", f"call0000{word[1:] or 0}")
        for at, word in enumerate(letters.split())
    ]


def request_in(api, pieces, schema=PATH):
    return _WRITERS[api](pieces, copy.deepcopy(schema))


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _chat(pieces, schema):
    messages = []
    for piece in pieces:
        if piece.kind == "C":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            call = {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.text}}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif piece.kind == "R":
            messages.append({"role": "tool", "tool_call_id": piece.id, "content": piece.text})
        else:
            messages.append({"role": "user" if piece.kind == "U" else "assistant", "content": piece.text})
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    return {"messages": [{"role": "system", "content": "Be brief."}, *messages], "tools": tools}


def _responses(pieces, schema):
    def item(piece):
        if piece.kind == "C":
            return {"type": "function_call", "call_id": piece.id, "name": piece.name, "arguments": piece.text}
        if piece.kind == "R":
            return {"type": "function_call_output", "call_id": piece.id, "output": piece.text}
        return {"role": "user" if piece.kind == "U" else "assistant", "content": piece.text}

    tools = [{"type": "function", "name": "read", "parameters": schema}]
    return {"instructions": "Be brief.", "input": list(map(item, pieces)), "tools": tools, "store": False}


def _turns(pieces, assistant, member, block):
    turns = []
    for piece in pieces:
        role = assistant if piece.kind in "AC" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, member: []})
        turns[-1][member].append(block(piece))
    return turns


def _messages(pieces, schema):
    def block(piece):
        if piece.kind == "C":
            return {"type": "tool_use", "id": piece.id, "name": piece.name, "input": _parsed(piece.text)}
        if piece.kind == "R":
            return {"type": "tool_result", "tool_use_id": piece.id, "content": piece.text}
        return {"type": "text", "text": piece.text}

    messages = _turns(pieces, "assistant", "content", block)
    tools = [{"name": "read", "input_schema": schema}]
    return {"system": "Be brief.", "messages": messages, "tools": tools, "max_tokens": 100}


def _gemini(pieces, schema):
    has_ids = len(pieces) % 2  # This API's clients differ in that.

    def part(piece):
        named = {"name": piece.name} | ({"id": piece.id} if has_ids else {})
        if piece.kind == "C":
            return {"functionCall": named | {"args": _parsed(piece.text)}}
        if piece.kind == "R":
            return {"functionResponse": named | {"response": {"output": piece.text}}}
        return {"text": piece.text}

    tools = [{"functionDeclarations": [{"name": "read", "parametersJsonSchema": schema}]}]
    system = {"parts": [{"text": "Be brief."}]}
    return {"systemInstruction": system, "contents": _turns(pieces, "model", "parts", part), "tools": tools}


_WRITERS = {"openai": _chat, "responses": _responses, "anthropic": _messages, "gemini": _gemini}


@functools.cache
def profile_of(dialect, vendor):
    errors = ErrorTable(rules=shipped.rules_with(None))
    return Profile(errors, ask_usage=False, vendor=vendor, models=model_table(dialect, vendor, {}, {}))


def tries(api, body, target):
    """Each request that the target gets, as the gateway would repair it. Fails unless the last one is accepted."""
    dialect, vendor, model = target
    profile = profile_of(dialect, vendor)
    call = WAYS_IN[api].parse(json.dumps({"model": "asked"} | body).encode(), {})
    repairs = Repairs(LearnedRepairs())

    def write(*more):
        return call.prepare({dialect: profile}, model, frozenset(), False, repairs=(*repairs.made(SUBJECT), *more))

    sent = [write()]
    while refused := refusal(dialect, model, json.loads(sent[-1].body), vendor):
        failure = profile.errors.classify(*refused)
        for repair in worth_trying(failure, may_be_plain=True):
            if repairs.may_try(SUBJECT, repair) and (outbound := write(repair)).body != sent[-1].body:
                repairs.add(SUBJECT, [repair], failure)
                sent.append(outbound)
                break
        else:
            raise AssertionError(f"{failure.message}\nasked: {json.dumps(body)}\nsent: {sent[-1].body.decode()}")
    return sent
