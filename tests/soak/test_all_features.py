"""The promises hold with every feature on at once, under random faults of vendors and clients, and across reloads.

`make test` runs a few hundred requests. `make soak` sets SOAK_REQUESTS, and SOAK_SEED picks other requests.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
from collections import Counter, defaultdict

import pytest
import uvloop
import yaml

from tests.soak.clients import make_request, token_of
from tests.soak.plans import APIS, DOLLARS_IN, DOLLARS_OUT, GUESTS, KEY, STEADY_CLIENTS, USERS, plan_of
from tests.soak.vendors import Books, Chat, Messages, Replica
from tests.support.process import run, serve, write_config
from tests.support.vendor import PATIENCE_S, wait_until

REQUESTS = int(os.environ.get("SOAK_REQUESTS", "900"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
CLIENTS_AT_ONCE = 120
REQUESTS_A_RELOAD = 100
MAX_STREAMS = 10
RATE = 3000  # This paces the lowest priority. A much lower limit would keep it waiting past a client's patience.

# Each budget is about a third of what its client asks for, so that it runs out while many requests are in flight.
COST_BUDGET = round(REQUESTS * 0.00012, 4)
TOKEN_BUDGET = REQUESTS * 50
USER_BUDGET = round(COST_BUDGET / 3, 4)
CLIENT_SETTINGS = {
    "roomy": {"quota": {"cost_per_day": 10_000, "tokens_per_month": 10**11, "tokens_per_minute": 10**9}, "priority": 1},
    "batch": {"priority": -1},
    "tight": {"quota": {"cost_per_day": COST_BUDGET}},
    "counted": {"quota": {"tokens_per_day": TOKEN_BUDGET}},
    "people": {"users": {"header": "X-User", "quota": {"cost_per_day": USER_BUDGET}}},
}
MAY_RUN_OUT = {"tight", "counted", "people"}

pytestmark = pytest.mark.timeout(180 + REQUESTS // 10)


def config(rng, urls, **quotas):
    """Each call adds, removes and reorders clients and replicas. `quotas` replaces those of some clients."""
    names = [*set(STEADY_CLIENTS), *rng.sample(GUESTS, rng.randint(0, len(GUESTS)))]
    names = rng.sample(sorted(names), len(names))
    price = {"input": DOLLARS_IN, "output": DOLLARS_OUT}

    def provider(base_url, traits=None, **settings):
        return {"base_url": base_url, "keys": [KEY], "models": {"*": {"price": price, **(traits or {})}}, **settings}

    clients = {name: {"token": token_of(name), **CLIENT_SETTINGS.get(name, {})} for name in names}
    for name, quota in quotas.items():
        clients[name]["quota"] = quota
    replicas = [f"{url}/v1" for url in rng.sample(urls["gpus"], rng.randint(1, len(urls["gpus"])))]
    batched = {"flush": {"tick": "always"}}
    reconnect = {"reconnect": "3s"}
    document = {
        "admin": "127.0.0.1:0",
        "workers": 2,
        "store": "usage.db",
        "defaults": {"timeouts": {"queue": "2m"}},  # A busy machine makes queues long.
        "clients": clients,
        "providers": {
            "gpus": provider(replicas, {"continuation": "continue_final_message"}, max_streams=MAX_STREAMS),
            "east": provider(f"{urls['east'][0]}/v1"),
            "west": provider(f"{urls['west'][0]}/v1", {"rate": {"requests_per_minute": RATE}}),
            "claude": provider(urls["claude"][0], dialect="anthropic", max_streams=MAX_STREAMS),
        },
        "routes": [
            {"model": "fleet", "to": "gpus/m", "resume": True, **batched, **reconnect},
            {"model": "hedged", "to": [["east/m", "west/m"]], "hedge": "200ms", **batched, **reconnect},
            {"model": "claude", "to": ["claude/m", "east/m"], "retry_first": 1, **reconnect},
            {"model": "embedder", "to": ["west/m", "east/m"]},
        ],
    }
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


class Run:
    """Makes the requests, and keeps all that the tests then look at."""

    def __init__(self, folder):
        self.folder = folder
        self.books = Books()
        self.outcomes = {}
        self.wrong_answers = []
        self.most_on_the_pump = 0
        self._rng = random.Random(SEED)

    async def go(self):
        async with contextlib.AsyncExitStack() as stack:
            self.replicas = {
                "gpus": [Replica(self.books, Chat, MAX_STREAMS) for _ in range(3)],
                "east": [Replica(self.books, Chat)],
                "west": [Replica(self.books, Chat)],
                "claude": [Replica(self.books, Messages, MAX_STREAMS)],
            }
            for replica in itertools.chain(*self.replicas.values()):
                await stack.enter_async_context(replica)
            self._urls = {name: [each.url for each in replicas] for name, replicas in self.replicas.items()}
            self.proxy = stack.enter_context(serve(self.folder, config(self._rng, self._urls)))
            await self._make_requests()
            await asyncio.to_thread(self._wait_until_idle)
            await self._try_the_last_cent()
            self.exit_status = await asyncio.to_thread(self.proxy.stop)
        self.lines = [json.loads(line) for line in self.proxy.out]
        self.records = [line for line in self.lines if is_the_call(line)]

    async def _make_requests(self):
        numbers = iter(range(SEED * 10**7, SEED * 10**7 + REQUESTS))
        reloading = asyncio.Lock()

        async def client():
            for number in numbers:
                if number % REQUESTS_A_RELOAD == REQUESTS_A_RELOAD // 2:
                    async with reloading:
                        await asyncio.to_thread(self._reload)
                try:
                    async with asyncio.timeout(4 * PATIENCE_S):
                        self.outcomes[number] = await make_request(self.proxy.port, plan_of(number))
                except Exception as error:
                    self.wrong_answers.append(f"{plan_of(number)}: {error!r}")

        await asyncio.gather(*(client() for _ in range(CLIENTS_AT_ONCE)))

    def _reload(self):
        on_the_pump = sum(worker["on_the_tick"] for worker in self.proxy.status()["workers"])
        self.most_on_the_pump = max(self.most_on_the_pump, on_the_pump)
        write_config(self.folder, config(self._rng, self._urls))
        self.proxy.reload()

    async def _try_the_last_cent(self):
        """Leaves a client a sliver of each budget, so that any reservation left over would keep its request out."""
        spent = self.proxy.status()["clients"]["roomy"]
        quota = {"cost_per_day": round(spent["cost_today"] + 2e-6, 6), "tokens_per_month": spent["tokens_today"] + 1}
        write_config(self.folder, config(self._rng, self._urls, roomy=quota))
        await asyncio.to_thread(self.proxy.reload)
        later_plans = map(plan_of, itertools.count(SEED * 10**7 + REQUESTS))
        plan = next(each for each in later_plans if each.client == "roomy" and not each.faults and not each.gives_up)
        async with asyncio.timeout(PATIENCE_S):
            self.outcomes[plan.number] = await make_request(self.proxy.port, plan)

    def _wait_until_idle(self):
        with contextlib.suppress(AssertionError):  # A test names what was left.
            wait_until(lambda: not self._find_leftovers(), "the gateway to be idle")

    def _find_leftovers(self):
        status = self.proxy.status()
        held = {f"queue of {name}": queue["waiting"] for name, queue in status["queues"].items()}
        for worker in status["workers"]:
            held[f"exchanges of {worker['pid']}"] = worker["exchanges"]
            held[f"bytes of {worker['pid']}"] = worker["body_bytes"]
        for name, target in status["targets"].items():
            held[f"slots of {name}"] = target["open_streams"]
        for name, client in status["clients"].items():
            held[f"streams of {name}"] = client["streams"]
        self.leftovers = {name: amount for name, amount in held.items() if amount}
        return self.leftovers

    def records_of(self, client):
        return [record for record in self.records if record.get("client") == client]


@pytest.fixture
def finished(tmp_path):
    finished = Run(tmp_path)
    uvloop.run(finished.go())
    return finished


def is_the_call(line):
    """Leaves out the reads of stored responses, and a ticket's requests other than the one that may call the vendor."""
    if not re.fullmatch(r"r\d+", line["request_id"]) or line.get("status") == 201:
        return False
    return line["method"] == "POST" or "attempts" in line or line["code"] == "CLIENT_LIMIT"


