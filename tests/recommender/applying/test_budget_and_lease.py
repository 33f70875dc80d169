"""One budget counts what any run has under way, and a Lease keeps two runs apart."""

import signal
from datetime import timedelta

import pytest

from tests.recommender.applying.rig import (
    LEASE,
    OPT_IN,
    SLICE,
    STOPS_FIRST,
    WHOLE,
    fails,
    ok,
    on_servers,
    shrunk,
)
from tests.servers import kubelet
from tests.servers.control_plane import rule


def most_at_once(rig, workloads):
    """Returns a list that, at each write from now on, gains the number of open changes."""
    seen = []
    rig.before_write = lambda *_: seen.append(sum(rig.journal(each).work is not None for each in workloads))
    return seen


@pytest.mark.parametrize(
    ("flags", "most"), [((), 5), (("--max-pods", 2), 2), (("--max-pods", 2, "--no-wait"), 2)]
)
def test_only_so_many_pods_are_disrupted_at_once_and_all_get_their_turn(rig, flags, most):
    rig.node()
    workloads = [rig.service(name, annotations=OPT_IN) for name in "abcdefg"]
    seen = most_at_once(rig, workloads)
    ok(rig.apply(rig.report(*workloads), "--yes", *flags))
    assert max(seen) == most and not any(map(rig.has_spec_of, workloads))


def test_a_change_larger_than_the_budget_goes_alone(rig):
    rig.node()
    workloads = [
        rig.service("small"),
        rig.service("large", replicas=3, spec=STOPS_FIRST),
        rig.service("last"),
    ]
    seen = most_at_once(rig, workloads[:2])
    result = ok(rig.apply(rig.report(*workloads), "small", "large", "last", "--yes", "--max-pods", 2))
    assert set(result.states.values()) == {"done"} and max(seen) == 1


@pytest.mark.parametrize(("fate", "state"), [(kubelet.UNREADY, "over-budget"), (kubelet.READY, "done")])
def test_what_an_earlier_run_began_counts_until_it_has_taken_effect_or_is_overdue(rig, fate, state):
    rig.node()
    first, second = rig.service("first"), rig.service("second")
    report = rig.report(first, second)
    rig.kubelet.fate = lambda pod: (
        fate if shrunk(pod) and "first" in pod["metadata"]["name"] else kubelet.READY
    )
    ok(rig.apply(report, "first", "--yes", "--no-wait"))
    alone = ("second", "--yes", "--max-pods", 1, "--wait-timeout", 30)
    assert rig.apply(report, *alone).states == {"second": state}
    rig.clock.skip(600)
    ok(rig.apply(report, *alone))
    assert not rig.has_spec_of(second)


def test_two_changes_are_not_promised_the_same_slices(rig):
    rig.node(mig=[{"1g.5gb": 3}, {}, {}, {}, {}])
    both = [rig.service(name, gpu=WHOLE, replicas=2, spec=STOPS_FIRST) for name in "ab"]
    result = fails(rig.apply(rig.report(*(rig.entry(each, gpu=SLICE) for each in both)), "a", "b", "--yes"))
    assert result.states == {"a": "done", "b": "no-room"} and rig.is_as(both[1])


def test_a_change_waits_for_the_spare_gpu_that_another_is_using(rig):
    rig.node(gpus=3)
    both = [rig.service(name, gpu=WHOLE) for name in "ab"]
    assert ok(rig.apply(rig.report(*both), "a", "b", "--yes")).states == {"a": "done", "b": "done"}


def hold_lease(rig, seconds_ahead):
    at = rig.clock.now() + timedelta(seconds=seconds_ahead)
    spec = {"holderIdentity": "another", "renewTime": f"{at:%Y-%m-%dT%H:%M:%S.%fZ}"}
    lease = rig.api.find(LEASE) or {"metadata": {"name": "gpu-rightsizer"}}
    rig.api.request("PUT", LEASE, lease | {"spec": spec})


@pytest.mark.parametrize(("seconds", "code"), [(0, 0), (3600, 1)])
def test_a_run_waits_for_the_lease_and_a_dry_run_does_not(rig, seconds, code):
    report = rig.report(rig.service(replicas=0))
    hold_lease(rig, seconds)
    assert ok(rig.apply(report, "web")).states == {"web": "proposed"}
    assert rig.apply(report, "web", "--yes", "--wait-timeout", 60).code == code
    assert bool(rig.writes) == (code == 0)
    assert rig.api.get(LEASE)["spec"]["holderIdentity"] == ("another" if code else None)


def test_a_run_that_has_lost_the_lease_writes_no_more(rig):
    report = rig.report(*(rig.service(name, replicas=0) for name in "ab"))

    def take_over(_, path):
        if path.endswith("/events"):
            rig.clock.skip(20)
            hold_lease(rig, 0)

    rig.before_write = take_over
    assert "taken over" in fails(rig.apply(report, "a", "b", "--yes")).stderr
    assert [path.rpartition("/")[2] for _, path in rig.writes] == ["a", "events"]


@on_servers
def test_a_second_run_is_kept_out_and_after_a_real_kill_another_machine_undoes_it(rig, recommend):
    rig.node()
    web, other = rig.service(), rig.service("other", replicas=0)
    report = rig.report(web, other)
    rig.doom(kubelet.UNREADY)
    with recommend.start(
        "apply", "--report", report, "web", "--yes", "--kubeconfig", rig.api.kubeconfig
    ) as process:
        try:
            rig.api.wait_for(lambda: any(map(shrunk, rig.pods())), "the new pod")
            sleep, waits = rig.clock.sleep, []
            rig.clock.sleep = lambda seconds: (
                waits.append(rig.is_as(other)),
                process.kill(),
                rig.clock.skip(16),
            )
            ok(rig.apply(report, "other", "--yes"))
            rig.clock.sleep = sleep
        finally:
            process.send_signal(signal.SIGKILL)
    assert waits == [True] and not rig.is_as(other)
    ok(rig.undo("web", "--yes"))
    assert rig.is_as(web) and [shrunk(pod) for pod in rig.pods()] == [False]


@on_servers
def test_a_tenant_who_may_hold_no_lease_can_still_apply_and_undo(rig):
    rig.node()
    web = rig.service()
    tenant = rig.api.service_account(
        rig.namespace, [rule("get patch", "deployments.apps"), rule("list", "pods")]
    )
    assert ok(rig.apply(rig.report(web), "web", "--yes", account=tenant)).states == {"web": "done"}
    assert ok(rig.undo("web", "--yes", account=tenant)).states == {"web": "done"}
    assert rig.is_as(web)
