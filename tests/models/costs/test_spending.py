import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.costs.totals import add_totals
from models.devices.catalog import cards_held
from models.devices.nvidia import WHOLE_GPU
from models.findings import Finding
from models.kube.owners import Target
from models.report import Outcome, Run, Slowdown, Spend, Totals
from models.sizes import Gpu, Share
from models.usage.buckets import Usage
from models.usage.workloads import Device, DeviceUsage
from tests.models.costs.advice import (
    ADDITIVE,
    ALL_IN,
    BUNDLE,
    OPTIONS,
    WHOLE,
    at,
    entry,
    evaluated,
    mig,
    one,
    prices,
    ran,
    size,
)  # fmt: skip

CARD = OPTIONS.catalog.find("A100-40GB")


def shared(by, resource=WHOLE_GPU, **amounts):
    return Gpu(resource=resource, count=1, share=Share(by=by, **amounts))


def test_a_slice_saves_the_rest_of_the_card_for_the_hours_that_it_ran():
    done = one(entry(size(4, 16, WHOLE), size(1, 4, mig("1g.5gb")), hours=70))
    assert done.spend == Spend(gpu_hours_held=70, gpu_hours_used=7, money=490)
    assert (done.outcome("cost").gpu_hours_saved, done.outcome("cost").money_saved) == (60, 420)


def test_a_larger_slice_is_a_negative_saving():
    done = one(entry(size(1, 4, mig("1g.5gb")), size(1, 4, mig("3g.20gb")), hours=70))
    assert (done.outcome("cost").gpu_hours_saved, done.outcome("cost").money_saved) == (-20, -140)


def test_an_all_in_price_covers_cpu_memory_sidecars_and_init_containers():
    done, summary = evaluated(
        entry(size(8, 64, WHOLE), size(1, 4, WHOLE)),
        entry(size(2, 8), size(1, 1), container="proxy"),
        entry(size(2, 8), container="fetch", init=True, hours=1),
    )
    assert [advice.spend.money for advice in done] == [700, 0, 0]
    assert summary.totals.savings["cost"].money == 0


def test_additive_rates_add_up():
    done = one(entry(size(8, 64, WHOLE), size(2, 14, WHOLE)), rates=ADDITIVE)
    assert (done.spend.money, done.outcome("cost").money_saved) == (700 + 80 + 64, 60 + 50)


def test_a_pod_without_a_gpu_pays_for_cpu_and_memory_under_all_in_prices():
    done = one(entry(size(2, 10), size(1, 10)))
    assert (done.spend, done.outcome("cost").money_saved) == (Spend(money=30), 10)


def test_a_missing_request_is_priced_by_use_and_stating_it_saves_nothing():
    done = one(entry(size(), size(3, 12), seen={"cpu_mean_cores": 2, "memory_peak_bytes": 10 * 2**30}))
    assert (done.spend.money, done.outcome("cost").money_saved) == (30, 0)


@pytest.mark.parametrize(
    ("now", "advised", "units", "units_saved"),
    [
        ((24, 74), (2, 8), 1, 0),
        ((4, 80), (4, 74), 2, 1),
        ((4, 140), (4, 75), 2, 0),
        ((49, 10), (24, 10), 3, 2),
    ],
)
def test_a_bundle_bills_whole_units_so_trimming_inside_one_saves_nothing(now, advised, units, units_saved):
    done = one(entry(size(*now, WHOLE), size(*advised, WHOLE)), rates=BUNDLE)
    assert done.spend.money == pytest.approx(180.3 * units)
    assert done.outcome("cost").money_saved == pytest.approx(180.3 * units_saved)


def used(cores, gib):
    return {"cpu_mean_cores": cores, "memory_peak_bytes": gib * 2**30}


def test_a_bundle_bills_a_request_that_is_known_to_be_unset_as_none():
    unset = entry(size(gpu=WHOLE), size(4, 90, WHOLE), seen=used(1, 80), target=Target(api_version="v1"))
    done = one(unset, rates=BUNDLE)
    assert (done.spend.money, done.outcome("cost").money_saved) == (180.3, -180.3)


@pytest.mark.parametrize(
    ("gpu", "seen", "money", "saved"),
    [(WHOLE, used(1, 80), 360.6, 0), (WHOLE, used(1, 70), 180.3, 0), (None, used(2, 16), 5.2, 0)],
)
def test_a_bundle_prices_an_unknown_request_by_use(gpu, seen, money, saved):
    done = one(entry(size(gpu=gpu), size(4, 90, gpu), seen=seen), rates=BUNDLE)
    assert (done.spend.money, done.outcome("cost").money_saved) == (money, saved)


def test_a_bundle_has_no_price_for_what_has_neither_request_nor_use():
    assert one(entry(size()), rates=BUNDLE).spend.money is None


