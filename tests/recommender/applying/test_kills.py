"""Killed after any write, every command is finished by a rerun or taken back by an undo.

Each seed draws a cluster, the pods and managers that will fail, how far the cluster gets between two writes,
and how long nobody looks after a kill.
"""

import itertools
import random

import pytest

from tests.models.planning.test_planning_quotas import quota
from tests.recommender.applying.rig import LAYOUT, OPT_IN, SLICE, STOPS_FIRST, WHOLE, ok, on_servers, shrunk
from tests.recommender.applying.simulated import is_ready
from tests.scenarios import manifests
from tests.servers import kubelet, mig_manager

SHAPES = [{}, {"spec": STOPS_FIRST}, {"maker": manifests.statefulset}]
RESTARTS = {"resizePolicy": [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]}


class Story:
    """One command on one drawn cluster, with the state that it must reach and the one that undo must."""

    def __init__(self, site, chance):
        self.site, self.rig, self.chance, self.workloads = site, site.rig, chance, []
        self.build()
        self.rig.node("z", gpus=0)
        site.start()
        if self.rig.simulated:
            self.rig.before_write = lambda *_: [
                self.rig.api.play() for _ in range(chance.choice([0, 0, 1, 5]))
            ]

    def service(self, name, **options):
        self.workloads.append(self.rig.service(name, **self.chance.choice(SHAPES) | options))
        return self.workloads[-1]

    def undo(self):
        return self.rig.undo(*(each["metadata"]["name"] for each in self.workloads), "--yes")

    def kill_after(self, count, command):
        """Runs the command until its `count`th write, and returns whether it got that far."""
        self.rig.writes.clear()
        self.rig.kill_after = lambda writes: len(writes) == count
        self.last = command()
        killed, self.rig.kill_after = self.last.code == -9, None
        for _ in range(self.chance.choice([0, 3, 30]) if self.rig.simulated else 0):
            self.rig.api.sleep(self.chance.choice([0, 1, 60]))
        return killed

    def is_at_rest(self):
        """Whether every workload has its pods ready, and no journal has anything under way."""
        api, namespace = self.rig.api, self.rig.namespace
        api.wait_for(lambda: all(map(self.rig.steady, self.workloads)), "every rollout to end")
        api.wait_for(lambda: all(map(is_ready, api.list("Pod", namespace))), "every pod to be ready")
        objects = (*self.workloads, *api.list("Node"), *api.list("ResourceQuota", namespace))
        return not any(self.rig.journal(each).work for each in objects)

    def is_undone(self):
        return (
            self.is_at_rest()
            and all(map(self.rig.is_as, self.workloads))
            and self.site.state() == self.site.before
        )


class Resizing(Story):
    flags = ()

    def build(self):
        self.rig.node()
        for name in ("good", "doubtful"):
            self.service(name, replicas=self.chance.randint(1, 2), annotations=OPT_IN, **RESTARTS)
        self.fate = self.chance.choice([kubelet.READY, kubelet.OOM_KILLED])
        self.rig.kubelet.fate = lambda pod: (
            self.fate if shrunk(pod) and pod["metadata"]["labels"]["app"] == "doubtful" else kubelet.READY
        )
        self.report = self.rig.report(*self.workloads)

    def run(self):
        return self.rig.apply(self.report, "--yes", "--max-age", "30d", *self.flags)

    def is_done(self):
        at_rest = self.is_at_rest()
        sizes = [{shrunk(pod) for pod in self.rig.pods(name)} for name in ("good", "doubtful")]
        return at_rest and sizes == [{True}, {self.fate == kubelet.READY}]

    def is_undone(self):
        return super().is_undone() and not any(map(shrunk, self.rig.api.list("Pod", self.rig.namespace)))


class ResizingInPlace(Resizing):
    flags = ("--in-place",)


class Stopping(Story):
    def build(self):
        self.rig.node(gpus=4)
        for name in ("one", "two"):
            self.service(name, gpu=WHOLE, annotations={"gpu-rightsizer/stop-idle-after": "8h"})
        self.report = self.rig.report(*map(self.rig.idle, self.workloads))

    def run(self):
        """Warns, and once that is due stops. A pod that started after a warning would cancel the stop."""
        if (warned := self.rig.reclaim(self.report, "--yes", "--grace", 0)).code:
            return warned
        self.rig.clock.skip(2)
        return self.rig.reclaim(self.report, "--yes", "--grace", 0)

    def is_done(self):
        return self.is_at_rest() and not self.rig.api.list("Pod", self.rig.namespace)

    def undo(self):
        """A warning is taken back by `reclaim` itself, as when the workload is in use again."""
        result = super().undo()
        if result.code == 0:
            in_use = (self.rig.idle(each, hours=1) for each in self.workloads)
            return self.rig.reclaim(self.rig.report(*in_use), "--yes")
        return result


class Repartitioning(Story):
    """`a` is drained onto `c`, and `b` is emptied by a move onto `a`."""

    def build(self):
        for node, name, annotations in (("a", "keeper", {}), ("b", "mover", OPT_IN)):
            self.rig.node(node, gpus=1)
            self.service(name, gpu=WHOLE, annotations=annotations)
        self.rig.node("c", gpus=1)
        self.limit = self.rig.api.create(quota(self.rig.namespace, {"nvidia.com/gpu": 3}))
        self.rig.api.wait_for(lambda: self.rig.api.get(self.limit)["status"].get("used"))
        self.plan = self.site.plan(["a", "b"], self.workloads[1:])
        self.broken = self.chance.choice([None, None, "b"])

    def run(self):
        self.site.manager.fate = lambda node, layout: (
            mig_manager.FAILS if (node, layout) == (self.broken, LAYOUT) else mig_manager.WORKS
        )
        return self.site.apply(self.plan, "--yes", "--max-age", "30d", "--patch-quotas")

    def is_done(self):
        layouts = {"a": LAYOUT, "b": "all-disabled" if self.broken else LAYOUT, "c": "all-disabled"}
        wanted = {name: (layout, False) for name, layout in layouts.items()}
        moved = SLICE.resource in self.rig.resources(self.workloads[1])["limits"]
        return self.is_at_rest() and moved and wanted.items() <= self.site.nodes().items()

    def undo(self):
        return self.site.undo("--yes")

    def is_undone(self):
        return super().is_undone() and self.rig.is_as(self.limit)


STORIES = [Resizing, ResizingInPlace, Stopping, Repartitioning]


def kill_after_each_write(story):
    for command, has_converged in ((story.run, story.is_done), (story.undo, story.is_undone)):
        for kills in itertools.count():
            if not story.kill_after(1, command):
                break
            assert kills < 100, story.rig.writes
        assert has_converged(), story.last.stderr


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", STORIES)
def test_killed_after_each_write_a_rerun_converges(site, kind, seed):
    kill_after_each_write(kind(site, random.Random(seed)))


@on_servers
@pytest.mark.parametrize("kind", [Resizing, Stopping, Repartitioning])
def test_killed_after_each_write_a_rerun_converges_on_real_servers(site, kind):
    kill_after_each_write(kind(site, random.Random(1)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", STORIES)
def test_killed_after_any_write_an_undo_converges(site, kind, seed):
    story = kind(site, random.Random(seed))
    for count in itertools.count(1):
        killed = story.kill_after(count, story.run)
        ok(story.undo())
        assert story.is_undone(), count
        if not killed:
            break
    assert count > 4
