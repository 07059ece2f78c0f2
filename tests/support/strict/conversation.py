"""What a mock model is asked, in no dialect."""

import json
from dataclasses import dataclass, field

from tests.support.strict.rules.common import blocks


@dataclass
class Tool:
    name: str
    description: str = ""
    schema: dict | None = None
    namespace: str | None = None
    free_text: bool = False


@dataclass
class PastCall:
    id: str | None
    name: str
    arguments: dict | str
    result: str | None = None


@dataclass
class Turn:
    role: str  # system, user, assistant or tool
    text: str


@dataclass
class Conversation:
    dialect: str
    vendor: str
    model: str
    body: dict
    tools: list[Tool] = field(default_factory=list)
    can_search: bool = False  # whether the vendor's own web search is offered
    turns: list[Turn] = field(default_factory=list)
    calls: list[PastCall] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)  # The earlier thoughts that the client sent back.

    @property
    def system(self):
        return "\n".join(turn.text for turn in self.turns if turn.role == "system")

    @property
    def text(self):
        """The text of every turn, including tools' results."""
        return "\n".join(turn.text for turn in self.turns)

    @property
    def tokens(self):
        return len(json.dumps(self.body, ensure_ascii=False)) // 4

    def tool(self, name):
        """Returns the offered tool with this name, or else one whose name ends in it, as a namespaced tool's does."""
        exact = [tool for tool in self.tools if tool.name == name]
        prefixed = [tool for tool in self.tools if tool.name.endswith((f"_{name}", f".{name}"))]
        return next(iter(exact + prefixed), None)

    def said(self, role, content):
        if text := text_of(content):
            self.turns.append(Turn("system" if role == "developer" else role, text))

    def called(self, call_id, name, arguments):
        self.calls.append(PastCall(call_id, name, arguments))

    def returned(self, call_id, content, name=None):
        """Records a tool's result. Gemini's calls may have no ids, and are then matched by name, in order."""
        waiting = [call for call in self.calls if call.result is None]
        fitting = [call for call in waiting if call_id and call.id == call_id] or [c for c in waiting if c.name == name]
        for call in fitting[:1]:
            call.result = text_of(content)
        self.said("tool", content)


def text_of(content):
    return "\n".join(block["text"] for block in blocks(content) if block.get("text"))


def parsed(arguments):
    """Parses a past call's arguments if they are JSON. Vendors accept them even if they are not."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