def number_of(record):
    return int(record["request_id"][1:])


def tokens_of(record):
    return record.get("input_tokens", 0) + record.get("output_tokens", 0)


def cost_of(record):
    return record.get("cost", 0)


def check_answers(finished):
    assert finished.wrong_answers == []
    assert KEY not in "".join(finished.proxy.out + finished.proxy.err)
    assert (finished.exit_status, finished.proxy.matches("Traceback")) == (0, [])
    assert [record for record in finished.lines if record["code"] == "INTERNAL"] == []


def check_nobody_is_refused_for_another(finished):
    """A request with no fault of its own, and no budget to run out of, is answered whole."""
    for record in finished.records:
        plan = plan_of(number_of(record))
        if plan.client in GUESTS and (record.get("status") == 401 or plan.api == "ticket"):
            continue
        if plan.client in MAY_RUN_OUT and record["code"] == "CLIENT_LIMIT":
            continue
        assert record["code"] != "CLIENT_LIMIT", record
        if not plan.faults and not plan.gives_up:
            assert finished.outcomes[plan.number].kind == "whole", record


def check_budget(records, amount_of, budget):
    amounts = [amount_of(record) for record in records]
    assert any(record["code"] == "CLIENT_LIMIT" for record in records), "the budget never ran out"
    assert sum(amounts) - max(amounts) <= budget


