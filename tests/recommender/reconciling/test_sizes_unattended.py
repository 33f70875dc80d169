"""Which sizes a pass changes, on real servers with a simulated clock."""

from dataclasses import replace

import pytest

from tests.scenarios.living_cluster import BUSY, HOUR, LIGHT, STOPPED, WHOLE, outcomes_of
from tests.servers.kubelet import CRASH_LOOPING, READY

SLICE = "nvidia.com/mig-1g.5gb"
SLICED = {"mig": [{"1g.5gb": 7}, {}, {}, {}]}
OPT_IN = {"gpu-rightsizer/apply": "true"}


def policy(*lines, namespaces='["*"]'):
    return "\n".join(("[automation]", 'actions = ["resize"]', f"namespaces = {namespaces}", *lines, ""))


def limits_of(world, name):
    return world.api.get(world.owners[name])["spec"]["template"]["spec"]["containers"][0]["resources"][
        "limits"
    ]


def set_stopped(world, value):
    world.api.patch(world.owners["bench"], {"metadata": {"annotations": {STOPPED: value}}})
    world.skip(hours=2)


def test_nothing_is_on_by_default_and_only_what_is_opted_in_and_frees_a_card_is_restarted(world):
    world.node("gpu-0", **SLICED)
    world.service("covered", LIGHT)
    world.service("annotated", LIGHT, namespace="research", annotations=OPT_IN)
    world.service("neither", LIGHT, namespace="research")
    world.service("cpu-alone", LIGHT, cards=0, annotations=OPT_IN)
    world.open()

    for nothing in ("", '[automation]\nnamespaces = ["*"]\n', policy('dry_run = ["resize"]')):
        assert world.reconcile(nothing).code == 0 and not world.writes
    assert outcomes_of(world.passes[-1], "proposed").keys() == {"covered", "annotated", "neither"}

    first = world.reconcile(policy(namespaces='["serv*"]'))
    assert outcomes_of(first) == {
        "covered": "verifying",
        "annotated": "verifying",
        "neither": "not-opted-in",
        "cpu-alone": "no-gain",
    }
    world.skip(hours=4)
    second = world.reconcile(policy("restart_annotated = true", namespaces='["serv*"]'))
    assert outcomes_of(second, "done").keys() == {"covered", "annotated"}
    assert outcomes_of(second)["cpu-alone"] == "verifying"
    assert {name: {*held} for name, held in world.held().items() if held} == {
        "covered": {SLICE},
        "annotated": {SLICE},
        "neither": {WHOLE},
    }


def test_changes_keep_to_the_window_and_the_budget_and_one_that_is_undone_stays_undone(world):
    world.node("gpu-0", **SLICED)
    for name in ("one", "two", "three"):
        world.service(name, LIGHT)
    world.open()
    opens = world.now().hour + 3
    rules = policy("max_pods = 2", f'windows = [{{schedule = "0 {opens % 24} * * *", duration = "3h"}}]')

    closed = world.reconcile(rules).json["outcomes"]
    assert {(each["code"], int(each["retry_at"][11:13])) for each in closed} == {
        ("outside-window", opens % 24)
    }
    assert not world.writes
    world.skip(hours=3)
    assert sorted(outcomes_of(world.reconcile(rules)).values()) == ["over-budget", "verifying", "verifying"]
    world.skip(minutes=10)
    assert sorted(outcomes_of(world.reconcile(rules)).values()) == ["done", "done", "verifying"]

    world.skip(minutes=10)
    undo = ("undo", "-n", "serving", "one", "--kubeconfig", world.api.kubeconfig, "--no-wait", "--yes")
    assert world.run(*undo).code == 0
    for _ in range(2):
        world.skip(days=3)
        world.reconcile(policy())
    assert outcomes_of(world.passes[-1])["one"] == "resting" and world.held()["one"] == {WHOLE: 1}


def test_a_change_that_fails_is_rolled_back_even_with_prometheus_down_and_one_that_regresses_is_mended(world):
    world.node("gpu-0", **SLICED)
    world.service("crashes", LIGHT)
    world.service("grows", LIGHT)
    world.open()
    world.fates["crashes"] = lambda pod: CRASH_LOOPING if SLICE in str(pod["spec"]) else READY
    world.reconcile(policy())

    world.skip(minutes=10)
    blind = world.reconcile(policy(), "--prometheus-url", f"{world.prometheus.url}/nothing-here")
    assert blind.code == 1 and len(blind.json["errors"]) == 1
    assert outcomes_of(blind) == {"crashes": "crash-looping", "grows": "done"}
    assert WHOLE in limits_of(world, "crashes")

    world.uses["grows"] = replace(LIGHT, util=BUSY.util)
    world.skip(hours=4)
    assert outcomes_of(world.reconcile(policy()), action="undo") == {"grows": "verifying"}
    world.skip(hours=4)
    assert outcomes_of(world.reconcile(policy()), action="resize")["crashes"] == "backing-off"
    assert world.held() == {"crashes": {WHOLE: 1}, "grows": {WHOLE: 1}}


@pytest.mark.parametrize("is_started_first", [False, True])
def test_a_stopped_workbench_gets_a_slice_and_keeps_it_only_while_one_is_free(world, is_started_first):
    world.node("gpu-0", mig=[{"1g.5gb": 1}, {}, {}, {}])
    world.notebook("bench", LIGHT)
    world.open()
    rules = 'max_slowdown = "60%"\n' + policy()

    assert outcomes_of(world.reconcile(rules)) == {"bench": "notebook"}
    set_stopped(world, "2026-01-01T00:00:00Z")
    assert outcomes_of(world.reconcile(rules)) == {"bench": "done"}
    set_stopped(world, None)
    world.reconcile(rules)
    assert world.held() == {"bench": {SLICE: 1}}

    set_stopped(world, "2026-01-01T00:00:00Z")
    world.service("squatter", LIGHT, limits={SLICE: 1})
    world.skip(minutes=10)
    if is_started_first:
        set_stopped(world, None)
        assert "bench" not in world.held()
    assert outcomes_of(world.reconcile(rules), action="undo").keys() == {"bench"}
    set_stopped(world, None)
    assert world.held()["bench"] == {WHOLE: 1}


def test_a_service_that_ran_out_of_memory_gets_more_and_loses_nothing(world):
    world.node("gpu-0")
    world.service("killed", replace(BUSY, oom_at=[-2 * HOUR]))
    world.open()
    (outcome,) = world.reconcile(policy()).json["outcomes"]
    assert outcome["phase"] == "verifying"
    assert {line.split()[1] for line in outcome["diff"][1:]} == {"requests.memory:", "limits.memory:"}
    assert int(limits_of(world, "killed")["memory"].removesuffix("Gi")) > 8
