"""Drives a call without sockets: the request that a target would get, and the answer that the client would."""

import functools
import json
from pathlib import Path

from rawproxy.config.document import parse
from rawproxy.config.models import model_table
from rawproxy.config.source import Source
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Failure, Refused
from rawproxy.llm.events import Delta, End
from rawproxy.llm.profile import Profile, StreamSpec
from rawproxy.llm.stream.reader import Reader

UNIFIED, CHAT, MESSAGES, RESPONSES = "/v1/stream", "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
MINIMAL = {
    UNIFIED: {"messages": HELLO},
    CHAT: {"messages": HELLO},
    MESSAGES: {"messages": HELLO, "max_tokens": 4000},
    RESPONSES: {"input": "Hello"},
}
SPEC = StreamSpec(("text",), done_event="done")


def call_to(path, fields=(), headers=()):
    body = {"model": "asked", "stream": True, **MINIMAL.get(path, {}), **dict(fields)}
    return ENDPOINTS[path].parse(json.dumps(body).encode(), dict(headers))


@functools.cache
def _model_table(dialect, vendor, settings):
    return model_table(dialect, vendor, {}, parse(settings, "test", Source(Path(), {})).entries())


def outbound(call, dialect, model="m", drop=(), smooth=False, settings="{}", **profile):
    """`settings` are a provider's, as YAML, of which those that set traits count."""
    models = _model_table(dialect, profile.get("vendor", ""), settings)
    profiles = {dialect: Profile(ErrorTable(), **{"stream": SPEC, "models": models, **profile})}
    return call.prepare(profiles, model, frozenset(drop), smooth)


def sent(path, fields, dialect, model="m", **options):
    return json.loads(outbound(call_to(path, fields), dialect, model, **options).body)


def decoded(out, body):
    reader = Reader(out.decoder, ErrorTable(), out.same_dialect, 1 << 24)
    return reader.feed(body) + reader.close()


def answer(path, dialect, body, fields=(), **options):
    """The bytes that the client gets."""
    call = call_to(path, fields)
    encoder, out = call.encoder("request", 1), outbound(call, dialect, **options)
    written = encoder.begin("target", out.same_dialect)
    try:
        for event in decoded(out, body):
            if isinstance(event, Delta):
                written += encoder.delta(event)
            elif isinstance(event, End):
                written += encoder.end()
            else:
                written += encoder.fail(event) if isinstance(event, Failure) else encoder.event(event)
    except Refused as refusal:
        written += encoder.fail(refusal.failure)
    return written


def documents(written):
    return [json.loads(line[5:]) for line in written.split(b"\n") if line.startswith(b"data: {")]


def named(kind, **members):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **members})}\n\n".encode()


def without_marks(value):
    if isinstance(value, dict):
        marks = ("cache_control", "prompt_cache_breakpoint")
        return {name: without_marks(each) for name, each in value.items() if name not in marks}
    if isinstance(value, list):
        return [without_marks(each) for each in value if not (isinstance(each, dict) and "cachePoint" in each)]
    return value