def check_budgets(finished):
    check_budget(finished.records_of("tight"), cost_of, COST_BUDGET)
    check_budget(finished.records_of("counted"), tokens_of, TOKEN_BUDGET)
    for user in USERS:
        check_budget([each for each in finished.records_of("people") if each["user"] == user], cost_of, USER_BUDGET)


def check_charges(finished):
    """Where the vendor reported every attempt, the charge is its bill. Otherwise it is marked as an estimate."""
    for record in finished.records:
        number = number_of(record)
        reported = finished.books.reported[number]
        outcome = finished.outcomes[number]
        if outcome.kind == "whole" and finished.books.attempts[number] == 1:
            assert not record.get("cost_estimated"), record
        if record.get("cost_estimated") or (outcome.kind == "left" and not cost_of(record)):
            continue
        inputs, outputs = (sum(usage[part] for usage in reported) for part in (0, 1))
        assert (record.get("input_tokens", 0), record.get("output_tokens", 0)) == (inputs, outputs), record
        assert cost_of(record) == pytest.approx((inputs * DOLLARS_IN + outputs * DOLLARS_OUT) / 10**6), record


def check_store(finished):
    """The store has what the log has."""
    logged = defaultdict(Counter)
    for record in finished.records:
        if tokens_of(record):
            logged[record["client"]].update(tokens=tokens_of(record), cost=cost_of(record))
    rows = json.loads(run("usage", "--json", cwd=finished.folder).stdout)
    stored = {row["client"]: row for row in rows}
    for client, sums in logged.items():
        assert stored[client]["input_tokens"] + stored[client]["output_tokens"] == sums["tokens"]
        assert float(stored[client]["cost"]) == pytest.approx(sums["cost"])


def check_limits(finished):
    assert finished.books.violations == []
    assert finished.leftovers == {}


def check_every_feature_ran(finished):
    attempts = [attempt for record in finished.records for attempt in record.get("attempts", ())]
    assert any(attempt.get("hedge") for attempt in attempts)
    assert any(attempt.get("resume") for attempt in attempts)
    assert any(record.get("adapted") for record in finished.records)
    assert any(record.get("queued_s") for record in finished.records)
    assert max(replica.peak for replica in finished.replicas["gpus"]) == MAX_STREAMS
    assert finished.most_on_the_pump > 0
    whole = {plan_of(number).api for number, outcome in finished.outcomes.items() if outcome.kind == "whole"}
    assert whole == set(APIS)


def test_the_promises_hold_with_every_feature_on(finished):
    check_answers(finished)
    check_nobody_is_refused_for_another(finished)
    check_budgets(finished)
    check_charges(finished)
    check_store(finished)
    check_limits(finished)
    check_every_feature_ran(finished)