def test_a_slice_that_is_no_cheaper_than_the_card_says_so():
    done = one(entry(size(1, 70, WHOLE), size(1, 70, mig("3g.20gb"))), rates=BUNDLE)
    assert "2.32 an hour, against 1.80" in done.findings[0].message
    assert done.outcome("cost").money_saved < 0
    unknown = one(entry(size(gpu=WHOLE), size(1, 76, mig("1g.5gb")), seen=used(1, 65)), rates=BUNDLE)
    assert (unknown.has("slice-not-cheaper"), unknown.outcome("cost").money_saved) == (True, None)
    light = entry(size(1, 4, WHOLE), size(1, 4, mig("1g.5gb")))
    dear = prices("all-in", {"A100-40GB": {"hour": 7, "slices": {"1g.5gb": 8}}})
    assert one(light, rates=dear).has("slice-not-cheaper")
    assert not one(light, rates=BUNDLE).findings


def test_a_sidecar_can_tip_its_pod_into_a_second_unit():
    sidecar = entry(size(1, 8), size(1, 1), container="proxy")
    totals = evaluated(entry(size(4, 70, WHOLE)), sidecar, rates=BUNDLE)[1].totals
    assert (totals.spend.money, totals.savings["cost"].money) == (360.6, 180.3)


def test_cpu_units_follow_the_larger_ratio_and_are_not_rounded():
    done = one(entry(size(1, 10), size(0.1, 10)), rates=BUNDLE)
    assert (done.spend.money, done.outcome("cost").money_saved) == (3.25, 0)


def test_a_slice_can_have_its_own_price():
    rates = prices("all-in", {"NVIDIA A100-SXM4-40GB": {"hour": 7, "slices": {"1g.5gb": 2}}})
    assert (
        one(entry(size(gpu=WHOLE), size(gpu=mig("1g.5gb"))), rates=rates).outcome("cost").money_saved == 500
    )


@pytest.mark.parametrize(
    ("gpu", "hours"),
    [
        (Gpu(resource=WHOLE_GPU, count=4), 400),
        (shared("hami", compute_percent=25), 25),
        (shared("hami", memory_mib=10240), 25),
        (shared("hami", fraction=0.9, compute_percent=10), 90),
        (shared("kai", "gpu-fraction", fraction=0.3), 30),
        (shared("time-slicing", fraction=0.25), 25),
        (shared("time-slicing"), None),
        (shared("dra", "resource-claim"), None),
        (mig("9g.99gb"), None),
    ],
)
def test_a_share_is_billed_as_a_share_and_an_unknown_one_has_no_cost(gpu, hours):
    spend = one(entry(size(1, 1, gpu))).spend
    assert (spend.gpu_hours_held, spend.money) == (hours, hours and hours * 7)


def test_a_card_that_telemetry_shows_to_be_shared_has_an_unknown_cost():
    pod = ran(100, 100, devices=(DeviceUsage(Device("GPU-1"), Usage(), shared=True),))
    assert one(entry(size(1, 1, WHOLE)), pods={"web": [pod]}).spend == Spend()


def test_a_card_without_a_price_has_gpu_hours_but_no_money():
    done = one(
        entry(size(1, 1, WHOLE), size(1, 1, mig("1g.18gb")), gpu_model="H200-SXM", hours=70), rates=ADDITIVE
    )
    assert (done.spend.gpu_hours_held, done.outcome("cost").gpu_hours_saved) == (70, 60)
    assert (done.spend.money, done.outcome("cost").money_saved) == (None, None)


def test_no_legal_mig_layout_adds_up_to_more_than_its_card():
    def layouts(card, start=0, compute=0):
        yield []
        for profile in card.profiles:
            for first in (place for place in profile.starts if place >= start):
                if compute + profile.compute_slices <= card.compute_slices:
                    rest = layouts(card, first + profile.memory_slices, compute + profile.compute_slices)
                    yield from ([profile.name, *others] for others in rest)

    for card in (model for model in OPTIONS.catalog.models if model.profiles):
        sums = [sum(cards_held(mig(name), card) for name in layout) for layout in layouts(card)]
        assert max(sums) == pytest.approx(1), card.id


