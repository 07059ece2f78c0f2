"""Anthropic's Messages API as Bedrock and Vertex serve it: the same bodies, with the model in the path."""

import dataclasses

from msgspec.structs import replace

from rawproxy.llm.formats.bedrock.write_request import HEADERS, path_segment
from rawproxy.llm.formats.common.decode import Reading
from rawproxy.llm.formats.common.write_request import Written
from rawproxy.llm.formats.messages.decode import MessagesDecoder
from rawproxy.llm.formats.messages.description import MESSAGES_DIALECT
from rawproxy.llm.formats.messages.relay import MessagesRelay
from rawproxy.llm.node import peek
from rawproxy.llm.stream.codec import Decoder


class InvokeDecoder(MessagesDecoder):
    __slots__ = ()
    binary = True


class InvokeRelay(MessagesRelay):
    __slots__ = ()
    binary = True


def _invoke_decoder(reading: Reading) -> Decoder:
    return InvokeRelay(reading) if reading.same_dialect else InvokeDecoder(reading)


def _at_bedrock(written: Written, model: str, stream: bool) -> Written:
    """Moves Anthropic's headers into the body, and `model` and `stream` into the path, as Bedrock requires."""
    body = {name: value for name, value in written.body.items() if name not in ("model", "stream")}
    body["anthropic_version"] = "bedrock-2023-05-31"
    if header := dict(written.headers).get("anthropic-beta"):
        flags = [flag.need(str) for flag in peek(body, "anthropic_beta").each()] + header.replace(",", " ").split()
        body["anthropic_beta"] = list(dict.fromkeys(flags))
    method = "invoke-with-response-stream" if stream else "invoke"
    return replace(written, path=f"/model/{path_segment(model)}/{method}", body=body, headers=HEADERS)


def _at_vertex(written: Written, model: str, stream: bool) -> Written:
    body = written.body | {"anthropic_version": "vertex-2023-10-16"}
    headers = tuple(header for header in written.headers if header[0] != "anthropic-version")
    if written.path.endswith("/count_tokens"):
        return replace(written, path="/models/count-tokens:rawPredict", body=body, headers=headers)
    body.pop("model", None)
    method = "streamRawPredict" if stream else "rawPredict"
    return replace(written, path=f"/models/{path_segment(model, safe='@')}:{method}", body=body, headers=headers)


_SHARED = dataclasses.replace(
    MESSAGES_DIALECT, base_path=lambda path, sharing: path, endpoint=None, telltales=(), format=None, sample=None
)
AT_BEDROCK = dataclasses.replace(_SHARED, name="bedrock-anthropic", address=_at_bedrock, decoder=_invoke_decoder)
AT_VERTEX = dataclasses.replace(_SHARED, name="vertex-anthropic", address=_at_vertex)
