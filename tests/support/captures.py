"""Real vendors' responses, read where they lie: beside the checkout, or in $RAWPROXY_CAPTURES."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from tests.support import needs

ROOT = Path(os.environ.get("RAWPROXY_CAPTURES") or Path(__file__).parents[3] / "shared" / "captures")


@dataclass
class Capture:
    name: str
    body: bytes
    dialect: str
    vendor: str
    status: int
    content_type: str
    stream: bool
    request: dict | None
    expect: dict


def names(dialect="*"):
    """Returns names such as `openai/groq-text`. With no recordings, it returns one that makes `load` skip."""
    return [f"{path.parent.name}/{path.stem}" for path in sorted(ROOT.glob(f"{dialect}/*.body"))] or ["none"]


def load(name):
    if not ROOT.is_dir():
        needs.missing("needs the vendor recordings: set RAWPROXY_CAPTURES to their folder")
    facts = json.loads((ROOT / f"{name}.json").read_bytes())
    kept = ("dialect", "vendor", "status", "content_type", "stream", "request", "expect")
    return Capture(name, (ROOT / f"{name}.body").read_bytes(), **{key: facts[key] for key in kept})
