"""A client that makes one planned request in any of the APIs, and checks what it gets."""

import asyncio
import contextlib
import json
import re
from dataclasses import dataclass

from bench.answers import APIS, read_answer
from bench.checks import wire
from tests.soak.plans import GUESTS, KEY
from tests.soak.vendors import PIECE_GAP_S

_WHOLE_TEXT = {
    "chat": lambda answer: answer["choices"][0]["message"]["content"],
    "messages": lambda answer: "".join(block["text"] for block in answer["content"]),
    "responses": lambda answer: "".join(part["text"] for item in answer["output"] for part in item["content"]),
    "gemini": lambda answer: "".join(part["text"] for part in answer["candidates"][0]["content"]["parts"]),
}


@dataclass
class Outcome:
    kind: str  # whole, failed or left
    status: int | None = None


def token_of(client):
    return f"token-of-{client}"


def _path_and_body(plan):
    if plan.api == "gemini":
        method = "streamGenerateContent?alt=sse" if plan.streamed else "generateContent"
        settings = {"maxOutputTokens": plan.max_tokens, "topP": 0.9}
        contents = [{"role": "user", "parts": [{"text": plan.prompt}]}]
        return f"/v1beta/models/{plan.route}:{method}", {"contents": contents, "generationConfig": settings}
    if plan.api == "embeddings":
        return "/v1/embeddings", {"model": plan.route, "input": [plan.prompt]}
    body = {"model": plan.route, "stream": plan.streamed, "top_p": 0.9}
    if plan.api == "responses":
        body |= {"input": plan.prompt, "max_output_tokens": plan.max_tokens}
    else:
        body |= {"messages": [{"role": "user", "content": plan.prompt}], "max_tokens": plan.max_tokens}
    return "/v1/tickets" if plan.api == "ticket" else APIS[plan.api].path, body


def _request(plan, method, path, document=None, *, client=None, prefix="r"):
    body = b"" if document is None else json.dumps(document).encode()
    headers = f"Authorization: Bearer {token_of(client or plan.client)}\r\n"
    headers += f"X-Request-Id: {prefix}{plan.number}\r\nX-User: {plan.user}\r\n"
    return wire.request_head(method, path, len(body), headers) + body


@contextlib.asynccontextmanager
async def _sent(port, request):
    """Each request has a connection of its own, so that it may reach either worker."""
    connection = wire.Connection(*await asyncio.open_connection("127.0.0.1", port, limit=wire.READ_BYTES))
    try:
        await connection.send(request)
        yield connection
    finally:
        connection.abort()


async def _ask(port, request):
    """Returns the status and body of the answer, which never holds the key."""
    async with _sent(port, request) as connection:
        head = await connection.read_head()
        body = await connection.read_whole_body(head)
    assert KEY.encode() not in head + body, "the vendor's key reached the client"
    return int(head.split()[1]), body


def _seconds_until_leaving(plan):
    return plan.leaves_at * PIECE_GAP_S * len(plan.pieces)


async def make_request(port, plan):
    request = _request(plan, "POST", *_path_and_body(plan))
    if plan.gives_up:
        async with _sent(port, request):
            await asyncio.sleep(_seconds_until_leaving(plan))
        return Outcome("left")
    status, body = await _ask(port, request)
    if plan.api == "ticket" and status == 201:
        status, body = await _read_ticket(port, plan, json.loads(body)["url"])
    outcome = _judge(plan, status, body)
    if plan.api == "responses" and outcome.kind == "whole":
        await _check_stored_response(port, plan, body)
    return outcome


async def _read_ticket(port, plan, url):
    """Reads as a page does. If the plan drops the link, it comes back for what follows the last whole event."""
    seen = bytearray()
    if plan.leaves_at is not None:
        async with _sent(port, wire.request_head("GET", url, 0)) as connection:
            head = await connection.read_head()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_seconds_until_leaving(plan)):
                    async for piece in connection.read_body(head):
                        seen += piece
    events, separator, _ = bytes(seen).rpartition(b"\n\n")
    ids = re.findall(rb"^id: (\d+)", events, re.MULTILINE)
    if events and re.search(rb'"type":"(done|error)"', events):
        return 200, events + separator
    last_id = f"Last-Event-ID: {ids[-1].decode()}\r\n" if ids else ""
    status, rest = await _ask(port, wire.request_head("GET", url, 0, last_id))
    return status, events + separator + rest


async def _check_stored_response(port, plan, body):
    """A response is there for its own client at once, at either worker, and is never there for another."""
    path = "/v1/responses/" + re.search(rb'"id":"(resp_[^"]+)"', body)[1].decode()
    status, stored = await _ask(port, _request(plan, "GET", path, prefix="own-"))
    if plan.client not in GUESTS:
        assert (status, _WHOLE_TEXT["responses"](json.loads(stored))) == (200, plan.visible_text), stored
    other = "free" if plan.client != "free" else "batch"
    status, _ = await _ask(port, _request(plan, "GET", path, client=other, prefix="other-"))
    assert status == 404


def _judge(plan, status, body):
    """A client gets all of its own text, or the start of it and then an error."""
    if status == 204 and plan.api == "ticket" and plan.client in GUESTS:
        return Outcome("failed", status)  # A reload has removed its client.
    if status != 200:
        assert b'"error"' in body, (status, body)
        return Outcome("failed", status)
    if plan.api == "embeddings":
        assert [item["embedding"] for item in json.loads(body)["data"]] == [plan.vector]
        return Outcome("whole", status)
    if plan.streamed:
        text, ended = read_answer(_without_bare_error(body), APIS["stream" if plan.api == "ticket" else plan.api])
    else:
        text, ended = _WHOLE_TEXT[plan.api](json.loads(body)), True
    if ended:
        assert text == plan.visible_text
        return Outcome("whole", status)
    assert plan.visible_text.startswith(text), text
    assert b'"error"' in body, f"a stream ended early with no error: {body[-200:]}"
    return Outcome("failed", status)


def _without_bare_error(body):
    """Gemini's SDKs see an error in a stream only if it is bare JSON after the last event, which is not SSE."""
    events, separator, rest = body.rpartition(b"\n\n")
    return events + separator if rest.startswith(b"{") else body
