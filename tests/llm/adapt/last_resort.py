"""Prepares a request as it is sent when all other repairs have failed."""

import json

from rawproxy.routing.repairs import PLAIN_FORM
from tests.llm.adapt.worn import WAYS_IN, profile_of


def plainest(api, body, repair=PLAIN_FORM, target=None):
    dialect, vendor, model = target or (api, "", "m")
    call = WAYS_IN[api].parse(json.dumps({"model": "asked"} | body).encode(), {})
    return call.prepare({dialect: profile_of(dialect, vendor)}, model, frozenset(), False, repairs=(PLAIN_FORM, repair))
