"""`rawproxy check --live`: one tiny request to each target, at each replica and with each key.

Each such combination is a *trial*. The requests go through a private gateway in which every trial has a route of its
own. So a request is written, signed and judged just as in service, and no failover can hide a fault.
"""

import asyncio
import contextlib
import http.client
import itertools
import json
import logging
import re
import secrets
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import uvloop

from rawproxy.config.schema import Client, Config, ModelRoute, Target
from rawproxy.gateway.dispatch import Dispatch
from rawproxy.gateway.gateway import Gateway
from rawproxy.llm.errors.classify import CHECK_THE_WAY
from rawproxy.llm.errors.failure import Code
from rawproxy.net.address import Address
from rawproxy.net.listener import bind, bound_address
from rawproxy.net.timers import Timers
from rawproxy.observe.record import AttemptRecord, Record

MAX_TOKENS = 16  # This is the lowest limit that every API accepts.
MAX_TIMEOUT_S = 30
MAX_PARALLEL = 8
MADE_UP_NAME = "rawproxy-check"

# Models with these names are not tried. An image costs too much for a check, and audio needs a voice or a recording
# that each vendor would accept.
_HAS_NO_TINY_REQUEST = re.compile(
    r"\b(?:tts|speech|kokoro|orpheus|whisper|transcribe|asr|realtime|dall-e|(?:chat)?gpt-image|flux|stable-diffusion)\b",
    re.IGNORECASE,
)

_FIXES = {
    Code.AUTH_FAILED: "replace this key, or give it access to the model",
    Code.QUOTA_EXCEEDED: "add credit to this account, or raise its spending limit",
    Code.RATE_LIMIT: "try again shortly; if it lasts, raise this account's rate limit",
    Code.MODEL_NOT_FOUND: "check the model's name in `to`, and the path in `base_url`",
    Code.OVERLOADED: "try again shortly; the fault is the vendor's",
    Code.TIMEOUT: "see whether the server is stuck or still loading; if it is only slow, raise that timeout",
    Code.BAD_REQUEST: "check the model's name, `dialect` and `body`; `rawproxy explain` shows what is sent",
}


@dataclass(frozen=True, slots=True)
class Trial:
    target: Target  # The target's `model` is always filled in.
    replica: str
    key: int  # The key's index in the provider's `keys`.
    # Whether we guessed the model, because the config names none. A refusal of a guessed model proves nothing.
    guessed: bool

    @property
    def label(self) -> str:
        provider = self.target.provider
        key = f", key {self.key + 1}" if provider.keys else ""
        identity = f", its identity at {provider.identity.cloud}" if provider.identity else ""
        return f"{self.target.label}{f' at {self.replica}' if self.replica else ''}{key}{identity}"

    def route(self, name: str) -> ModelRoute:
        """Returns the trial's route, with a provider of its own, so that its failure starts no cooldown for others."""
        whole = self.target.provider
        settings = self.target.settings
        dialects = {dialect: whole.dialect_at(self.replica, dialect) for dialect in whole.dialects}
        keys = whole.keys[self.key : self.key + 1]
        provider = replace(whole, name=name, dialects=dialects, keys=keys, replicas={}, discover=None)
        waits = ("first_byte", "first_token", "idle", "stall", "response")
        timeouts = {wait: min(getattr(settings.timeouts, wait), MAX_TIMEOUT_S) for wait in waits}
        settings = replace(settings, timeouts=replace(settings.timeouts, **timeouts))
        settings = replace(settings, retries=0, retry_first=0, heartbeat=None)
        return ModelRoute(name, ((Target(provider, self.target.model, settings),),), same_vectors=True)


