"""What the client makes of a hub that answers badly. test_idle_stops.py has the real one."""

import pytest
from pydantic import ValidationError

from collectors.hubs import HubClient
from models.errors import UsageError
from models.kube.hubs import JupyterHub, hub_of
from tests.servers.certificates import Authority
from tests.servers.loopback import LoopbackServer, Reply

TOKEN = "made-up-token"


class Hub(LoopbackServer):
    def __init__(self, reply, key_pair=None):
        super().__init__(key_pair)
        self.reply, self.requests = reply, []

    def answer(self, request):
        self.requests.append(request)
        if self.reply is None:
            self.stopping.wait()
        return self.reply


def page(*users):
    return Reply(200, {"items": list(users), "_pagination": {"next": None}})


def user(name, pod, namespace="jhub", ready=True):
    state, times = (
        {"pod_name": pod, "namespace": namespace},
        {"last_activity": None, "started": "2026-01-01T00:00:00Z"},
    )
    return {"name": name, "servers": {"": {"state": state, "ready": ready, **times}}}


@pytest.fixture
def ask(tmp_path):
    (token_file := tmp_path / "token").write_text(TOKEN)

    def servers(hub, seconds=30, **fields):
        settings = {"namespace": "jhub", "url": hub.url, "token_file": token_file} | fields
        return HubClient(JupyterHub(**settings), seconds).servers()

    return servers


@pytest.mark.parametrize(
    "reply",
    [
        Reply(302, "", {"Location": "/hub/login"}),
        Reply(403, f"token {TOKEN} is wrong"),
        Reply(503, TOKEN),
        Reply(200, "<html>Sign in</html>"),
        page({"name": "ada", "servers": {"": {"ready": True}}}),
        None,
    ],
)
def test_a_bad_answer_or_none_rules_out_a_stop_and_is_neither_followed_nor_quoted(ask, reply):
    with Hub(reply) as hub:
        why = ask(hub, seconds=30 if reply else 0.2).objection("jupyter-ada")
    assert why.code == "hub-unavailable" and TOKEN not in str(why) and len(hub.requests) <= 1


def test_a_private_certificate_is_trusted_only_with_its_authority(ask, tmp_path):
    authority = Authority(tmp_path / "ca")
    with Hub(page(user("ada", "jupyter-ada")), authority.issue("hub")) as hub:
        assert "ca_file" in ask(hub).unavailable.fix and not hub.requests
        assert ask(hub, ca_file=tmp_path / "missing").unavailable
        assert ask(hub, ca_file=authority.certificate).server_in("jupyter-ada").user == "ada"


def test_a_missing_token_file_is_named(ask, tmp_path):
    with Hub(page()) as hub:
        assert "lost" in ask(hub, token_file=tmp_path / "lost").unavailable.fix and not hub.requests


@pytest.mark.parametrize(
    "users",
    [
        [user("ada", "other")],
        [user("ada", "pod", namespace="elsewhere")],
        [user("ada", "pod", ready=False)],
        [user("ada", "pod"), user("bo", "pod")],
        [user("..", "pod")],
    ],
)
def test_a_pod_is_a_servers_only_if_the_hub_says_so_of_exactly_one(ask, users):
    with Hub(page(*users)) as hub:
        assert ask(hub).objection("pod").code == "unknown-to-hub"


@pytest.mark.parametrize(
    "url", ["hub.example.org", "https://a:b@hub.example.org", "https://hub.example.org/?token=1"]
)
def test_an_address_that_is_none_or_could_hold_a_secret_is_refused(url):
    with pytest.raises(ValidationError, match="https://HOST"):
        JupyterHub(namespace="jhub", url=url, token_file="token")


def test_a_namespace_has_one_hub():
    hub = JupyterHub(namespace="jhub", url="http://hub.invalid/hub/api/", token_file="token")
    assert hub_of([hub], "jhub").home_page == "http://hub.invalid/hub/home" and not hub_of([hub], "other")
    with pytest.raises(UsageError):
        hub_of([hub, hub], "jhub")
