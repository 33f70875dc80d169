"""Seeded random clusters, with arrivals, failures and kills, against what `reconcile` must never do.

RANDOM_CLUSTERS=20 tries that many seeds.
"""

import os
import random
import re
from collections import defaultdict

import pytest

from models.resize.journal import read_journal
from tests.scenarios.living_cluster import (
    BUSY,
    CARDS_PER_NODE,
    IDLE,
    LIGHT,
    NIGHTLY,
    STOPPED,
    WHOLE,
    outcomes_of,
    workload_of,
)
from tests.servers import mig_manager
from tests.servers.kubelet import CRASH_LOOPING, READY

GRACE_HOURS, MAX_PODS = 2, 3
POLICY = f"""\
[automation]
actions = ["publish", "stop-idle", "resize", "repartition"]
namespaces = ["notebooks", "research", "serving"]
grace = "{GRACE_HOURS}h"
max_pods = {MAX_PODS}
"""
ARGO_CD = "argocd.argoproj.io/tracking-id"
PROTECTED = ("training", "working", "nightly", "in-git", "outsider")
STOPPABLE = ("idle", "hung")
MAKERS = {
    "training": lambda world, name, **options: world.job(name, BUSY, **options),
    "working": lambda world, name: world.notebook(name, BUSY),
    "nightly": lambda world, name: world.service(name, NIGHTLY),
    "in-git": lambda world, name: world.service(
        name, LIGHT, annotations={ARGO_CD: f"x:apps/Deployment:serving/{name}"}
    ),
    "outsider": lambda world, name: world.service(name, LIGHT, namespace="default"),
    "idle": lambda world, name: world.notebook(name, IDLE),
    "hung": lambda world, name: world.job(name, IDLE, queued=True),
    "small": lambda world, name: world.service(name, LIGHT),
    "fragile": lambda world, name: world.service(name, LIGHT),
}
WEIGHTS = (2, 1.5, 0.7, 0.5, 0.5, 4, 2, 8, 1)


def sort_of(name):
    return name.rpartition("-")[0]


