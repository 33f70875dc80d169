"""What owners hear of a new size and of a hub's server, and the decisions that need no real hub."""

from datetime import timedelta

import pytest

from collectors.hubs import HubClient
from collectors.kube.groups import LiveReader
from models.actions.steps import Step, Subject
from models.actions.view import View
from models.devices.catalog import load_catalog
from models.findings import Finding
from models.kube.hubs import HubServer, HubServers
from models.outcomes import Phase
from models.refusals import Code, Refusal
from models.report import Report
from recommender.cli import acting
from recommender.notifying.messages import messages_of
from recommender.settings import Settings
from recommender.sources.live_changes import with_resizes
from tests.recommender.applying.rig import KINDS, WHOLE, fails, ok
from tests.recommender.applying.test_stops import OPTS_IN, STOP_AT, annotations
from tests.scenarios import manifests

RESIZING = Settings(automation={"actions": ["resize"]})


def bodies(rig, report, heard=()):
    messages = messages_of(report, (), (), heard, RESIZING)
    return [each.body(report, rig.clock.now().date()) for each in messages]


def test_a_new_size_is_told_once_and_no_longer_advised(rig):
    rig.node()
    path = rig.report(rig.service())
    before = Report.model_validate_json(path.read_text())
    assert "This would do" in bodies(rig, before)[0]
    ok(rig.apply(path, "web", "--yes"))
    view = View(LiveReader(acting.require_kube(None)), KINDS, load_catalog(), rig.clock.now())
    after = with_resizes(
        before, view, [Step(Subject("resize", rig.namespace, "Deployment", "web"), Phase.DONE)]
    )
    (body,) = bodies(rig, after)
    assert "from CPU 4" in body and "to CPU 500m" in body and "recommend undo" in body
    assert "This would do" not in body
    heard = {notice.key for message in messages_of(after, (), (), (), RESIZING) for notice in message.notices}
    assert bodies(rig, after, heard) == []


@pytest.fixture
def pod(rig):
    rig.node()
    rig.api.create(
        manifests.pod(rig.namespace, "jupyter-ada", limits=WHOLE, requests={"cpu": 4}, annotations=OPTS_IN)
    )
    return rig.kubelet.wait_until_ready(1)[0]


@pytest.mark.parametrize("code", ["gpu-idle", "oom-killed", "regressed", None])
def test_advice_to_a_hubs_user_names_no_command_or_manifest(rig, pod, code):
    findings = [Finding(code=code, message="Run `kubectl delete`.", keeps=["gpu"])] if code else []
    entry = rig.entry(pod).model_copy(update={"lifecycle": "interactive", "findings": findings})
    (body,) = bodies(rig, Report(recommendations=[entry]))
    assert "press Stop" in body or "When you next start it" in body
    assert not any(word in body for word in ("kubectl", "recommend", "resources:"))


class Hub:
    """A hub that takes each request to stop, and does nothing."""

    def __init__(self, rig, pod, monkeypatch):
        self.rig, self.pod, self.requests, self.error = rig, pod, [], None
        self.activity = [rig.clock.now() - timedelta(days=1)]
        monkeypatch.setattr(HubClient, "servers", lambda _: self._servers())
        monkeypatch.setattr(HubClient, "request", lambda _, *request: self._take(request))
        (rig.folder / "hub.toml").write_text(
            f'[[jupyterhubs]]\nnamespace = "{rig.namespace}"\nurl = "http://hub.invalid"\ntoken_file = "t"\n'
        )
        assert ok(self.reclaim()).states == {"jupyter-ada": "announced"}
        rig.clock.skip(12 * 3600 + 1)

    def _servers(self):
        at = self.activity.pop(0) if len(self.activity) > 1 else self.activity[0]
        return HubServers([HubServer("a/b", "c d", "jupyter-ada", True, at)])

    def _take(self, request):
        self.requests.append(request)
        if self.error:
            raise self.error

    def reclaim(self):
        report = self.rig.report(self.rig.idle(self.pod))
        return self.rig.reclaim(report, "--yes", "--config", "hub.toml", "--store", "store")


@pytest.mark.parametrize("answers", [True, False])
def test_a_hub_is_asked_once_and_a_stop_with_no_effect_backs_off(rig, pod, monkeypatch, answers):
    hub = Hub(rig, pod, monkeypatch)
    hub.error = None if answers else Refusal(Code.HUB_UNAVAILABLE, "It did not answer in time.")
    assert hub.reclaim().states == {"jupyter-ada": "verifying" if answers else "hub-unavailable"}
    assert ok(hub.reclaim()).states == {"jupyter-ada": "verifying"}
    rig.clock.skip(600)
    fails(hub.reclaim(), "timed-out")
    assert ok(hub.reclaim()).states == {"jupyter-ada": "backing-off"}
    assert hub.requests == [("DELETE", "users/a%2Fb/servers/c%20d")]


def test_activity_in_the_last_moment_cancels_the_stop(rig, pod, monkeypatch):
    hub = Hub(rig, pod, monkeypatch)
    hub.activity.append(rig.clock.now())
    assert ok(hub.reclaim()).states == {"jupyter-ada": "in-use"}
    assert not hub.requests and STOP_AT not in annotations(rig, pod)


def test_the_service_that_a_hub_makes_for_a_server_shows_no_callers(rig, pod, monkeypatch):
    rig.api.patch(pod, {"metadata": {"labels": {"server": "ada"}}})
    service = manifests.custom(
        "Service", rig.namespace, "ada", {"selector": {"server": "ada"}}, api_version="v1", owner=pod
    )
    service["metadata"]["ownerReferences"][0]["controller"] = False
    rig.api.create(service)
    assert Hub(rig, pod, monkeypatch).reclaim().states == {"jupyter-ada": "verifying"}
