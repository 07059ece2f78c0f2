"""Tools that the client runs, but whose parameters it does not send, since its own vendor's models know them."""

from rawproxy.llm.request import Json, Tool


def _object(required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required.split()}


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _one_of(words: str) -> Json:
    return {"type": "string", "enum": words.split()}


def _integers(description: str) -> Json:
    return {"type": "array", "items": {"type": "integer"}, "description": description}


_INTEGER = {"type": "integer"}
_STRINGS = {"type": "array", "items": {"type": "string"}}
_EDITS = {
    "path": _text("The file or directory."),
    "view_range": _integers("For view: the first and last line."),
    "file_text": _text("For create: the whole file."),
    "old_str": _text("For str_replace: text that occurs exactly once."),
    "new_str": _text("For str_replace: what takes its place."),
    "insert_line": _INTEGER | {"description": "For insert: the line to insert after, or 0."},
    "insert_text": _text("For insert: the new lines."),
}
_ACTIONS = (
    "screenshot cursor_position mouse_move left_click right_click middle_click double_click triple_click "
    "left_click_drag left_mouse_down left_mouse_up scroll type key hold_key wait"
)

# Anthropic's tools, by their type without its date.
ANTHROPIC = {
    "bash": Tool(
        "bash",
        "Runs a command in a bash session that lasts between calls.",
        _object("", command=_text("The command."), restart={"type": "boolean", "description": "Start a new session."}),
    ),
    "text_editor": Tool(
        "str_replace_based_edit_tool",
        "Views, creates and edits files.",
        _object("command path", command=_one_of("view create str_replace insert"), **_EDITS),
    ),
    "memory": Tool(
        "memory",
        "Keeps notes between conversations, as files under /memories. View that directory before you start a task.",
        _object(
            "command",
            command=_one_of("view create str_replace insert delete rename"),
            **_EDITS,
            old_path=_text("For rename: the present path."),
            new_path=_text("For rename: the new one."),
        ),
    ),
    "computer": Tool(
        "computer",
        "Works a computer's mouse and keyboard, and takes screenshots.",
        _object(
            "action",
            action=_one_of(_ACTIONS),
            coordinate=_integers("x and y, in pixels from the top left."),
            start_coordinate=_integers("Where a drag starts."),
            text=_text("What to type, or the keys to press, such as ctrl+s."),
            scroll_direction=_one_of("up down left right"),
            scroll_amount=_INTEGER,
            duration={"type": "number", "description": "Seconds to wait, or to hold a key."},
        ),
    ),
}
# OpenAI's tools, by their type.
OPENAI = {
    "shell": Tool(
        "shell",
        "Runs shell commands, one after another.",
        _object("commands", commands=_STRINGS, timeout_ms=_INTEGER, max_output_length=_INTEGER),
    ),
    "local_shell": Tool(
        "local_shell",
        "Runs a program. `command` is its name and arguments.",
        _object(
            "type command env",
            type=_one_of("exec"),
            command=_STRINGS,
            env={"type": "object", "description": "Environment variables to add."},
            working_directory=_text("Where to run it."),
            timeout_ms=_INTEGER,
        ),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Creates, changes or deletes one file.",
        _object(
            "type path",
            type=_one_of("create_file update_file delete_file"),
            path=_text("The file."),
            diff=_text(
                "To create: every line, each after a +. To update: hunks that each open with a line @@, "
                "and whose lines start with a space (context), - or +."
            ),
        ),
    ),
}
# In Responses, a call to one of these tools is an item of the type NAME_call, with its arguments in this member.
OPENAI_ARGUMENTS = {"shell": "action", "local_shell": "action", "apply_patch": "operation", "tool_search": "arguments"}
