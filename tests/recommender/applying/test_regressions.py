"""`undo --regressed` mends a change that did harm, and `status` says "restored" only once a pod runs."""

import pytest

from models.followup.status import status_of
from models.report import Report
from models.size_changes import Signal, SizeChange
from recommender.cli import acting
from recommender.settings import Settings
from recommender.sources import live_changes
from tests.recommender.applying.rig import OPT_IN, SLICE, WHOLE, fails, ok
from tests.servers import kubelet

SATURATED = Signal(name="gpu-saturation", text="It is saturated.", worse=True, blames=("gpu",))


@pytest.fixture
def web(rig):
    """A service that `apply` has moved from the only whole card to the smallest slice."""
    rig.node("whole", gpus=1)
    rig.node("sliced", gpus=1, mig={"1g.5gb": 1, "2g.10gb": 1, "3g.20gb": 1})
    web = rig.service(gpu=WHOLE, annotations=OPT_IN)
    ok(rig.apply(rig.report(rig.entry(web, gpu=SLICE)), "--yes"))
    return web


@pytest.fixture
def report(rig, web):
    """The report of a day later, which finds the slice saturated."""
    entry, at = rig.entry(web, gpu=SLICE), rig.clock.now()
    change = SizeChange(
        at=at,
        before=entry.current.model_copy(update={"gpu": rig.idle(web).current.gpu}),
        after=entry.current,
        by="apply",
        verdict="regressed",
        reason=SATURATED.text,
        signals=[SATURATED],
    )
    rig.clock.skip(86400)
    return rig.report(entry.model_copy(update={"changes": (change,)}))


def change_in_status(report, monkeypatch):
    monkeypatch.setattr(live_changes, "open_kube", acting.require_kube)
    status = status_of(
        live_changes.with_live_changes(Report.model_validate_json(report.read_text()), Settings())
    )
    return next(change for change in status.changes if change.verdict == "regressed")


@pytest.mark.parametrize(
    ("taken", "gets"),
    [
        ([], "gpu"),
        (["gpu"], "mig-2g.10gb"),
        (["gpu", "mig-2g.10gb"], "mig-3g.20gb"),
        (["gpu", "mig-2g.10gb", "mig-3g.20gb"], "mig-1g.5gb"),
    ],
)
def test_it_gets_its_old_card_or_else_the_next_size_that_is_free(rig, web, report, monkeypatch, taken, gets):
    for number, resource in enumerate(taken):
        rig.service(f"other-{number}", gpu={f"nvidia.com/{resource}": 1})
    mended = gets != SLICE.resource.removeprefix("nvidia.com/")
    result = ok(rig.run("undo", "--regressed", report, "--yes"))
    assert result.states == {"web": "done" if mended else "no-room"}
    (pod,) = rig.kubelet.wait_until_ready(1, labelSelector="app=web")
    assert f"nvidia.com/{gets}" in pod["spec"]["containers"][0]["resources"]["limits"]
    assert change_in_status(report, monkeypatch).restored == mended
    written = len(rig.writes)
    ok(rig.run("undo", "--regressed", report, "--yes"))
    assert len(rig.writes) == written


def test_a_larger_slice_that_fails_is_rolled_back_and_not_tried_on_every_run(rig, web, report):
    rig.service("other", gpu=WHOLE)
    rig.kubelet.fate = lambda pod: kubelet.CRASH_LOOPING if "mig-2g" in str(pod["spec"]) else kubelet.READY
    fails(rig.run("undo", "--regressed", report, "--yes"), "crash-looping")
    written = len(rig.writes)
    assert ok(rig.run("undo", "--regressed", report, "--yes")).states == {"web": "no-room"}
    assert len(rig.writes) == written


def test_an_old_size_with_no_room_is_not_called_restored(rig, web, report, monkeypatch):
    other = rig.service("other", gpu=WHOLE)
    outcome = ok(rig.undo("web", "--yes")).outcomes["web"]
    assert outcome["phase"] == "verifying" and "room" in outcome["waits_for"]
    change = change_in_status(report, monkeypatch)
    assert change.waits and not change.restored
    rig.api.delete(other)
    rig.api.wait_for(lambda: rig.steady(web))
    assert change_in_status(report, monkeypatch).restored
