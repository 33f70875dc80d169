"""The runs of one pool are judged, checked afresh and counted by their own GPUs."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from models.actions.idle_candidates import candidates_of
from models.devices.nvidia import WHOLE_GPU
from models.followup.ledger_entries import new_stops
from models.kube.owners import Pool
from models.sizes import Gpu, Share
from models.usage.buckets import DAY_SECONDS, Window
from models.usage.workloads import Member, RecordedStop, Snapshot
from recommender.applying.fresh_check import FreshCheck, _Reading
from recommender.settings import Settings
from tests.models.sizing.builders import (
    A100,
    CATALOG,
    END,
    HOUR,
    ROOMY,
    WHOLE,
    card,
    mig,
    pod,
    size,
    workload,
)
from tests.models.test_ledger import ago, report_on

H100 = "NVIDIA H100 80GB HBM3"
TWO, SLICE = Gpu(resource=WHOLE_GPU, count=2), mig("1g.5gb")
SHARED = Gpu(resource=WHOLE_GPU, count=1, share=Share(by="time-slicing"))


def run(name, gpu, busy=None, model=A100, **fields):
    """`busy` has the activity of each GPU that reports. By default all do, and are idle."""
    busy = [0] * gpu.count if busy is None else busy
    cards = (
        card(each, model=model, profile=gpu.profile, index=index, shared=bool(gpu.share))
        for index, each in enumerate(busy)
    )
    own = ROOMY.model_copy(update={"gpu": gpu})
    return pod(*cards, name=f"{name}-0", run=name, cores=0.01, size=own, **{"bound": True} | fields)


def pool(*runs, others=(), **fields):
    """The last run is the newest. `others` are the pool's runs that lack this role."""
    members = {each.run: Member() for each in runs}
    fields |= {"pool": Pool(members=tuple(sorted((*members, *others)))), "members": members}
    return workload(*runs, current=runs[-1].size, kind="Job", name="hung", lifecycle="batch", **fields)


def candidates(*parts):
    return {each.name: each for each in candidates_of(report_on(*parts), ())}


def idle(*parts):
    return {name for name, each in candidates(*parts).items() if each.idle}


def objection(candidate, *parts, silent=()):
    """Checks it afresh. The pods in `silent` have just lost the samples of one GPU."""
    check = FreshCheck(None, Settings(), SimpleNamespace(now=lambda: ago(0)))
    reporting = Counter({each.pod: len(each.devices) for part in parts for each in part.pods})
    snapshot = Snapshot("ml0", Window(END - DAY_SECONDS, END), parts)
    view = SimpleNamespace(inventory=SimpleNamespace(objects={}))
    check._read = lambda *_: _Reading(snapshot, view, reporting - Counter(silent), (), END)
    why = check.objection(candidate, timedelta(hours=8), ago(12 * HOUR))
    return why and why.code


@pytest.mark.parametrize(
    ("older", "newest"), [(WHOLE, TWO), (TWO, WHOLE), (SLICE, TWO), (TWO, SLICE), (WHOLE, SLICE)]
)
def test_idle_runs_are_found_and_pass_the_fresh_check_whatever_the_newest_holds(older, newest):
    runs = pool(run("a", older), run("b", newest))
    assert idle(runs) == {"a", "b"} and not size(runs).observed.gpu_silent
    assert [objection(each, runs) for each in candidates(runs).values()] == [None, None]


def test_a_share_of_a_card_protects_only_the_run_that_has_it():
    assert idle(pool(run("a", WHOLE), run("b", SHARED))) == {"a"}
    assert idle(pool(run("a", SHARED), run("b", WHOLE))) == {"b"}


@pytest.mark.parametrize(
    ("busy", "code"), [([0], "telemetry-gap"), ([], "telemetry-gap"), ([0, 0.6], "in-use")]
)
def test_a_run_with_a_gpu_that_is_unseen_or_at_work_is_never_idle(busy, code):
    warned = candidates(pool(run("a", TWO), run("b", WHOLE)))["a"]
    now = pool(run("a", TWO, busy), run("b", WHOLE))
    assert idle(now) == {"b"} and not size(now).should_stop
    assert objection(warned, now) == code


def test_the_fresh_check_wants_a_new_sample_of_each_of_the_runs_own_gpus():
    runs = pool(run("a", TWO), run("b", WHOLE))
    assert objection(candidates(runs)["a"], runs, silent=["a-0"]) == "telemetry-gap"


@pytest.mark.parametrize(("busy", "expected"), [([0], {"a", "b"}), ([0.6], {"a"}), ([], {"a"})])
def test_a_run_is_judged_by_the_roles_that_it_has(busy, expected):
    masters = pool(run("a", WHOLE), run("b", WHOLE), role="Master")
    workers = pool(replace(run("b", WHOLE, busy), pod="b-1"), others=["a"], role="Worker")
    assert idle(masters, workers) == expected
    assert objection(candidates(masters, workers)["a"], masters, workers) is None


def test_a_role_whose_pods_have_not_come_keeps_its_run_from_being_idle():
    masters = pool(run("a", WHOLE), run("b", WHOLE), role="Master")
    workers = replace(pool(run("b", WHOLE), others=["a"], role="Worker"), members=masters.members)
    assert idle(masters, workers) == {"b"}


def test_an_unseen_gpu_counts_in_a_role_that_has_none_in_the_newest_run():
    masters = pool(run("a", WHOLE), run("b", WHOLE), role="Master")
    pods = replace(run("a", WHOLE, []), pod="a-1"), replace(run("b", None, []), pod="b-1")
    workers = pool(*pods, role="Worker")
    assert idle(masters, workers) == {"b"}
    assert objection(candidates(masters)["a"], masters, workers) == "telemetry-gap"


def test_a_stop_records_the_runs_own_card():
    found = candidates(pool(run("a", WHOLE), run("b", TWO, model=H100)))
    assert [found[name].gpu_model for name in "ab"] == [CATALOG.find(each).id for each in (A100, H100)]


@pytest.mark.parametrize("gpu", [WHOLE, TWO, SLICE])
def test_the_ledger_counts_a_stopped_run_by_its_own_gpus_and_card(gpu):
    model = CATALOG.find(H100).id
    stopped = run("a", gpu, model=H100, ended=HOUR, bound=False)
    newest = run("b", Gpu(resource=WHOLE_GPU, count=4))
    runs = pool(stopped, newest, stops={"a": RecordedStop(ago(HOUR), pods=1, gpu_model=model)})
    (entry,) = new_stops([], runs, size(runs))
    assert (entry.name, entry.baseline.size.gpu, entry.gpu_model) == ("a", gpu, model)
