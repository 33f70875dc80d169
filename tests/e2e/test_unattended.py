"""The story of docs/automation.md: with only `reconcile` acting, 40% of the cards come free."""

import itertools
import re
from datetime import timedelta
from pathlib import Path

import pytest

from tests.scenarios import manifests
from tests.scenarios.living_cluster import (
    BUSY,
    IDLE,
    LIGHT,
    NIGHTLY,
    WHOLE,
    outcomes_of,
)
from tests.servers.api_client import ApiError

GUIDE = Path(__file__).parents[2] / "docs" / "automation.md"
POLICY = re.search(r"cat > policy.toml <<'EOF'\n(.*?)EOF", GUIDE.read_text(), re.DOTALL)[1]
ARGO_CD = {"argocd.argoproj.io/tracking-id": "embedder:apps/Deployment:serving/embedder"}
AT_WORK = (
    *("pretrain", "finetune", "ablation", "nb-busy-0", "nb-busy-1", "nb-busy-2", "nb-light", "nb-snoozed"),
    *("jupyter-busy", "jupyter-reading", "nightly", "chat", "embedder"),
)
IDLE_ONES = {
    *("nb-idle-0", "nb-idle-1", "nb-idle-2", "nb-snoozed-for-ever", "forgotten"),
    *("jupyter-ada", "jupyter-bo", "jupyter-cy", "hung-0", "hung-1", "hung-2"),
}
SMALL = {f"small-{letter}" for letter in "abcdefghi"}
GAPS = ({"minutes": 10}, {"hours": 4}, {"hours": 1})


def build(world):
    """Ten nodes of four cards, all held. No node is empty, and none holds only what could move."""

    def snoozed(days):
        return {"gpu-rightsizer/ignore-until": f"{world.now() + timedelta(days=days):%Y-%m-%d}"}

    world.queue(40)
    for namespace, cards in {"serving": 20, "interns": 0}.items():
        world.quota(namespace, cards)
    world.node("gpu-0")
    world.job("pretrain", BUSY, cards=3)
    world.notebook("nb-idle-0", IDLE)
    world.node("gpu-1")
    world.notebook("nb-busy-0", BUSY)
    world.notebook("nb-busy-1", BUSY)
    world.hub_server("ada", IDLE)
    world.hub_server("bo", IDLE)
    world.node("gpu-2")
    world.job("hung-0", IDLE, queued=True)
    world.job("hung-1", IDLE, queued=True)
    world.service("small-a", LIGHT)
    world.service("small-b", LIGHT)
    world.node("gpu-3")
    world.service("small-c", LIGHT, replicas=2)
    world.service("small-d", LIGHT)
    world.service("nightly", NIGHTLY)
    world.node("gpu-4")
    world.hub_server("busy", BUSY)
    world.hub_server("reading", IDLE, at_the_keyboard=True)
    world.hub_server("cy", IDLE)
    world.service("small-e", LIGHT)
    world.node("gpu-5")
    world.job("finetune", BUSY, cards=2, queued=True)
    world.job("hung-2", IDLE, queued=True)
    world.service("small-f", LIGHT)
    world.node("gpu-6")
    world.service("embedder", LIGHT, annotations=ARGO_CD)
    world.service("chat", BUSY)
    world.service("small-g", LIGHT)
    world.notebook("nb-idle-1", IDLE)
    world.node("gpu-7")
    world.notebook("nb-light", LIGHT)
    world.notebook("nb-busy-2", BUSY)
    world.notebook("nb-idle-2", IDLE)
    world.service("small-h", LIGHT)
    world.node("gpu-8")
    world.job("ablation", BUSY, cards=4)
    world.node("gpu-9")
    world.notebook("nb-snoozed", IDLE, annotations=snoozed(days=20))
    world.notebook("nb-snoozed-for-ever", IDLE, annotations=snoozed(days=3650))
    world.service("small-i", LIGHT)
    world.service("forgotten", IDLE)
    world.open()


