"""A reload never drops a guard by accident, and the log says what it added and removed."""

import contextlib
import signal

import pytest
import trustme

from rawproxy.config.loader import ConfigError, load
from rawproxy.process.reload.guards import check_reload
from rawproxy.process.reload.summary import summarize
from tests.support.process import write_config

MODELS = "providers: {p: {base_url: 'http://127.0.0.1:1'}}\nroutes: [{model: m, to: p}]\n"
WEB = """\
clients:
  web:
    token: token-of-web
    models: [m]
    expires: 2999-01-01
    quota:
      streams: 5
      tokens_per_day: 5
"""


@pytest.fixture
def in_place(tmp_path):
    def rewrite(text):
        (tmp_path / "config.yaml").write_text(text)
        return load(tmp_path / "config.yaml", {})

    return rewrite


def test_no_cut_of_a_file_is_applied_until_it_has_all_its_guards(in_place):
    whole = MODELS + WEB
    running, applied = in_place(whole), []
    for length in range(len(MODELS) - 1, len(whole) + 1):
        with contextlib.suppress(ConfigError):
            check_reload(running, in_place(whole[:length]))
            applied.append(whole[length:])
    assert applied == ["\n", ""]


@pytest.mark.parametrize(
    ("kept", "cut", "loss"),
    [
        (MODELS + "clients:\n  web:\n    token: tok", "en-of-web\n", "the token of client web went on"),
        (
            "clients: {a: {token: token-a}}\nroutes:\n  - path: /a\n    to: http://127.0.0.1:1\n",
            "    clients: [a]\n",
            "the path /a/ had `clients`",
        ),
        (
            "routes: [{model: m, to: p}]\nproviders:\n  p:\n    vendor: openai\n    keys: [sk-company-key]\n",
            "    base_url: http://127.0.0.1:1\n",
            "provider p had `base_url`",
        ),
        (
            MODELS + "listen:\n  address: 127.0.0.1:2\n  tls:\n    cert: a.pem\n    key: a.pem\n",
            "  client_ca: a.pem\n",
            "127.0.0.1:2 had `client_ca`",
        ),
    ],
)
def test_a_guard_that_is_missing_where_the_file_stops_needs_a_signal_or_a_rename(tmp_path, in_place, kept, cut, loss):
    trustme.CA().issue_cert("a.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "a.pem")
    running, new = in_place(kept + cut), in_place(kept)
    with pytest.raises(ConfigError, match=f"half written: it ends where {loss}"):
        check_reload(running, new)
    check_reload(running, new, asked=True)
    check_reload(running, load(write_config(tmp_path, kept), {}))


@pytest.mark.parametrize(
    "new", [MODELS + "clients:\n  web: {token: token-of-web}\n", "clients:\n  web:\n    token: token-of-web\n" + MODELS]
)
def test_a_guard_may_be_edited_out_where_the_file_plainly_goes_on(in_place, new):
    check_reload(in_place(MODELS + WEB), in_place(new))


def test_the_summary_names_what_came_and_went_and_stays_short(in_place):
    old = in_place(MODELS + WEB + "  gone: {token: token-of-gone}\n")
    new = in_place(MODELS.replace("to: p}", "to: p/big}, {model: n, to: p}") + WEB.replace("      streams: 5\n", ""))
    assert summarize(old, new) == (
        "added target p/big of route m, route n; removed client gone, target p/* of route m,"
        " `quota.streams` of client web"
    )
    assert summarize(old, old) == "nothing added or removed"
    many = in_place(MODELS + WEB + "".join(f"  c{n}: {{token: token-{n}}}\n" for n in range(100)))
    assert summarize(old, many).endswith("client c19 and 80 more; removed client gone")


def test_the_summary_confirms_a_rotation_without_showing_a_secret(in_place):
    config = """
providers: {p: {base_url: 'http://127.0.0.1:1', keys: [KEY]}}
routes: [{model: m, to: p}]
clients: {web: {token: TOKEN}, other: {token: token-of-other}}
"""
    old = in_place(config)
    new = in_place(config.replace("KEY", "new-key").replace("TOKEN", "new-token"))
    assert summarize(old, new) == "changed the keys of provider p, the tokens of client web"


def test_the_gateway_stays_closed_until_it_is_opened_on_purpose(site, workers):
    proxy = site.serve(workers + "clients: {web: {token: token-of-web}}")
    site.write(workers)
    proxy.signal(signal.SIGHUP)
    proxy.said("reload refused.*remove all `clients`")
    assert {proxy.stream("quick").status for _ in range(4)} == {401}
    site.write(workers + "anonymous: true")
    proxy.reload()
    proxy.said("reloaded, config .*: added `anonymous: true`; removed client web")
    assert proxy.stream("quick").status == 200
