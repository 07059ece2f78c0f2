"""Hashed tokens, tokens that expire, and `rawproxy token`."""

import hashlib
import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from rawproxy.cli import main
from rawproxy.config.loader import ConfigError, load
from rawproxy.credentials.redactor import Redactor
from tests.support.harness import HELLO
from tests.support.process import serve, write_config
from tests.support.vendor import wait_until

ROUTES = "providers: {v: {base_url: 'http://127.0.0.1:1'}}\nroutes: [{model: chat, to: v}]\n"
TOKEN = "rp_" + "0123456789abcdef" * 3


def sha256(token):
    return hashlib.sha256(token.encode()).hexdigest()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def in_days(count):
    return datetime.now(UTC).date() + timedelta(days=count)


@pytest.mark.parametrize("name", ["webui", "团队 a: #1", "- x", "null"])
def test_the_command_prints_a_new_token_and_config_lines_that_load(tmp_path, capsys, name):
    assert main(["token", "--", name]) == 0
    token, lines = capsys.readouterr()
    assert re.fullmatch(r"rp_[0-9a-f]{48}\n", token)
    assert token.strip() not in lines
    config = load(write_config(tmp_path, ROUTES + lines), {})
    assert (config.clients[name].token_hashes, config.warnings) == ((sha256(token.strip()),), ())
    main(["token", "--", name])
    assert capsys.readouterr().out != token


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        (f"a: {{token: {{sha256: {TOKEN}}}}}", "64 hex digits, and not the token"),
        (f"a: {{token: {{sha256: {sha256('')}}}}}", "hash of empty text"),
        ("a: {token: {sha256: ''}}", "cannot be empty"),
        (f"a: {{token: {TOKEN}}}, b: {{token: {{sha256: {sha256(TOKEN).upper()}}}}}", "a and b share a token"),
        (f"a: {{token: {TOKEN}, expires: 30/06/2027}}", "such as 2027-06-30"),
        (f"a: {{token: {TOKEN}, expires: 2027-02-30}}", "such as 2027-06-30"),
    ],
)
def test_mistakes_are_named_without_the_token(tmp_path, clients, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(write_config(tmp_path, f"{ROUTES}clients: {{{clients}}}"), {})
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(("days", "warning"), [(9, None), (7, "expires at the end of"), (-1, "expired on")])
def test_check_warns_from_a_week_before(tmp_path, capsys, days, warning):
    path = write_config(tmp_path, f"{ROUTES}clients: {{a: {{token: {TOKEN}, expires: {in_days(days)}}}}}")
    assert main(["check", "-c", str(path)]) == 0
    listing, warnings = capsys.readouterr()
    assert f"expires {in_days(days)}" in listing
    assert f"{warning} {in_days(days)}" in warnings if warning else not warnings


def test_a_token_works_through_its_last_day_in_utc(tmp_path):
    config = load(write_config(tmp_path, f"{ROUTES}clients: {{a: {{token: {TOKEN}, expires: 2027-06-30}}}}"), {})
    midnight = datetime(2027, 7, 1, tzinfo=UTC).timestamp()
    assert [config.clients["a"].has_expired(midnight + shift) for shift in (-0.001, 0)] == [False, True]


@pytest.mark.parametrize("spelling", ["rp_", "rp%5F", "rp\\u005f"])
def test_our_tokens_are_hidden_without_being_known(spelling):
    text = f"sharp_edges x{TOKEN.replace('rp_', spelling)}/y"
    assert Redactor().hide(text) == "sharp_edges x[redacted]/y"


def test_hashed_and_expired_tokens_on_every_way_in(tmp_path, vendor):
    own, old = "a-token-of-my-own-making", "rp_" + "f" * 48
    (tmp_path / "hash").write_text(sha256(TOKEN).upper() + "\n")
    config = f"""
        providers: {{v: {{base_url: '{vendor.url}'}}}}
        routes: [{{model: chat, to: v}}, {{path: /raw, to: '{vendor.url}', clients: [new, old]}}]
        clients:
          new: {{token: {{sha256: {{file: hash}}}}, expires: {in_days(30)}}}
          own: {{token: [plain-token, {{sha256: {sha256(own)}}}]}}
          old: {{token: {{sha256: {sha256(old)}}}, expires: {in_days(-1)}}}
    """
    body = {"model": "chat", "messages": HELLO}
    with serve(tmp_path, config) as proxy:

        def ticket():
            return json.load(proxy.request("POST", "/v1/tickets", body, bearer(TOKEN)))["url"]

        statuses = [proxy.stream(headers=bearer(each)).status for each in (TOKEN, own, "plain-token", sha256(TOKEN))]
        assert statuses == [200, 200, 200, 401]
        for path in "/v1/stream", "/v1/tickets", "/raw/x":
            refused = proxy.request("POST", path, body, bearer(old))
            assert (refused.status, f"expired on {in_days(-1)}".encode() in refused.read()) == (401, True)

        proxy.request("POST", f"/raw/x?key={TOKEN}", body, bearer(TOKEN) | {"x-api-key": old}).read()
        assert vendor.requests[-1].target == "/raw/x"
        assert "rp_" not in str(vendor.requests[-1].headers)

        assert proxy.request("GET", ticket()).status == 200
        unused = ticket()
        (tmp_path / "hash").unlink()
        wait_until(lambda: proxy.stream(headers=bearer(TOKEN)).status == 401)
        assert proxy.request("GET", unused).status == 204

        proxy.request("GET", f"/{TOKEN}/{own}").read()
        wait_until(lambda: any('"/[redacted]/[redacted]"' in line for line in proxy.out))