class Story:
    """Runs passes at uneven times, and keeps a count by hand of what they free."""

    def __init__(self, world):
        self.world, self.gpu_hours, self._gaps = world, 0, itertools.cycle(GAPS)
        self._work = self._work_now()

    def _work_now(self):
        owners = (self.world.api.get(self.world.owners[name]) for name in AT_WORK)
        return [owner["spec"] for owner in owners], {
            pod["metadata"]["uid"] for pod in self.world.pods_of(*AT_WORK)
        }

    def cards_freed(self):
        held = self.world.held()
        on_slices = sum(held[name].total() - held[name][WHOLE] for name in SMALL & held.keys())
        return len(IDLE_ONES - held.keys()) + on_slices - self.world.partitioned_cards()

    def until(self, is_reached, most_hours):
        world, began = self.world, self.world.hours
        while True:
            result = world.reconcile(POLICY)
            print(f"# {world.cards_in_use()} cards in use")
            assert result.code == 0, result.stderr
            assert self._work_now() == self._work and not world.manager.harms
            assert len(world.cordoned()) <= 1
            if is_reached(result):
                return
            assert world.hours - began < most_hours
            before, freed = world.hours, self.cards_freed()
            world.skip(**next(self._gaps))
            self.gpu_hours += freed * (world.hours - before)

    def until_quiet(self, most_hours):
        def is_quiet(result):
            return not self.world.writes and not outcomes_of(result, "waiting", "draining", "verifying")

        self.until(is_quiet, most_hours)

    def require_the_ledger_to_agree(self):
        status = self.world.run("status", "--store", "store", "-o", "json").json
        print(self.world.run("status", "--store", "store").stdout, self.gpu_hours)
        assert status["cards_in_use"] == self.world.cards_in_use()
        assert status["ledger"]["cards_freed"] == self.cards_freed()
        # The ledger counts in quarters of an hour, and a layout's cost at the higher of two passes' rates.
        assert status["ledger"]["gpu_hours"] == pytest.approx(self.gpu_hours, rel=0.05)


def test_one_policy_frees_40_percent_of_the_cards_and_gives_them_back_when_whole_ones_are_wanted(world):
    build(world)
    story = Story(world)
    assert world.cards_in_use() == 40

    rehearsed = world.reconcile(POLICY, yes=False)
    print(world.reconcile(POLICY, "-o", "table", yes=False).stdout)
    assert not world.writes and not world.chat.posts
    assert outcomes_of(rehearsed, "proposed").keys() == IDLE_ONES

    story.until_quiet(most_hours=48)
    held = world.held()
    assert world.cards_in_use() == 21 and story.cards_freed() == 19
    assert not IDLE_ONES & held.keys() and not any(held[name][WHOLE] for name in SMALL)
    assert not world.waiting() and not world.cordoned() and len(world.manager.made) == 1
    story.require_the_ledger_to_agree()
    require_reasons_for_the_rest(world)
    require_no_way_around_a_quota(world, story)

    for name in SMALL:
        world.delete(name)
    world.job("large", BUSY, cards=4)
    for number in range(17):
        world.job(f"sweep-{number}", BUSY, queued=True, hours=3)
    world.settle()
    assert "large" not in world.held()

    def have_run(_):
        ended = sum(job["status"].get("succeeded", 0) for job in world.api.list("Job"))
        return ended == 17 and "large" in world.held()

    story.until(have_run, most_hours=16)
    story.until_quiet(most_hours=12)
    assert not any(outcomes_of(result, "cancelled") for result in world.passes if result.stdout[0] == "{")
    assert world.partitioned_cards() == 0 and len(world.manager.made) == 2
    assert not world.waiting() and not world.cordoned()
    (group,) = world.api.get("ClusterQueue", "batch")["spec"]["resourceGroups"]
    assert group["flavors"][0]["resources"][2:] == [{"name": WHOLE, "nominalQuota": "40"}]
    assert story.cards_freed() == 11
    story.require_the_ledger_to_agree()


def require_reasons_for_the_rest(world):
    last = world.passes[-1]
    sizes = outcomes_of(last, action="resize")
    assert (sizes["embedder"], sizes["nb-light"], sizes["chat"]) == ("gitops", "notebook", "no-gain")
    (for_git,) = (each for each in last.json["outcomes"] if each.get("patch"))
    patched = world.api.request(
        "PATCH",
        world.api.path(world.owners["embedder"]),
        for_git["patch"],
        "application/json-patch+json",
        dryRun="All",
    )
    assert (
        "nvidia.com/mig-1g.5gb" in patched["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]
    )


def require_no_way_around_a_quota(world, story):
    world.quota("newcomers", 0)
    story.until_quiet(most_hours=6)
    for namespace in ("interns", "newcomers"):
        with pytest.raises(ApiError, match="exceeded quota"):
            world.api.create(manifests.pod(namespace, "greedy", limits={"nvidia.com/mig-1g.5gb": 1}))
