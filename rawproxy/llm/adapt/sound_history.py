"""Makes any history sound, so that every vendor takes it.

Agents are interrupted and their histories are compacted, so calls lose their results and results lose their calls.
In a sound history no turn is empty, every call has an id of its own and a JSON object for arguments, and exactly one
result for each call comes directly after it. Nothing that a user or a tool said is lost on the way there. A turn that
is already sound is left as it is, so that the vendor's cache still matches.
"""

from collections import deque

from rawproxy.llm.jsonio import dumps, is_object
from rawproxy.llm.request import CacheMark, Message, Part, Reasoning, ToolResult, ToolUse, add_turn, only
from rawproxy.llm.tags import MARK, holds_tool_run

INTERRUPTED = "This call was interrupted, and has no result."
STRAY_RESULT = '<tool_result call="{}">\n{}\n</tool_result>'
RAW_ARGUMENTS = "raw_arguments"
UNNAMED_TOOL = "unnamed_tool"

_ALWAYS_SAY_SOMETHING = frozenset((ToolUse, ToolResult))


def make_sound(messages: list[Message]) -> bool:
    """Changes `messages` in place. Returns whether a turn, a call or a result had to be mended."""
    if _is_plainly_sound(messages):
        return False
    calls = [part for message in messages for part in message.parts if isinstance(part, ToolUse)]
    ids = {call.id for call in calls}
    if len(ids) < len(calls) or "" in ids:
        _give_calls_their_own_ids(messages)
    mended_calls = [call for call in calls if _mend_call(call)]
    sound = _with_one_result_for_each_call(_without_empty_turns(messages))
    is_reordered = sound != messages
    messages[:] = sound
    return is_reordered or bool(mended_calls)


def _is_plainly_sound(messages: list[Message]) -> bool:
    """Checks in one quick pass that no mending is needed. It may return False for a history that is sound."""
    used_ids = {""}
    waiting: set[str] = set()  # The latest turn's calls that have no result yet.
    for message in messages:
        is_reply = message.role != "assistant"
        last = None
        for part in message.parts:
            if isinstance(part, str):
                if is_reply and waiting:
                    return False
            elif isinstance(part, ToolUse):
                if part.id in used_ids or not part.name or not (part.has_object or is_object(part.arguments)):
                    return False
                used_ids.add(part.id)
                waiting.add(part.id)
            elif isinstance(part, ToolResult):
                if part.id not in waiting:
                    return False
                waiting.remove(part.id)
            elif type(part) is CacheMark:
                continue
            elif is_reply and waiting:
                return False
            last = part
        if is_reply and waiting:
            return False
        if type(last) not in _ALWAYS_SAY_SOMETHING and (last is None or not _says_something(last)):
            return False
    return not waiting


def _give_calls_their_own_ids(messages: list[Message]) -> None:
    """Gives a new id to each call whose id is empty or repeated, and to its result.

    Some vendors give calls no id, or number each turn's calls afresh. Others refuse such a history.
    """
    unanswered: dict[str, deque[str]] = {}  # The new ids of the latest calls, by the id that the client gave them.
    for at, message in enumerate(messages):
        calls = only(ToolUse, message.parts)
        unusable = {call.id for call in calls if call.id in unanswered or not call.id}
        unanswered |= {call.id: deque() for call in calls}
        for number, call in enumerate(calls):
            new_ids = unanswered[call.id]
            if new_ids or call.id in unusable:
                # The id depends only on the call's position, so later requests repeat it and the vendor's cache
                # matches.
                call.id = f"call_{MARK}{at}_{number}"
            new_ids.append(call.id)
        for result in only(ToolResult, message.parts):
            if waiting := unanswered.get(result.id):
                result.id = waiting.popleft()


def _mend_call(call: ToolUse) -> bool:
    """Gives a call a name, and a JSON object for its arguments. Returns whether it was broken."""
    is_broken = not call.name
    call.name = call.name or UNNAMED_TOOL
    if is_object(call.arguments):
        return is_broken
    if not call.arguments.strip():  # Many models write no arguments for a tool that has none.
        call.arguments = "{}"
        return is_broken
    call.arguments = dumps({RAW_ARGUMENTS: call.arguments}).decode()
    return True


def _without_empty_turns(messages: list[Message]) -> list[Message]:
    """Leaves out the turns that say nothing. Their neighbours then become one turn, if they have the same role."""
    kept: list[Message] = []
    for message in messages:
        if any(map(_says_something, message.parts)):
            _drop_trailing_reasoning(message.parts)
            add_turn(kept, message.role, list(message.parts))
        else:
            add_turn(kept, message.role, [*only(CacheMark, message.parts)[:1]])
    return kept


def _says_something(part: Part) -> bool:
    if isinstance(part, str):
        return bool(part) and not part.isspace()
    if isinstance(part, Reasoning):
        return holds_tool_run(part.signature)
    return not isinstance(part, CacheMark)


def _drop_trailing_reasoning(parts: list[Part]) -> None:
    """Drops reasoning at the end of a turn, which Anthropic and OpenAI refuse.

    A turn may end that way if the client has removed the call that followed the reasoning.
    """
    at = len(parts) - 1
    while not _says_something(parts[at]):
        if isinstance(parts[at], Reasoning):
            del parts[at]
        at -= 1


def _with_one_result_for_each_call(messages: list[Message]) -> list[Message]:
    sound: list[Message] = []
    call_ids: list[str] = []  # The calls of the assistant's latest turn.
    replies: list[Message] = []  # The user's and the system's turns since then.
    for message in messages:
        if message.role != "assistant":
            replies.append(message)
            continue
        sound += _with_results_first(call_ids, replies)
        sound.append(message)
        call_ids = [part.id for part in message.parts if isinstance(part, ToolUse)]
        replies = []
    return sound + _with_results_first(call_ids, replies)


def _with_results_first(call_ids: list[str], replies: list[Message]) -> list[Message]:
    """Reorders the turns that follow an assistant's turn, so that they open with one result for each call.

    A missing result is made up. A result that answers none of the calls becomes the user's text.
    """
    waiting = dict.fromkeys(call_ids)
    results: list[Part] = []
    others = [Message(reply.role, []) for reply in replies]
    for reply, other in zip(replies, others, strict=True):
        last_list = other.parts  # The list that got the last part. A cache mark must follow that part.
        for part in reply.parts:
            if isinstance(part, CacheMark):
                last_list.append(part)
            elif isinstance(part, ToolResult) and part.id in waiting:
                del waiting[part.id]
                last_list = results
                last_list.append(part)
            else:
                last_list = other.parts
                last_list += _as_user_text(part) if isinstance(part, ToolResult) else [part]
    results += [ToolResult(call_id, [INTERRUPTED]) for call_id in waiting]
    ordered: list[Message] = []
    for message in Message("user", results), *others:
        add_turn(ordered, message.role, message.parts)
    return ordered


def _as_user_text(result: ToolResult) -> list[Part]:
    """Returns a result that answers no call as user text, with a label which says that a tool wrote it."""
    media = [part for part in result.parts if not isinstance(part, str)]
    return [STRAY_RESULT.format(result.id, result.text()), *media]
