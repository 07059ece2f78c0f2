"""The master key, and the header that names a user."""

import pytest

from tests.tools.litellm.parts import local, models


def test_a_master_key_in_a_variable_keeps_the_gateway_closed(with_variables):
    token = with_variables("xai/g", {"LITELLM_MASTER_KEY": "sk-1234"})["clients"]["master"]["token"]
    assert token in ("sk-1234", "${LITELLM_MASTER_KEY}")


def mapping(header, role):
    return {"header_name": header, "litellm_user_role": role}


@pytest.mark.parametrize(
    "settings",
    [
        {"user_header_name": "X-Email"},
        {"user_header_mappings": mapping("X-Email", "customer")},
        {"user_header_mappings": [mapping("X-Email", "internal_user")]},
        {"user_header_mappings": [mapping("X-Id", "internal_user"), mapping("X-Email", "customer")]},
    ],
)
def test_the_header_that_names_a_user(imported, settings):
    result = imported(models(local("q", 1), general_settings={"master_key": "os.environ/M", **settings}))
    assert result["clients"]["master"]["users"] == {"header": "X-Email"}
    assert "user_header" in imported(models(local("q", 1), general_settings=settings)).comments