@given(st.integers(1, 100), st.integers(1, 100))
def test_a_hami_share_promises_no_more_pods_than_fit_on_a_card(memory, compute):
    held = cards_held(shared("hami", fraction=memory / 100, compute_percent=compute), CARD)
    assert int(1 / held + 1e-9) == min(100 // memory, 100 // compute)


def test_there_is_no_gpu_saving_without_gpu_telemetry():
    done = one(entry(size(4, 16, WHOLE), size(1, 16, mig("1g.5gb")), busy=None), rates=ADDITIVE)
    assert (done.spend.gpu_hours_used, done.spend.gpu_hours_idle) == (None, None)
    assert (done.outcome("cost").gpu_hours_saved, done.outcome("cost").money_saved) == (None, 30)


def test_a_shared_cards_activity_is_not_counted_as_the_pods_use():
    finding = Finding(code="gpu-shared", message="Shared.")
    assert (
        one(entry(size(gpu=shared("time-slicing", fraction=0.5)), findings=(finding,))).spend.gpu_hours_used
        is None
    )


def test_what_never_ran_has_no_cost_rather_than_none_to_save():
    done = one(entry(size(4, 16, WHOLE), hours=0))
    assert (done.spend, done.outcome("cost").money_saved) == (Spend(), None)


def test_idle_hours_count_each_replica_and_are_not_saved_twice():
    runs = tuple(Run(start=at(100), end=at(0), pod=pod) for pod in "ab")
    idle = entry(size(4, 0, WHOLE), size(1, 0, WHOLE), hours=200, seen={"gpu_idle_hours": 40}, runs=runs)
    done = one(idle, rates=ADDITIVE)
    assert (done.spend.gpu_hours_idle, done.spend.money_idle) == (80, 80 * 7.4)
    assert done.outcome("cost").money_saved == pytest.approx(120 * 0.3)


def test_hours_on_an_earlier_size_are_billed_at_that_size():
    pods = [ran(100, 30, size=size(1, 4, WHOLE)), ran(70, 70, size=size(1, 4, mig("1g.5gb")))]
    done = one(entry(size(1, 4, mig("1g.5gb"))), pods={"web": pods})
    assert (done.spend.gpu_hours_held, done.spend.money, done.outcome("cost").gpu_hours_saved) == (40, 280, 0)


def test_a_past_request_under_the_single_strategy_is_still_a_slice():
    single = Gpu(resource=WHOLE_GPU, count=1, profile="1g.5gb")
    done = one(entry(size(1, 4, single), hours=70), pods={"web": [ran(70, 70, size=size(1, 4, WHOLE))]})
    assert done.spend.gpu_hours_held == 10


def test_a_workload_that_grew_yesterday_cannot_save_more_than_it_held():
    pods = [ran(100, 98, size=size(1, 4, mig("1g.5gb"))), ran(2, 2, size=size(1, 4, WHOLE))]
    done = one(entry(size(1, 4, WHOLE), size(1, 4, mig("2g.10gb"))), pods={"web": pods})
    assert done.outcome("cost").gpu_hours_saved <= done.spend.gpu_hours_held == 16


def batch(profile, low, expected, high, lifecycle="batch"):
    outcome = Outcome(slowdown=Slowdown(low=low, expected=expected, high=high))
    job = entry(
        size(gpu=WHOLE), size(gpu=mig(profile)), hours=70, lifecycle=lifecycle, outcomes={"cost": outcome}
    )
    done = one(job)
    return done.outcome("cost"), next((finding.message for finding in done.findings), "")


def test_a_slower_run_holds_its_slice_for_longer():
    outcome, message = batch("1g.5gb", 1.4, 2.1, 2.8)
    assert (outcome.run_cost, outcome.gpu_hours_saved, outcome.money_saved) == ((0.2, 0.4), 49, 343)
    assert not message


def test_a_slice_that_runs_three_times_longer_saves_nothing():
    outcome, message = batch("3g.20gb", 2.1, 3, 3.5)
    assert (outcome.run_cost, outcome.gpu_hours_saved) == ((0.9, 1.5), -20)
    assert "The cost size saves nothing" in message and "90% to 150%" in message
    assert "may save nothing" in batch("3g.20gb", 1.4, 2, 2.8)[1]


def test_a_service_holds_its_slice_for_the_same_hours_however_slow():
    outcome, message = batch("3g.20gb", 2.1, 3, 3.5, "service")
    assert (outcome.run_cost, outcome.gpu_hours_saved, message) == (None, 40, "")


GPUS = st.sampled_from(
    [None, WHOLE, mig("1g.5gb"), mig("3g.20gb"), shared("kai", "gpu-fraction", fraction=0.4)]
)
SIZES = st.builds(size, st.none() | st.floats(0, 90), st.none() | st.floats(0, 300), GPUS)


@given(
    st.lists(
        st.tuples(SIZES, SIZES, st.floats(0, 100), st.none() | st.floats(0, 200)), min_size=1, max_size=3
    ),
    st.sampled_from([ALL_IN, ADDITIVE, BUNDLE]),
)
def test_savings_never_exceed_the_bill_and_no_size_is_altered(containers, rates):
    entries = [
        entry(now, advised, hours=hours, seen={"gpu_idle_hours": idle}, container=f"c{index}")
        for index, (now, advised, hours, idle) in enumerate(containers)
    ]
    done, _ = evaluated(*entries, rates=rates)
    for before, after in zip(entries, done, strict=True):
        spend, outcome = after.spend, after.outcome("cost")
        assert (outcome.money_saved or 0) + (spend.money_idle or 0) <= (spend.money or 0) + 1e-3
        assert (outcome.gpu_hours_saved or 0) + (spend.gpu_hours_idle or 0) <= (
            spend.gpu_hours_held or 0
        ) + 1e-3
        assert (after.cost, after.performance) == (before.cost, before.performance)


def test_totals_are_unknown_only_where_every_part_is():
    parts = [Totals(spend=Spend(gpu_hours_held=2)), Totals(spend=Spend(gpu_hours_held=3, money=1)), Totals()]
    for order in itertools.permutations(parts):
        assert add_totals(order).spend == Spend(gpu_hours_held=5, money=1)
    assert add_totals([]).savings["cost"].money is None
