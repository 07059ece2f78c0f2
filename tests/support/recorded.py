"""Real calls to vendors, read where they lie: beside the captures, or in $RAWPROXY_RECORDED."""

import base64
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import captures, needs

ROOT = Path(os.environ.get("RAWPROXY_RECORDED") or captures.ROOT.parent / "recorded")

# Vendors' names, by the end of their host's name. The first match wins.
VENDORS = {
    "api.openai.com": "openai",
    "azure.com": "azure",
    "anthropic.com": "anthropic",
    "aiplatform.googleapis.com": "vertex",
    "googleapis.com": "gemini",
    "amazonaws.com": "bedrock",
    "api.aws": "bedrock",
    "aliyuncs.com": "dashscope",
    "moonshot.ai": "kimi",
    "moonshot.cn": "kimi",
    "bigmodel.cn": "zhipu",
    "api.z.ai": "zhipu",
    "api.x.ai": "xai",
}


@dataclass
class Call:
    name: str  # the file and the line, as in `requests:17`
    dialect: str
    url: str
    status: int
    content_type: str
    request: dict
    body: bytes  # the vendor's answer; empty in `requests`

    @property
    def vendor(self):
        """Its usual name, such as `groq`; `local` for a server on the recorder's own machine."""
        host = urlsplit(self.url).hostname or ""
        if "." not in host or host[-1].isdigit():
            return "local"
        return next((name for end, name in VENDORS.items() if host.endswith(end)), host.split(".")[-2])

    @property
    def model(self):
        in_path = re.search(r"/(?:models|model|deployments)/([^:/]+)", self.url)
        return self.request.get("model") or (in_path[1] if in_path else "")


def requests(dialect=None):
    """Calls that their vendor accepted."""
    return _load("requests", dialect)


def refusals(dialect=None):
    return _load("refusals", dialect)


def cloud(dialect=None):
    """Calls to Bedrock and Vertex, with their answers."""
    return _load("cloud", dialect)


def _load(file, dialect):
    """Reads the calls in a file. They are read afresh each time, so that a test may change them."""
    if not ROOT.is_dir():
        needs.missing("needs the recorded requests: set RAWPROXY_RECORDED to their folder")
    lines = enumerate((ROOT / f"{file}.jsonl").read_bytes().splitlines(), 1)
    calls = [_call(f"{file}:{number}", json.loads(line)) for number, line in lines]
    return [call for call in calls if dialect in (None, call.dialect)]


def _call(name, facts):
    body = base64.b64decode(facts["body_base64"]) if "body_base64" in facts else facts.get("body", "").encode()
    return Call(name, *(facts[key] for key in ("dialect", "url", "status", "content_type", "request")), body)
