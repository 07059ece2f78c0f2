import base64
import json
import random

import pytest

from rawproxy.llm.sizes import attached_bytes

BASE64 = base64.b64encode(random.Random(1).randbytes(150_000)).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"


def request_with(part, **options):
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": [part, part]}]}, **options).encode()


@pytest.mark.parametrize("indent", [None, 4])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": DATA_URL}},
        {"type": "input_image", "image_url": DATA_URL},
        {"type": "file", "file": {"file_data": DATA_URL}},
        {"type": "image", "source": {"type": "base64", "data": BASE64}},
        {"inlineData": {"mimeType": "image/png", "data": BASE64}},
    ],
)
def test_an_attached_file_is_measured(part, indent):
    assert attached_bytes(request_with(part, indent=indent)) == pytest.approx(2 * len(BASE64), abs=100)


@pytest.mark.parametrize("text", [BASE64, DATA_URL, "ACGT" * 50_000, json.dumps({"data": BASE64}), "word " * 40_000])
def test_text_that_looks_like_a_file_is_still_text(text):
    assert attached_bytes(request_with({"type": "text", "text": text})) == 0
