"""Reads the call markup of the open model families."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rawproxy.llm.jsonio import dumps
from rawproxy.llm.text_calls.offered import Offered

MAX_CALLS = 128
MAX_PYTHON_CHARS = 256 * 1024  # The limit is low since `ast.parse` takes a hundred times the memory of its input.

# DeepSeek's tags have this mark. Its bars may come doubled, or as ASCII.
_DSML_MARKS = ("｜DSML｜", "｜｜DSML｜｜", "|DSML|", "||DSML||")
_DSML_MARK = "(?:{})".format("|".join(map(re.escape, _DSML_MARKS)))
_DSML = f"{_DSML_MARK}?"
_DSML_PARAMETER = (
    rf'\s*<{_DSML}parameter name="?(?P<key>[^">]+)"?(?: string="(?P<is_string>\w+)")?>'
    rf"(?P<value>.*?)</{_DSML}parameter>"
)

# The tags that stand around one call or several, each with its closing tag.
WRAPPERS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, GLM, Granite 4, MiMo, Nemotron 3
    "<tool_calls>": "</tool_calls>",  # Hunyuan, Jamba
    "<function_call>": "</function_call>",  # Qwen2.5-Coder
    "<tools>": "</tools>",  # Qwen2.5-Coder
    "<function_calls>": "</function_calls>",  # Olmo
    "<TOOLCALL>": "</TOOLCALL>",  # Nemotron
    "<seed:tool_call>": "</seed:tool_call>",
    "<minimax:tool_call>": "</minimax:tool_call>",
    "<longcat_tool_call>": "</longcat_tool_call>",
    **{f"<{mark}function_calls>": f"</{mark}function_calls>" for mark in _DSML_MARKS},  # DeepSeek V3.2
    **{f"<{mark}tool_calls>": f"</{mark}tool_calls>" for mark in _DSML_MARKS},  # DeepSeek V4
    "<｜tool▁calls▁begin｜>": "<｜tool▁calls▁end｜>",  # DeepSeek V3 and R1
    "<｜tool▁call▁begin｜>": "<｜tool▁call▁end｜>",
    "<|tool_calls_section_begin|>": "<|tool_calls_section_end|>",  # Kimi
    "<|tool_call_begin|>": "<|tool_call_end|>",
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<start_function_call>": "<end_function_call>",  # FunctionGemma
    "<|python_start|>": "<|python_end|>",  # Llama 4
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM
    "<|action_start|><|plugin|>": "<|action_end|>",  # InternLM
    "<|START_ACTION|>": "<|END_ACTION|>",  # Command
}
# These come before calls and need no closing tag: Mistral's, Llama 3's, Granite 3's and Phi's.
PREFIXES = ("[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>", "functools")
# A server that parses some of the markup may leave these behind.
_LEFTOVERS = ("</tool_call>", "<|/tool_call|>", "<|eom_id|>", "<|eot_id|>", "<|call|>", ";")
# A call may begin with one of these, with no tag around it.
_SELF_CONTAINED = (
    "<function=",
    "<invoke name=",
    "<|start|>assistant",
    "<|channel|>",
    *(f"<{mark}" for mark in _DSML_MARKS),
)
OPENINGS = (*WRAPPERS, *PREFIXES[:-1], *_SELF_CONTAINED)
OPENING_CHARS = (b"<", b"[")  # Every opening tag begins with one of these.

_NAME = r"(?:functions\.)?([\w.:-]{1,256}?)"
_BLANKS = re.compile(r"\s*")
_TAG = re.compile("|".join(map(re.escape, (*WRAPPERS, *WRAPPERS.values(), *PREFIXES, *_LEFTOVERS))))
_decode_json = json.JSONDecoder(strict=False, parse_constant=lambda name: int(name)).raw_decode  # It refuses NaN.


class TextCall(NamedTuple):
    name: str
    arguments: str  # The arguments are the text of a JSON object.


class MarkupReader:
    """Reads the calls that begin at one place in a text."""

    __slots__ = ("_at", "_found", "_offered", "_text")

    def __init__(self, text: str, start: int, offered: Offered) -> None:
        self._text = text
        self._at = start
        self._offered = offered
        self._found: list[tuple[Any, Any]] = []  # Each call's name and arguments.

    def read(self) -> tuple[list[TextCall], int]:
        """Returns the calls, and where their markup ends.

        The list is empty unless all of the markup is complete and names only tools that the request offers.
        """
        try:
            self._read_all()
            calls = [self._checked(name, arguments) for name, arguments in self._found]
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError, OverflowError):
            return [], self._at
        return calls, self._at

    def _read_all(self) -> None:
        closers: list[str] = []
        # If the text opens with no tag, it must open with a bare call in JSON or Python, as Llama writes them.
        expects_call = not self._text.startswith(OPENINGS, self._at)
        has_prefix = False
        while self._skip(_BLANKS.pattern) and self._at < len(self._text) and len(self._found) <= MAX_CALLS:
            if tag := self._skip(_TAG.pattern):
                if closers and tag[0] == closers[-1]:
                    closers.pop()
                elif tag[0] in WRAPPERS:
                    closers.append(WRAPPERS[tag[0]])
                elif tag[0] in PREFIXES:
                    expects_call = has_prefix = True
                elif tag[0] == ";":
                    expects_call = has_prefix
                elif tag[0] not in _LEFTOVERS:
                    raise ValueError("a closing tag that nothing opened")
            elif closers or expects_call or self._text.startswith(_SELF_CONTAINED, self._at):
                self._read_call(closers[-1] if closers else "")
                expects_call = False
            else:
                break
        if closers or expects_call or len(self._found) > MAX_CALLS:
            raise ValueError("the markup is not complete")

    def _read_call(self, closer: str) -> None:
        for pattern, read_arguments in _NAMED_FORMS:
            if opening := self._skip(pattern):
                self._found.append((opening[1], read_arguments(self, opening[1])))
                return
        if self._peek(r"\[?\s*\{"):
            self._read_json_calls()
        else:
            self._read_python_calls(closer)

    def _read_json_calls(self) -> None:
        value = self._json()
        for call in value if isinstance(value, list) else [value]:
            spec = dict(dict(call).get("function") or call)
            name = spec.get("name") or spec["tool_name"]
            arguments = spec.get("arguments", spec.get("parameters", {}))
            if spec.keys() - {"name", "tool_name", "arguments", "parameters", "type", "id", "tool_call_id"}:
                raise ValueError("this describes a tool, and does not call it")
            self._found.append((name, _decode_json(arguments)[0] if isinstance(arguments, str) else arguments))

    def _read_python_calls(self, closer: str) -> None:
        """Reads `[f(a=1), g()]`, or one call on each line. Nothing is run: every argument must be a literal."""
        end = self._text.index(closer, self._at) if closer else len(self._text)
        if end - self._at > MAX_PYTHON_CHARS:
            raise ValueError("too long")
        for statement in ast.parse(self._text[self._at : end].strip()).body:
            value = statement.value if isinstance(statement, ast.Expr) else None
            for call in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                    raise ValueError("not a call with named arguments")
                arguments = {each.arg: _literal(each.value) for each in call.keywords}
                self._found.append((ast.unparse(call.func), arguments))
        self._at = end

    def _json_arguments(self, name: str) -> Any:
        is_fenced = self._skip(r"\s*```(?:json)?")
        arguments = self._json()
        if is_fenced:
            self._need(r"\s*```")
        return arguments

    def _function_arguments(self, name: str) -> Any:
        """Reads the rest of a `<function=NAME>` element. Qwen and Seed put elements in it, and Llama puts JSON."""
        if self._peek(r"\s*\{"):
            arguments = self._json()
        else:
            arguments = self._elements(name, r"\s*<parameter=(?P<key>[^>\s]+)>\n?(?P<value>.*?)\n?</parameter>")
        self._need(r"\s*</function>")
        return arguments

    def _invoke_arguments(self, name: str) -> Any:
        """Reads the rest of an `<invoke>` element, as MiniMax and DeepSeek write it."""
        arguments = self._elements(name, _DSML_PARAMETER)
        self._need(rf"\s*</{_DSML}invoke>")
        return arguments

    def _element_arguments(self, name: str) -> Any:
        """Reads the rest of an element that DeepSeek has named after the tool. Its parameters may be named so too."""
        arguments = self._elements(name, _DSML_PARAMETER)
        arguments |= self._elements(name, rf"\s*<{_DSML}(?P<key>[\w.-]+)>(?P<value>.*?)</{_DSML}(?P=key)>")
        self._need(rf"\s*</{_DSML}(?:{re.escape(name)}|invoke)>")
        return arguments

    def _key_value_arguments(self, name: str) -> Any:
        return self._elements(name, r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>")

    def _gemma_arguments(self, name: str) -> Any:
        """Reads Gemma's arguments: JSON with bare keys, and with a special token for quotation marks."""
        body = self._need(r"(\{.*?\})(?=<tool_call\|>|<end_function_call>)")[1]
        pieces = re.split(r'<\|"\|>|<escape>', body)
        pieces[::2] = [re.sub(r"([\w.-]+):", r'"\1":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        return json.loads("".join(pieces), parse_constant=int)

    def _elements(self, name: str, pattern: str) -> dict[str, Any]:
        """Reads parameters whose values are bare text. The tool's schema says which of them are strings."""
        arguments = {}
        while element := self._skip(pattern):
            stated = element.groupdict().get("is_string")
            is_string = stated == "true" if stated else self._offered[name].get(element["key"], False)
            arguments[element["key"]] = element["value"] if is_string else _typed(element["value"])
        return arguments

    def _checked(self, name: Any, arguments: Any) -> TextCall:
        if name not in self._offered or not isinstance(arguments, dict):
            raise ValueError("no such tool")
        return TextCall(name, dumps(arguments).decode())

    def _json(self) -> Any:
        self._skip(_BLANKS.pattern)
        value, self._at = _decode_json(self._text, self._at)
        return value

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, self._at)

    def _skip(self, pattern: str) -> re.Match[str] | None:
        if match := self._peek(pattern):
            self._at = match.end()
        return match

    def _need(self, pattern: str) -> re.Match[str]:
        if match := self._skip(pattern):
            return match
        raise ValueError("the markup is not complete")


# The forms that begin with the tool's name, each with the method that reads what follows it.
_NAMED_FORMS: tuple[tuple[str, Callable[[MarkupReader, str], Any]], ...] = (
    (rf"<function={_NAME}>", MarkupReader._function_arguments),
    (rf'<{_DSML}invoke name="?{_NAME}"?>', MarkupReader._invoke_arguments),
    (rf"<{_DSML_MARK}{_NAME}>", MarkupReader._element_arguments),
    (rf"function<｜tool▁sep｜>{_NAME}(?=\n)", MarkupReader._json_arguments),  # DeepSeek V3 and R1
    (rf"{_NAME}<｜tool▁sep｜>", MarkupReader._json_arguments),  # DeepSeek V3.1
    (rf"{_NAME}:\d+\s*<\|tool_call_argument_begin\|>", MarkupReader._json_arguments),  # Kimi
    (rf"call:{_NAME}(?=\{{)", MarkupReader._gemma_arguments),
    (rf"{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\s*\{{))", MarkupReader._json_arguments),  # Mistral
    (rf"{_NAME}(?=\s*(?:<arg_key>|</tool_call>))", MarkupReader._key_value_arguments),  # GLM
    (
        rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to={_NAME}(?![\w.:-])[^{{\n]{{0,80}}<\|message\|>",  # gpt-oss
        MarkupReader._json_arguments,
    ),
)


def _typed(text: str) -> Any:
    """Reads a value that is not declared to be a string. Models write such values as JSON, or as Python."""
    bare = text.strip()
    try:
        value, end = _decode_json(bare)
        if end == len(bare):
            return value
    except ValueError:
        pass
    try:
        is_python = bare in ("True", "False", "None") or (bare.startswith(("[", "{")) and len(bare) < MAX_PYTHON_CHARS)
        return ast.literal_eval(bare) if is_python else text
    except (ValueError, SyntaxError):
        return text


def _literal(node: ast.expr) -> Any:
    constants = {"true": True, "false": False, "null": None}
    return constants[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node)
