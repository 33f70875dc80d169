"""The real API server judges the same pods as we do, and the suggested defaults too."""

import random

import pytest

from models.devices.requests import resource_changes
from tests.models.costs.advice import entry, evaluated, ran, size
from tests.servers.api_client import ApiError

RULES = {
    "container bounds": {"type": "Container", "min": {"cpu": "500m"}, "max": {"cpu": "4", "memory": "8Gi"}},
    "defaults": {
        "type": "Container",
        "default": {"cpu": "2"},
        "defaultRequest": {"cpu": "1", "memory": "3Gi"},
    },
    "container ratio": {"type": "Container", "maxLimitRequestRatio": {"cpu": "2"}},
    "pod bounds": {"type": "Pod", "min": {"memory": "3Gi"}, "max": {"memory": "10Gi", "cpu": "8"}},
    "pod ratio": {"type": "Pod", "maxLimitRequestRatio": {"cpu": "1500m"}},
}


def create(server, namespace, kind, spec):
    manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "rule"}, "spec": spec}
    return server.create(manifest, namespace)


def admits(server, namespace, entries):
    spec = {"containers": [], "initContainers": []}
    for advice in entries:
        container = {
            "name": advice.container,
            "image": "x",
            "resources": resource_changes({}, advice.performance),
        }
        spec["initContainers" if advice.init else "containers"].append(container)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}
    try:
        server.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod, dryRun="All")
    except ApiError as error:
        assert error.status in (403, 422) and "serviceaccount" not in str(error), error
        return False
    return True


def random_pod(dice):
    for index in range(dice.choice([1, 1, 2, 3])):
        cores = dice.choice([None, 0.25, 1, 2, 3])
        limit = dice.choice([None, (cores or 1) * 1, (cores or 1) * 2, (cores or 1) * 3])
        advised = size(cores, dice.choice([None, 1, 4, 8, 9]), cpu_limit_cores=limit)
        yield entry(size(99, 99), advised, container=f"c{index}", init=index == 2)


@pytest.mark.parametrize("rule", RULES)
def test_we_block_exactly_the_pods_that_it_refuses(control_plane, namespace, rule):
    stored = create(control_plane, namespace, "LimitRange", {"limits": [RULES[rule]]})
    dice = random.Random(rule)
    pods = [list(random_pod(dice)) for _ in range(60)]
    ours = [
        not any(advice.has("not-schedulable") for advice in evaluated(*pod, limit_ranges=[stored])[0])
        for pod in pods
    ]
    assert set(ours) == {True, False}
    refused = pods[ours.index(False)]
    control_plane.wait_for(
        lambda: not admits(control_plane, namespace, refused), "the LimitRange to take hold"
    )
    assert ours == [admits(control_plane, namespace, pod) for pod in pods]


def test_it_accepts_the_suggested_defaults_and_the_advice_under_them(control_plane, namespace):
    entries = [
        entry(size(8, 64), size(1.5, 3), name="a"),
        entry(size(), size(6, 40, memory_limit_bytes=None), name="b"),
    ]
    _, summary = evaluated(*entries, pods={"a": [ran(100, 100)], "b": [ran(100, 100)]})
    create(control_plane, namespace, "LimitRange", {"limits": [{"type": "Container", **summary.limit_range}]})
    stored = create(control_plane, namespace, "ResourceQuota", {"hard": summary.resource_quota})
    nothing = dict.fromkeys(summary.resource_quota, "0")
    control_plane.patch_status(stored, {"hard": summary.resource_quota, "used": nothing})
    assert all(admits(control_plane, namespace, [advice]) for advice in entries)
