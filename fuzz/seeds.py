"""Valid input for each target to start from."""

import gzip

from rawproxy.wire.compressed import load_zstd


def _stream(template: str, ending: str) -> bytes:
    return (
        "".join(template.replace("TEXT", text) for text in ("Hi", "你好", "a\\n", "\\ud83d", "\\ude00")) + ending
    ).encode()


SEEDS = {
    "chunked": [b"3\r\nabc\r\nA;x=y\r\n01234\r\n789\r\n0\r\nX-Sum: 1\r\n\r\nGET", b"1\r\na\r\n2\r\nbc\r\n"],
    "events": ["\ufeffevent: a\r\ndata: 你\rdata\n\n: ping\nid: 1\nretry: 2\n{}\n\ndata:x".encode()],
    "head": [
        b"\r\nPOST http://a:1/b?c HTTP/1.1\r\nHost: [::1]:80\r\nContent-Length: 5, 5\r\nA: b\r\n c\r\n\r\nhello",
        b"GET / HTTP/1.0\nConnection: upgrade\nUpgrade: websocket\nExpect: 100-continue\n\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n0\r\n\r\n",
    ],
    "messages": [
        b"\x14\x0b:event-type\x07\x00\x05chunk{}",
        b"\x11\x01a\x00\x01b\x04\x00\x00\x00\x01\x01c\x06\x00\x02\xff\xfe",
    ],
    "inflating": [gzip.compress(b"{}" * 99, mtime=0) * 2, load_zstd().compress(b"{}" * 99) * 2],
    "utf8": ["aé你😀".encode() + b"\xff\xe4\xbd"],
    "reader": [
        _stream(
            'data: {"id":"c","created":1,"choices":[{"index":0,"delta":{"content":"TEXT"},"finish_reason":null}]}\n\n',
            'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}],"usage":{"prompt_tokens":1}}\n\n'
            "data: [DONE]\n\n",
        ),
        _stream(
            "event: content_block_delta\n"
            'data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"TEXT"}  }\n\n',
            'event: message_stop\ndata: {"type":"message_stop"}\n\n',
        ),
        _stream(
            "event: response.output_text.delta\n"
            'data: {"type":"response.output_text.delta","output_index":0,"content_index":0,"delta":"TEXT"}\n\n',
            'event: response.completed\ndata: {"type":"response.completed","response":{"output":[]}}\n\n',
        ),
        _stream('data: {"candidates":[{"content":{"parts":[{"text":"TEXT"}]}}]}\r\n\r\n', 'data: {"error":{}}\n\n'),
        _stream(
            'event: contentBlockDelta\ndata: {"contentBlockIndex":0,"delta":{"text":"TEXT"},"p":"abc"}\n\n',
            'event: messageStop\ndata: {"stopReason":"end_turn"}\n\nevent: metadata\ndata: {"usage":{}}\n\n',
        ),
        _stream('{"message":{"content":"TEXT"},"done":false}\n', '{"done":true,"eval_count":5}\n'),
        _stream('data: {"output":{"text":"TEXT"}}\n\n', "data: [DONE]\n\n"),
    ],
}
SEEDS["pump"] = SEEDS["reader"]
SEEDS["lane"] = [
    "a你😀\\n\\/\\u00e9\\ud83d\\ude00\\u0001".encode(),
    b'data:{"id":"bc","created":20,"choices":[{"index":0,"delta":{"content":"b"}}]}\r\n\r\n',
    b'4e\r\ndata: {"id":"a","created":1,"choices":[{"index":0,"delta":{"content":"b"}}]}\n\n\r\n' * 2,
]