def run(config: Config, models: Sequence[str]) -> int:
    """Runs the trials, and returns the exit status. `models` are names to try where a route has a wildcard."""
    print(f"Sending each target and key a request for {MAX_TOKENS} tokens. Vendors may bill for it.", file=sys.stderr)
    # The log is silenced, since the results say all that it would.
    logging.getLogger("rawproxy").addHandler(logging.NullHandler())
    for name, missing in config.left_out.items():
        print(f"skipped {name}: it has no key\n        fix: set {' or '.join(missing)}")
    unrouted = [name for name in models if "*" in name or config.route_for(name) is None]
    for name in unrouted:
        print(
            f"FAILED  {name}: no route serves it\n        fix: give --model a whole name, as a client would ask for it"
        )
    verdicts = ["FAILED"] * len(unrouted) + uvloop.run(_check(config, models))
    counts = [f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in sorted(set(verdicts))]
    print(", ".join(counts) or "There is no model's target to try.")
    return int("FAILED" in verdicts or bool(config.model_routes and not verdicts))


async def _check(config: Config, models: Sequence[str]) -> list[str]:
    records: list[Record] = []
    token = secrets.token_urlsafe()
    private = replace(config, clients={"check": Client("check", (token,))}, path_routes=(), store=None, tracing=None)
    gateway = Gateway(Timers(), private, records.append)
    try:
        planned = await _plan(gateway, config, models)
        skipped = [each for each in planned if _HAS_NO_TINY_REQUEST.search(each.target.model or "")]
        for trial in skipped:
            print(gateway.redactor.hide(f"skipped {trial.label}: models for audio and images are not tried"))
        trials = {f"trial-{number}": each for number, each in enumerate(planned) if each not in skipped}
        routes = tuple(trial.route(name) for name, trial in trials.items())
        providers = {route.model: route.targets[0][0].provider for route in routes}
        gateway.configure(replace(private, model_routes=routes, providers=providers))
        verdicts = ["skipped"] * len(skipped)
        async for name, error in _send_all(gateway, token, trials):
            attempts = [attempt for record in records if record.route == name for attempt in record.attempts]
            verdict, words = _judge(trials[name], error, attempts[-1] if attempts else AttemptRecord(name))
            print(gateway.redactor.hide(f"{verdict:7} {trials[name].label}: {words}"), flush=True)
            verdicts.append(verdict)
        return verdicts
    finally:
        gateway.close()
        await gateway.ledger.close()


async def _plan(gateway: Gateway, config: Config, models: Sequence[str]) -> list[Trial]:
    """Returns the trials. A provider that only wildcard routes use is tried with one model that we guess."""
    asked = [*models, *(name for client in config.clients.values() for name in client.models or ())]
    targets = [(route, target) for route in config.model_routes for group in route.targets for target in group]
    named = [
        replace(target, model=target.model_for(name))
        for route, target in targets
        for name in ([route.model] if target.model or "*" not in route.model else _served_by(route, config, asked))
    ]
    chosen: dict[str, tuple[Target, bool]] = {}  # Each target, and whether its model was guessed.
    for target in named:
        chosen.setdefault(target.label, (target, False))  # If several routes have it, the first one's settings apply.
    covered = {target.provider.name for target in named}
    for route, target in targets:
        if target.provider.name not in covered:
            covered.add(target.provider.name)
            guess = replace(target, model=await _guess_model(gateway, route, target))
            chosen[guess.label] = guess, True
    for route in config.model_routes:
        await gateway.discovery.wait_for_first_lookups(route)
    return [
        Trial(target, replica, key, guessed)
        for target, guessed in chosen.values()
        for replica, key in itertools.product(
            gateway.fleet.replica_names(target.provider), range(len(target.provider.keys) or 1)
        )
    ]


def _served_by(route: ModelRoute, config: Config, names: Iterable[str]) -> list[str]:
    return [name for name in names if "*" not in name and config.route_for(name) is route]


async def _guess_model(gateway: Gateway, route: ModelRoute, target: Target) -> str:
    """Returns a model from the provider's own list, or else a made-up name, which still tests the address and key."""
    (listed,) = await gateway.provider_models.names([target])
    asked = [target.strips.replace("*", name) if target.strips else name for name in listed]
    return target.model_for([*_served_by(route, gateway.config, asked), route.model.replace("*", MADE_UP_NAME)][0])


