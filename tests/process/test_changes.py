"""The rules of a reload, and the watcher's care over files that are being written. Nothing here is bound."""

import queue
import time

import pytest

from rawproxy.config.loader import ConfigError, load
from rawproxy.process.reload import watcher
from rawproxy.process.reload.changes import by_socket, match_to_sockets, needs_restart
from rawproxy.process.reload.guards import check_reload
from tests.support.process import write_config
from tests.support.vendor import PATIENCE_S

MODELS = "providers: {p: {dialect: openai, base_url: 'http://127.0.0.1:1'}}\nroutes: [{model: m, to: p}]\n"
PATHS = "routes: [{path: /app, to: 'http://127.0.0.1:1'%s}]\n"
TOKENS = "clients: {web: {token: token-of-web}}\n"
PUBLIC, LOCAL, ANONYMOUS = "listen: 0.0.0.0:8080\n", "listen: 127.0.0.1:8080\n", "anonymous: true\n"


@pytest.fixture
def config(tmp_path):
    return lambda text: load(write_config(tmp_path, text), {})


@pytest.mark.parametrize(
    ("running", "new"),
    [
        (PUBLIC + MODELS + TOKENS, LOCAL + MODELS),
        (PUBLIC + MODELS + TOKENS, LOCAL + MODELS + ANONYMOUS),
        (PUBLIC + MODELS + ANONYMOUS, LOCAL + MODELS),
        (PUBLIC + PATHS % "", LOCAL + MODELS),
        (PUBLIC + PATHS % ", clients: [web]" + TOKENS, LOCAL + PATHS % ""),
    ],
)
def test_a_public_listener_that_stays_bound_is_not_left_open(config, running, new):
    with pytest.raises(ConfigError, match=r"0\.0\.0\.0:8080 stays bound"):
        check_reload(config(running), config(new))


def test_nor_is_it_in_two_steps(config):
    running, moved = config(PUBLIC + MODELS + TOKENS), config(LOCAL + MODELS + TOKENS)
    check_reload(running, moved)
    with pytest.raises(ConfigError, match="stays bound"):
        check_reload(match_to_sockets(running, moved), config(LOCAL + MODELS))


def test_a_listener_can_be_opened_on_purpose(config):
    running, new = config(PUBLIC + MODELS + TOKENS), config(PUBLIC + MODELS + ANONYMOUS)
    check_reload(running, new)
    assert match_to_sockets(running, new).anonymous


def test_a_provider_may_be_removed_but_not_lose_its_keys(config):
    running = config(MODELS.replace("dialect", "keys: [sk-one], dialect"))
    check_reload(running, config(PATHS % ""))
    with pytest.raises(ConfigError, match="provider p would lose all its keys"):
        check_reload(running, config(MODELS))


def test_tunnels_follow_their_addresses_not_their_order(config):
    running = by_socket(config("tunnels: [{listen: ['127.0.0.1:1', '127.0.0.1:2', '127.0.0.1:3'], to: 'a:9'}]"))
    new = config("tunnels: [{listen: '127.0.0.1:3', to: 'c:9'}, {listen: '127.0.0.1:1', to: 'b:9'}]")
    assert [tunnel.to.host for tunnel in match_to_sockets(running, new).tunnels] == ["b", "a", "c"]
    assert needs_restart(running, new) == ["tunnels.listen"]


def test_a_change_is_polled_for_well_within_two_seconds():
    assert watcher.IDLE_POLL_S + watcher.POLL_S * watcher.QUIET_POLLS <= 1.5


def test_a_file_that_changes_during_a_load_is_loaded_again(tmp_path, cleanup):
    path = write_config(tmp_path, MODELS)
    writes, results = [MODELS + "drain: 2s"], queue.SimpleQueue()

    def load_while_someone_writes():
        loaded = load(path, {})
        if writes:
            write_config(tmp_path, writes.pop())
        return loaded

    watching = watcher.Watcher(load_while_someone_writes, watcher.stamps([path]), lambda new, _: results.put(new))
    cleanup.callback(watching.close)
    watching.ask()
    assert results.get(timeout=PATIENCE_S).drain == 2


def test_a_file_written_during_the_first_load_counts_as_changed(tmp_path):
    began = time.time()
    path = write_config(tmp_path, MODELS)
    assert watcher.stamps_as_read([path], began) != watcher.stamps([path])
    assert watcher.stamps_as_read([path], began + 3600) == watcher.stamps([path])
