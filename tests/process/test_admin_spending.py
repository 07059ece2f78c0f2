"""What the admin page says of users, and of money that it does not know, in a real browser."""

import re
import socket

from tests.support.browser import browser, page  # noqa: F401
from tests.support.harness import HELLO
from tests.support.process import serve
from tests.support.streams import Streams, ask
from tests.support.vendor import DONE, finish, stream, text, usage

# ruff: noqa: F811


def test_spending_is_unknown_after_a_start_with_the_store_down(tmp_path, cleanup, vendor, page):
    unheard = cleanup.enter_context(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    config = f"""
        admin: 127.0.0.1:0
        store: redis://127.0.0.1:{unheard.getsockname()[1]}
        clients: {{web: {{token: token-of-web, quota: {{cost_per_day: 5}}}}}}
        providers: {{p: {{base_url: '{vendor.url}', models: {{m: {{price: {{input: 1, output: 1}}}}}}}}}}
        routes: [{{model: quick, to: p/m}}]
    """
    page.goto(cleanup.enter_context(serve(tmp_path, config)).admin_url)
    page.locator("#clients").get_by_text("unknown of $5.00").wait_for()
    assert "$0" not in page.inner_text("main") and "The store is down" in page.inner_text("#notices")


def test_users_are_listed_and_a_first_request_is_not_shown_as_free(tmp_path, cleanup, new_vendor, page):
    priced, unpriced = new_vendor().plays(stream(text("A"), finish(), usage(4000, 1000), DONE)), new_vendor()
    config = f"""
        admin: 127.0.0.1:0
        clients:
          web: {{token: token-of-web, users: {{header: X-User, quota: {{cost_per_day: 0.015}}}}}}
          lab: {{token: token-of-lab, quota: {{tokens_per_day: 1000}}}}
        providers:
          priced: {{base_url: '{priced.url}', models: {{m: {{price: {{input: 1, output: 10}}}}}}}}
          unpriced: {{base_url: '{unpriced.url}'}}
        routes: [{{model: quick, to: priced/m}}, {{model: slow, to: unpriced/m}}]
    """
    proxy = cleanup.enter_context(serve(tmp_path, config))
    ann = {"x-api-key": "token-of-web", "X-User": "<i>ann"}
    ask(proxy, headers=ann)
    ask(proxy, "typo", headers=ann)
    running = Streams(proxy, unpriced, 1, {"x-api-key": "token-of-lab"})
    page.goto(proxy.admin_url)
    page.locator("#users tr", has_text="<i>ann").get_by_text("$0.014 of $0.015 (93%)").wait_for()
    page.locator("#failures").get_by_text("user <i>ann").wait_for()
    lab = page.locator("#clients tr", has_text="lab")
    assert "1 stream open" in lab.inner_text() and "$" not in lab.inner_text()
    waiting = proxy.send("POST", "/v1/stream", {"model": "slow", "messages": HELLO}, {"x-api-key": "token-of-lab"})
    page.locator("#notices").get_by_text(re.compile("budget of .*lab.* has 1 request waiting")).wait_for()
    waiting.close()
    running.end()
    lab.get_by_text("unpriced").first.wait_for()