async def _send_all(gateway: Gateway, token: str, trials: dict[str, Trial]) -> AsyncIterator[tuple[str, str | None]]:
    """Sends the trials' requests in parallel, and yields each trial's name and any error message, in order."""
    sock = bind(Address("127.0.0.1", 0))
    port = bound_address(sock).port
    loop = asyncio.get_running_loop()
    gateway.listen(sock, Dispatch(gateway))
    pool = ThreadPoolExecutor(MAX_PARALLEL)
    try:
        sent = {name: loop.run_in_executor(pool, _send, port, token, name, trial) for name, trial in trials.items()}
        for name, error in sent.items():
            yield name, await error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _request(model: str) -> tuple[str, dict[str, Any]]:
    """Returns the path and body of a tiny request. The kind of request is guessed from the model's name."""
    if "rerank" in model.lower():
        return "/v1/rerank", {"query": "Hi", "documents": ["Hi"]}
    if "moderation" in model.lower():
        return "/v1/moderations", {"input": "Hi"}
    if "embed" in model.lower():
        return "/v1/embeddings", {"input": "Hi"}
    return "/v1/stream", {"messages": [{"role": "user", "content": "Say OK."}], "max_tokens": MAX_TOKENS}


def _send(port: int, token: str, name: str, trial: Trial) -> str | None:
    """Makes the trial's request, and returns the gateway's error message if there is one."""
    path, body = _request(trial.target.model or "")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps({"model": name, **body}), {"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        answer = response.read()
    if path == "/v1/stream":
        last = json.loads(answer.strip().rpartition(b"\n")[2].removeprefix(b"data:"))
        message = last["content"] if last["type"] == "error" else None
    else:
        message = None if response.status == 200 else json.loads(answer)["error"]["message"]
    return message and str(message).removeprefix(f"{name}/{trial.target.model}: ")


def _judge(trial: Trial, error: str | None, attempt: AttemptRecord) -> tuple[str, str]:
    """Returns the trial's verdict, which is "ok", "unsure" or "FAILED", and the text to print beside it."""
    if error is None:
        return "ok", f"answered in {attempt.duration_s or 0:.2f} s"
    said = " ".join("".join(char if char.isprintable() else " " for char in error).split())
    status = f" (HTTP {attempt.status})" if attempt.status else ""
    result = f"{attempt.code or Code.BAD_REQUEST}{status}: {said}\n        fix: "
    if trial.guessed and attempt.code in (Code.MODEL_NOT_FOUND, Code.BAD_REQUEST):
        return "unsure", f"{result}this model was a guess, as the route has a wildcard; name one with --model"
    return "FAILED", result + _fix(trial, said, attempt)


def _fix(trial: Trial, said: str, attempt: AttemptRecord) -> str:
    provider = trial.target.provider
    if (attempt.reason or "").endswith(CHECK_THE_WAY):
        return "check `base_url` and any `proxy`, and whether a firewall on the way lets this machine through"
    if attempt.code == Code.AUTH_FAILED and provider.identity:
        if attempt.status:
            return "let this identity call the model, in the cloud's access rules"
        return f"give this process an identity at {provider.identity.cloud} (docs/clouds.md)"
    if attempt.code == Code.AUTH_FAILED and not provider.keys:
        return "add `keys` to this provider"
    if attempt.code and not attempt.status and attempt.timeout in (None, "connect"):
        if "certificate" in said.lower():
            return "check the host in `base_url`; name a private authority in `ca_file`, and yours in `client_cert`"
        return "check the scheme, host and port in `base_url`, any `proxy`, and that the server is running"
    usual = "check that `base_url` and `dialect` are those of this server, and see its log"
    return _FIXES.get(Code(attempt.code or Code.BAD_REQUEST), usual)
