"""`rawproxy demo`: starts the simulated vendors, serves, and says what to try."""

import json
import secrets
import shlex
import sys
from pathlib import Path

from rawproxy.config.schema import Config, FileContents
from rawproxy.process.serve import serve
from rawproxy.tools.demo.config import load_demo
from rawproxy.tools.demo.habits import VENDORS
from rawproxy.tools.demo.vendors import running_vendors

CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
MAX_NAMED_KEYS = 3
EXAMPLE = {"model": "demo-d", "messages": [{"role": "user", "content": "Hello"}]}


def run(config_path: Path, required: bool, listen: str | None) -> int:
    """Runs the demo until it is stopped, and returns the exit status. Raises ConfigError."""
    token = secrets.token_urlsafe(24)
    latest = Config()
    greeted_urls: list[str] = []

    def load(contents: FileContents | None) -> Config:
        nonlocal latest
        earlier = latest
        latest = load_demo(config_path, required, listen, vendors, token, contents=contents)
        if greeted_urls and latest.clients and not earlier.clients:
            greet(greeted_urls)  # A reload has added clients, so the link must be printed again with a token.
        return latest

    def greet(urls: list[str]) -> None:
        greeted_urls[:] = urls
        print(greeting(urls, token if latest.clients else None) + advice_on_keys(latest), file=sys.stderr, flush=True)

    with running_vendors() as vendors:
        status = serve(load, pages=pages(), on_ready=greet)
    if not greeted_urls:
        print("If the port is busy, take a free one: rawproxy demo --listen 127.0.0.1:0", file=sys.stderr)
    return status


def pages() -> dict[str, tuple[str, bytes]]:
    """Returns the page's files by path. All are at `/` or under `/demo/`, to stay clear of the user's path routes."""
    return {
        "/" if file.suffix == ".html" else f"/demo/{file.name}": (f"{kind}; charset=UTF-8", file.read_bytes())
        for file in Path(__file__).with_name("page").iterdir()
        if (kind := CONTENT_TYPES.get(file.suffix))
    }


def greeting(urls: list[str], token: str | None) -> str:
    url = min(urls, key=lambda url: (url.startswith("unix:"), url.startswith("https:")))
    curl = ["curl", "-N"]
    if url.startswith("unix:"):
        curl += ["--unix-socket", url.removeprefix("unix:"), "http://localhost/v1/stream"]
        page = "The page needs a TCP port: add --listen 127.0.0.1:8080"
    else:
        url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        curl.append(f"{url}/v1/stream")
        # The token goes in the URL's fragment, which a browser never sends to a server.
        page = f"Open {url}/" + (f"#token={token}" if token else "")
    if token:
        curl += ["-H", f"Authorization: Bearer {token}"]
    curl += ["-H", "Content-Type: application/json", "-d", json.dumps(EXAMPLE, separators=(",", ":"))]
    note = "\nThat token is for this run, and opens only the simulated vendors.\n" if token else ""
    return f"\n{page}\nOr try demo-a, demo-b, demo-c or demo-d from a terminal:\n\n  {shlex.join(curl)}\n{note}"


def advice_on_keys(config: Config) -> str:
    """Returns one line on how to add a real model, or nothing if every provider of the user's has its key."""
    missing = list(dict.fromkeys(key for keys in config.left_out.values() for key in keys))
    if missing:
        others = f" or another key that {config.files[0].name} names" if len(missing) > MAX_NAMED_KEYS else ""
        return f"\nTo add a real model, set {', '.join(missing[:MAX_NAMED_KEYS])}{others}, and start again.\n"
    if config.providers.keys() <= VENDORS.keys():
        return "\nTo add a real model, put a provider with its key and a route in config.yaml.\n"
    return ""
