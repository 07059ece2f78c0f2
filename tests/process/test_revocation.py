"""Deleting a token's file, under a running gateway."""

import json

import pytest

from tests.support.harness import HELLO
from tests.support.process import serve
from tests.support.vendor import wait_until


def test_deleting_a_tokens_file_revokes_that_token_and_nothing_else(tmp_path, vendor):
    for name in "ann", "bob":
        (tmp_path / name).write_text(f"token-of-{name}")
    config = f"""
        providers: {{v: {{base_url: '{vendor.url}'}}}}
        routes: {{model: chat, to: v}}
        clients: {{ann: {{token: {{file: ann}}}}, bob: {{token: {{file: bob}}}}}}
    """
    with serve(tmp_path, config, hurried=True) as process:

        def status(name):
            return process.stream(headers={"Authorization": f"Bearer token-of-{name}"}).status

        body, as_ann = {"model": "chat", "messages": HELLO}, {"Authorization": "Bearer token-of-ann"}
        ticket = json.load(process.request("POST", "/v1/tickets", body, as_ann))["url"]
        (tmp_path / "ann").unlink()
        wait_until(lambda: status("ann") == 401)
        assert (status("bob"), process.request("GET", ticket).status) == (200, 204)
        (tmp_path / "bob").unlink()
        wait_until(lambda: status("bob") == 401)
        assert process.stream().status == 401  # with no token left, it is closed rather than open
        (tmp_path / "ann").write_text("token-of-ann")
        wait_until(lambda: status("ann") == 200)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_token_is_revoked_even_while_reloads_are_refused(tmp_path, vendor, workers):
    for name in "ann", "bob", "key":
        (tmp_path / name).write_text(f"token-of-{name}")
    config = f"""
        workers: {workers}
        providers: {{v: {{base_url: '{vendor.url}', keys: {{file: key}}}}}}
        routes: {{model: chat, to: v}}
        clients: {{ann: {{token: {{file: ann}}}}, bob: {{token: {{file: bob}}}}}}
    """
    with serve(tmp_path, config, hurried=True) as process:

        def statuses(name):
            return {process.stream(headers={"Authorization": f"Bearer token-of-{name}"}).status for _ in range(6)}

        (tmp_path / "key").unlink()
        process.said("reload refused")
        (tmp_path / "ann").unlink()
        wait_until(lambda: statuses("ann") == {401})
        assert statuses("bob") == {200}
        for name in "ann", "key":
            (tmp_path / name).write_text(f"token-of-{name}")
        wait_until(lambda: statuses("ann") == {200})
