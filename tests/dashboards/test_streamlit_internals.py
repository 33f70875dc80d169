"""The two functions of Streamlit that the dashboard replaces. They are mocks, so nothing is looked up."""

from unittest.mock import Mock

import pytest
from streamlit import net_util
from streamlit.web.server import server_util

from dashboards.server import disable_address_lookups
from models.errors import RightsizerError

LOOKUPS = ("get_external_ip", "get_internal_ip")


@pytest.fixture(autouse=True)
def lookup(monkeypatch):
    mock = Mock(return_value=None)
    for name in LOOKUPS:
        monkeypatch.setattr(net_util, name, mock)
    return mock


def test_an_unknown_origin_no_longer_leads_to_a_lookup(lookup):
    assert not server_util.is_url_from_allowed_origins("http://other.test")
    assert lookup.call_count == 2
    disable_address_lookups()
    assert not server_util.is_url_from_allowed_origins("http://other.test")
    assert lookup.call_count == 2


@pytest.mark.parametrize(
    ("module", "name"), [*((net_util, name) for name in LOOKUPS), (server_util, "net_util")]
)
def test_a_release_without_them_is_refused(monkeypatch, module, name):
    monkeypatch.delattr(module, name)
    with pytest.raises(RightsizerError, match="cannot keep it offline"):
        disable_address_lookups()
