"""How a stored response is laid out as keys and values, and how a request that names stored things is filled in.

Clients continue a conversation in three ways: with `previous_response_id`, with `item_reference`, or by sending all
of it again. To hold each turn once in all three, an item is stored under the hash of its text, and a response lists
the keys of its conversation. A long list is cut into pages, which are stored under their own hashes, so that the
responses of one conversation share those too. No response depends on an earlier one, which may be deleted freely.

A key's first letter says what its value is:

    r  a response, by its id                    i  an item, by its text
    a  an item's key, by the item's id          p  a page of keys
    m  a large member of a response, such as `tools`
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Raw, Struct

from rawproxy.llm.jsonio import dumps, loads, split_object
from rawproxy.llm.node import JsonNode, bad_field
from rawproxy.llm.request import Json
from rawproxy.llm.tags import MARK, is_ours

KEYS_PER_PAGE = 32
LARGE_MEMBER_BYTES = 512
MAX_REFERENCE_BYTES = 512

_LISTED_ID = re.compile(f"[a-z]+_{MARK}(i[0-9a-f]{{24}})_[0-9]+")
_split_array = msgspec.json.Decoder(list[Raw]).decode

Entries = dict[str, bytes]


class StoredResponse(Struct, array_like=True):
    """A response as it is stored. The fields are stored by position, so add new ones only at the end."""

    items: list[str]  # The keys of the whole conversation, in pages. This response's output comes last.
    output_count: int
    # The keys and `own_keys` of the earlier responses in the conversation, in pages. Using this response renews them.
    earlier: list[str]
    aliases: list[str]  # For each output item, the key that is made from its id and leads to the item's own key.
    small_members: dict[str, bytes]  # The JSON of each small member, by its name.
    large_members: dict[str, str]  # The key under which each large member is stored, by its name.

    @property
    def own_keys(self) -> list[str]:
        return [*self.aliases, *self.large_members.values()]


decode_response = msgspec.msgpack.Decoder(StoredResponse).decode


def _key(kind: str, data: bytes) -> str:
    return kind + hashlib.sha256(data).hexdigest()[:24]


def response_key(response_id: str) -> str:
    return _key("r", response_id.encode(errors="replace"))


def alias_key(item_id: str) -> str:
    return _key("a", item_id.encode(errors="replace"))


def is_page(key: str) -> bool:
    return key.startswith("p")


def unpaged(keys: Iterable[str], pages: Mapping[str, bytes]) -> list[str]:
    return [each for key in keys for each in (pages[key].decode().split() if is_page(key) else [key])]


def _paged(keys: Sequence[str], entries: Entries) -> list[str]:
    """Replaces each full page of keys by one key, and adds the pages to `entries`."""
    paged = []
    whole_pages_end = len(keys) - len(keys) % KEYS_PER_PAGE
    for start in range(0, whole_pages_end, KEYS_PER_PAGE):
        paged.append(_add("p", " ".join(keys[start : start + KEYS_PER_PAGE]).encode(), entries))
    return [*paged, *keys[whole_pages_end:]]


def _add(kind: str, value: bytes, entries: Entries) -> str:
    key = _key(kind, value)
    entries[key] = value
    return key


def split_items(items: Raw | None) -> list[bytes]:
    """Returns the JSON of each item of an `input` or `output`. A string stands for one message from the user."""
    text = bytes(items or b"null")
    if text.startswith(b'"'):
        return [b'{"type":"message","role":"user","content":%b}' % text]
    if not text.startswith(b"["):
        return []
    try:
        return [bytes(item) for item in _split_array(text)]
    except ValueError:
        # The array holds a lone surrogate, which only the slower parser takes.
        return [dumps(item) for item in loads(text)]


# Storing.


def input_entries(body: bytes) -> tuple[list[str], Entries]:
    """Returns the keys of a request's input items, in order, and the entries that hold them."""
    entries: Entries = {}
    return [_add("i", item, entries) for item in split_items(split_object(body).get("input"))], entries


def response_entries(document: bytes, input_keys: Sequence[str], earlier_keys: Sequence[str]) -> Entries:
    """Returns what is stored for a response besides its input. Its own entry is first, so it is evicted first."""
    members = split_object(document)
    entries: Entries = {response_key(loads(bytes(members["id"]))): b""}
    output_keys = []
    aliases = []
    for item in split_items(members.pop("output")):
        output_keys.append(_add("i", item, entries))
        aliases.append(alias_key(loads(bytes(split_object(item)["id"]))))
        entries[aliases[-1]] = output_keys[-1].encode()
    response = StoredResponse(
        items=_paged([*input_keys, *output_keys], entries),
        output_count=len(output_keys),
        earlier=_paged(earlier_keys, entries),
        aliases=aliases,
        small_members={name: bytes(value) for name, value in members.items() if len(value) < LARGE_MEMBER_BYTES},
        large_members={
            name: _add("m", bytes(value), entries)
            for name, value in members.items()
            if len(value) >= LARGE_MEMBER_BYTES
        },
    )
    entries[next(iter(entries))] = msgspec.msgpack.encode(response)
    return entries


def ids_in(document: bytes) -> list[str]:
    """Returns a response's id, followed by those of its output items. It is empty for any other document."""
    try:
        members = split_object(document)
        items = [split_object(item) for item in split_items(members.get("output")) if item.startswith(b"{")]
    except ValueError:
        return []
    if _string(members.get("object")) == "response.compaction":
        # The items before the summary repeat the client's input, so their ids might be anybody's.
        items = items[-1:]
    ids = [_string(each.get("id")) for each in (members, *items)]
    return list(filter(None, ids)) if ids[0] else []