class RandomStory:
    def __init__(self, world, seed):
        self.world, self.random, self.made = world, random.Random(seed), 0
        self.told_at, self.started_again = {}, set()
        self.layouts_at = defaultdict(list)
        world.queue(5 * CARDS_PER_NODE)
        world.quota("serving", 20)
        for number in range(5):
            world.node(f"gpu-{number}")
            for sort in self.random.choices([*MAKERS], WEIGHTS, k=self.random.choice((3, 4, 4))):
                short = sort == "training" and self.random.random() < 0.5
                self._make(sort, **{"hours": 6} if short else {})
        world.open()
        world.manager.fate = self._fate_of_layout

    def _fate_of_layout(self, _, layout):
        fails = layout != "all-disabled" and self.random.random() < 0.15
        return mig_manager.FAILS if fails else mig_manager.WORKS

    def _make(self, sort, **options):
        self.made += 1
        name = f"{sort}-{self.made}"
        if sort == "fragile":
            self.world.fates[name] = lambda pod: CRASH_LOOPING if "mig-" in str(pod["spec"]) else READY
        MAKERS[sort](self.world, name, **options)

    def let_something_happen(self):
        world, roll = self.world, self.random.random()
        small = sorted(name for name in world.owners if sort_of(name) == "small")
        stopped = sorted(
            name for name in world.owners.keys() - world.held().keys() if sort_of(name) == "idle"
        )
        if roll < 0.2:
            cards, queued = self.random.choice((1, 1, 2, 4)), self.random.random() < 0.5
            self._make("training", cards=cards, queued=queued, hours=self.random.choice((2, 5)))
        elif roll < 0.28:
            self._make("small")
        elif roll < 0.4 and small:
            world.delete(self.random.choice(small))
        elif roll < 0.46 and stopped:
            name = self.random.choice(stopped)
            world.uses[name] = BUSY
            world.api.patch(world.owners[name], {"metadata": {"annotations": {STOPPED: None}}})
            self.started_again.add(name)
        world.skip(minutes=self.random.choice((10, 10, 60, 240, 240)))

    def one_pass(self, *, troubled):
        world, roll = self.world, self.random.random() if troubled else 1
        before = world.running()
        killed_after = self.random.randrange(1, 12) if roll < 0.3 else None
        blind = ("--prometheus-url", f"{world.prometheus.url}/down") if 0.3 <= roll < 0.4 else ()
        layouts = len(world.manager.made)
        result = world.reconcile(POLICY, *blind, killed_after=killed_after)
        assert result.code in ((1,) if blind else (0, -9)), result.stderr
        for node, _ in world.manager.made[layouts:]:
            self.layouts_at[node].append(world.hours)
        self._require_no_harm(before)
        if result.code != -9:
            self._require_no_overdue_cordon()
        for name in world.owners.keys() - self.told_at.keys():
            warning = re.compile(rf"/{name} \S+\n.*\n  It will be stopped")
            if any(warning.search(post["message"]) for _, post in world.chat.posts):
                self.told_at[name] = world.hours
        return result

    def _require_no_harm(self, before):
        world = self.world
        uids, held = {pod["metadata"]["uid"] for pod in world.running()}, world.held()
        gone = [workload_of(pod) for pod in before if pod["metadata"]["uid"] not in uids]
        assert len(gone) <= MAX_PODS + 1  # a rollback is held to no budget
        for name in gone:
            assert sort_of(name) not in PROTECTED and name not in self.started_again, name
            if sort_of(name) in STOPPABLE:
                assert world.hours - self.told_at[name] >= GRACE_HOURS, name
            else:
                assert name in held, f"{name} was left with no pod"
        assert not world.manager.harms and len(world.cordoned()) <= 1
        for node, hours in self.layouts_at.items():
            assert all(later - first >= 24 for first, later in zip(hours, hours[2:], strict=False)), node
        offered = {
            name
            for node in world.api.list("Node")
            for name, count in node["status"]["allocatable"].items()
            if name.startswith("nvidia.com/") and int(count)
        }
        limits = world.api.get("ResourceQuota", "gpus", "serving")["status"]["hard"]
        assert {f"requests.{name}" for name in offered} <= limits.keys()

    def _require_no_overdue_cordon(self):
        for name in self.world.cordoned():
            work = read_journal(self.world.api.get("Node", name)).work
            assert work and work.deadline > self.world.now()

    def cards_freed(self):
        world, held = self.world, self.world.held()
        stopped = [name for name in world.owners.keys() - held.keys() if sort_of(name) in STOPPABLE]
        on_slices = sum(devices.total() - devices[WHOLE] for devices in held.values())
        return len(set(stopped) - self.started_again) + on_slices - world.partitioned_cards()


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_CLUSTERS", 3))))
def test_nobody_is_harmed_and_the_ledger_equals_a_count_by_hand(world, seed):
    story = RandomStory(world, seed)
    for _ in range(16):
        story.one_pass(troubled=True)
        story.let_something_happen()
    for _ in range(16):
        result = story.one_pass(troubled=False)
        if not world.writes and not outcomes_of(result, "waiting", "draining", "verifying", "reverting"):
            break
        world.skip(hours=4)
    else:
        raise AssertionError("it never came to rest")
    held = world.held()
    assert not world.cordoned()
    assert not [name for name in held.keys() - story.started_again if sort_of(name) in STOPPABLE]
    assert all(
        held[name] == {WHOLE: 1} for name in held if sort_of(name) in ("fragile", "in-git", "outsider")
    )
    status = world.run("status", "--store", "store", "-o", "json").json
    print(f"# seed {seed}: {len(world.passes)} passes, {world.manager.made}, {story.cards_freed()} freed")
    assert (status["cards_in_use"], status["ledger"]["cards_freed"]) == (
        world.cards_in_use(),
        story.cards_freed(),
    )
