"""The cache of cloud credentials, with a made-up fetch in place of a cloud's library."""

import asyncio

import pytest

from rawproxy.config.schema import Identity
from rawproxy.credentials import cache
from rawproxy.credentials.credential import Credential
from rawproxy.credentials.redactor import MAX_RETIRED, REDACTED, Redactor
from rawproxy.llm.errors.failure import Refused
from tests.quota.parts import NOON, Clock
from tests.support.vendor import PATIENCE_S

IDENTITY = Identity("google", "scope")
TOKEN = "the-token-in-use"


@pytest.fixture(autouse=True)
def made_up_fetch(monkeypatch):
    monkeypatch.setattr(cache, "_fetch", lambda identity: Credential(TOKEN, NOON + 3600))


def test_a_credential_is_fetched_again_once_a_clock_that_was_ahead_is_put_right():
    clock = Clock()
    credentials = cache.CredentialCache(Redactor(), clock)

    async def run():
        clock.now = NOON + 7200
        with pytest.raises(Refused, match="already expired"):
            await credentials.get(IDENTITY, PATIENCE_S)
        clock.now = NOON
        return await credentials.get(IDENTITY, PATIENCE_S)

    assert asyncio.run(run()).token == TOKEN


def test_a_credential_in_use_stays_hidden_when_a_reload_retires_many_secrets():
    redactor = Redactor([f"client-token-{number}" for number in range(MAX_RETIRED)])
    asyncio.run(cache.CredentialCache(redactor, Clock()).get(IDENTITY, PATIENCE_S))
    redactor.learn([])
    assert redactor.hide(TOKEN) == REDACTED