def response_in(last_events: bytes) -> bytes:
    """Returns the response that the last event of one of our own streams carries."""
    return bytes(split_object(last_events.rpartition(b"\ndata: ")[2])["response"])


def document_of(response: StoredResponse, output: Sequence[bytes], values: Mapping[str, bytes]) -> bytes:
    """Puts a response together again. `values` has its large members."""
    members = response.small_members | {name: values[key] for name, key in response.large_members.items()}
    return dumps({name: Raw(value) for name, value in members.items()} | {"output": [Raw(item) for item in output]})


# Filling in a request.


class Names(Struct, frozen=True):
    """The stored things that a request names."""

    previous: str | None = None
    references: tuple[str, ...] = ()
    # The id of the latest reasoning or compaction that a vendor made. The item is in the request, but only the account
    # that made it may be able to read it.
    vendors_state: str | None = None


def names_in(body: bytes) -> Names:
    members = split_object(body)
    previous = loads(bytes(members.get("previous_response_id", b"null")))
    items = split_items(members.get("input"))
    return Names(
        previous=previous if isinstance(previous, str) and previous else None,
        references=tuple(filter(None, map(_referenced_id, items))),
        vendors_state=next(filter(None, map(_id_of_vendors_state, reversed(items))), None),
    )


def _id_of_vendors_state(item: bytes) -> str | None:
    if not item.startswith(b"{") or (b'"reasoning"' not in item and b'"compaction"' not in item):
        return None
    members = split_object(item)
    item_id = _string(members.get("id"))
    return item_id if _string(members.get("type")) in ("reasoning", "compaction") and not is_ours(item_id) else None


def _string(value: Raw | None) -> str | None:
    return str(loads(bytes(value))) if value is not None and bytes(memoryview(value)[:1]) == b'"' else None


def _referenced_id(item: bytes) -> str | None:
    if len(item) > MAX_REFERENCE_BYTES or not item.startswith(b"{") or b'"id"' not in item:
        return None
    parsed = loads(item)
    is_reference = parsed.get("type") == "item_reference" or not (parsed.get("type") or parsed.get("role"))
    return parsed["id"] if is_reference and isinstance(parsed.get("id"), str) else None


def filled_in(body: bytes, conversation: Sequence[bytes] | None, items_by_id: Mapping[str, bytes]) -> bytes:
    """Puts `conversation` in the place of `previous_response_id`, and these items in the place of their references."""
    members = split_object(body)
    items = [items_by_id.get(_referenced_id(item) or "", item) for item in split_items(members.get("input"))]
    if conversation is not None:
        del members["previous_response_id"]
        items[:0] = conversation
    return dumps(members | {"input": [Raw(item) for item in items]})


def since_compaction(conversation: Sequence[bytes]) -> Sequence[bytes]:
    """Returns what follows the last `compaction_trigger`, whose answer is a summary of everything before it."""
    for position in reversed(range(len(conversation))):
        item = conversation[position]
        if b'"compaction_trigger"' in item and loads(item).get("type") == "compaction_trigger":
            return conversation[position + 1 :]
    return conversation


def with_compaction_trigger(body: Json) -> Json:
    """Turns a request to /responses/compact into one for a response that is a summary. Raises Refused."""
    given = JsonNode(body)["input"]
    items = [{"role": "user", "content": given.value}] if isinstance(given.value, str) else given.need(list)
    return body | {"input": [*items, {"type": "compaction_trigger"}]}


# Listing input items.


def key_in_listed_id(item_id: str) -> str | None:
    """Returns the item's key, if `listed_id` made this id."""
    found = _LISTED_ID.fullmatch(item_id)
    return found[1] if found else None


def listed_id(item: bytes, key: str, position: int) -> str:
    """Returns the item's own id, or makes one. The position tells two equal items apart."""
    own_id = _string(split_object(item).get("id")) if b'"id"' in item else None
    return own_id or f"item_{MARK}{key}_{position}"


def as_listed(item: bytes, item_id: str) -> Json:
    """Returns an item as a listing shows it: with an id, a type, a status and a list of parts."""
    listed: Json = loads(item) | {"id": item_id}
    listed["type"] = listed.get("type") or "message"
    if listed["type"] != "reasoning":
        listed["status"] = listed.get("status") or "completed"
    text = listed.get("content")
    if isinstance(text, str) and listed.get("role") == "assistant":
        listed["content"] = [{"type": "output_text", "text": text, "annotations": []}]
    elif isinstance(text, str):
        listed["content"] = [{"type": "input_text", "text": text}]
    return listed


def page_of_items(keys: Sequence[str], items: Sequence[bytes], after: str | None, limit: int, ascending: bool) -> bytes:
    """Returns the answer to GET /input_items. Raises Refused if `after` names none of the items."""
    ids = [listed_id(items[position], key, position) for position, key in enumerate(keys)]
    positions = list(range(len(ids)) if ascending else reversed(range(len(ids))))
    if after is not None and after not in ids:
        raise bad_field("after", "is not the id of one of this response's input items")
    if after is not None:
        positions = positions[positions.index(ids.index(after)) + 1 :]
    data = [as_listed(items[position], ids[position]) for position in positions[:limit]]
    return dumps(
        {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": len(positions) > limit,
        }
    )
