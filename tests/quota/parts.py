"""A config with clients, a wall clock that stands still, and the requests that these tests make."""

import contextlib
import hashlib
import json
import sqlite3
from datetime import UTC, datetime

from rawproxy.llm.events import Usage
from rawproxy.observe.record import Record
from rawproxy.quota.admission import Reservation
from rawproxy.quota.report import read_report
from rawproxy.quota.store import open_store
from tests.support.harness import HELLO, Proxy, events
from tests.support.vendor import DONE, finish, hang, stream, text, usage, wait_until

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC).timestamp()
WEB, APP = ({"Authorization": f"Bearer {name}-token"} for name in ("web", "app"))
ANSWER = stream(text("Hello"), finish(), usage(10, 20), DONE)
ENDLESS = stream(text("Hello, and more"), hang)
ANY_MODEL = '[{model: "*", to: mock, retries: 0}]'


def config(vendor, quota="{}", store="off", more="", clients=None, models="{}", routes=ANY_MODEL):
    clients = clients or f"{{web: {{token: web-token, models: [chat], quota: {quota}}}, app: {{token: app-token}}}}"
    return f"""
        store: "{store}"
        providers: {{mock: {{dialect: openai, base_url: "{vendor.url}/v1", models: {models}}}}}
        routes: {routes}
        clients: {clients}
        {more}
    """


class Clock:
    def __init__(self):
        self.now = NOON

    def __call__(self):
        return self.now


def ask(proxy, headers=WEB, **fields):
    """The status, Retry-After and last event of a whole exchange."""
    response = proxy.stream(headers=headers, **fields)
    last_event = list(events(response))[-1]
    if isinstance(proxy, Proxy):
        # The exchange is charged just after its last write, which must be before the test moves the clock.
        proxy.call(lambda: None)
    return response.status, response.getheader("Retry-After"), last_event


def post_ticket(proxy, headers=WEB, **fields):
    return proxy.request("POST", "/v1/tickets", {"model": "chat", "messages": HELLO, **fields}, headers)


def ticket_url(proxy, headers=WEB, **fields):
    response = post_ticket(proxy, headers, **fields)
    assert response.status == 201
    return json.load(response)["url"]


def stored(location, day, by=("client", "target")):
    with contextlib.closing(open_store(str(location))) as store:
        return read_report(store.counts, [day], by, day)


# Never edit these: they are what users' stores hold.
BODY = '{"model":"chat","messages":[{"role":"user","content":"Hi"}]}'
DIGEST = hashlib.sha256(b"the-id").hexdigest()
ACTIVITY = '{"web":{"streams":2,"requests":{"1893499199":3}}}'
VERSION_1 = f"""
    PRAGMA application_id = 1380013904;
    PRAGMA user_version = 1;
    CREATE TABLE spending (day TEXT NOT NULL, client TEXT NOT NULL, process TEXT NOT NULL, requests INTEGER NOT NULL,
        input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, PRIMARY KEY (day, client, process))
        WITHOUT ROWID;
    CREATE TABLE presence (process TEXT PRIMARY KEY, at REAL NOT NULL, clients TEXT NOT NULL);
    CREATE TABLE tickets (digest TEXT PRIMARY KEY, client TEXT NOT NULL, expires_at REAL NOT NULL,
        size INTEGER NOT NULL, headers TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX tickets_by_expiry ON tickets (expires_at, client, size);
    INSERT INTO spending VALUES ('2030-01-01', 'web', 'a', 3, 20, 50), ('2029-12-31', 'web', 'a', 9, 9, 9),
        ('2029-01-01', 'web', 'a', 9, 9, 9);
    INSERT INTO presence VALUES ('a', 1893499199.5, '{ACTIVITY}');
    INSERT INTO tickets VALUES ('{DIGEST}', 'web', 1893499230, 60, '{{}}', CAST('{BODY}' AS BLOB));
"""


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


class Simulated:
    """Drives a gateway's ledger without sockets, so that minutes of traffic take a moment.

    Its rounds with the store run only when `sync` is called.
    """

    def __init__(self, proxy):
        self.proxy = proxy
        self.ledger = proxy.ledger
        self.target = proxy.config.model_routes[0].targets[0][0]
        proxy.call(lambda: proxy.timers.clear_alarm(self.ledger.tally))
        wait_until(lambda: self.ledger.tally._round_began is None)

    def sync(self):
        self.ledger.tally.run_round()

    def begin(self, client="web", user=None, input_tokens=10):
        """Raises Refused. Returns what `write` and `end` take."""
        client = self.proxy.config.clients[client]
        admission = self.ledger.admit(client, user and self.ledger.user_name(client, user))
        self.ledger.count_input(admission, input_tokens)
        reservation = Reservation(self.target, "chat", Usage(input_tokens, 0))
        self.ledger.reserve(admission, reservation, "")
        return admission, reservation

    def write(self, running, output):
        self.ledger.note_output(*running, output)

    def end(self, running, input_tokens=10, output=20):
        self.ledger.charge(*running, Usage(input_tokens, output), estimated=False)
        self.ledger.release(running[0], Record("", "", ""))
