"""A stated limit on latency: the verdict on a change, and the slices that are not advised."""

from dataclasses import replace

import numpy as np
import pytest

from models.followup.changes import follow_up
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, Window
from models.usage.latency import LatencyLimit
from models.usage.workloads import ContainerCommand
from tests.models.sizing.builders import (
    DAY,
    END,
    HOUR,
    codes,
    gpu_is_kept,
    message,
    mig,
    profiles,
    size,
    workload,
)
from tests.models.test_changes_of_size import (
    LARGE,
    LESS_MEMORY,
    NEW_IMAGE,
    SLICED,
    blaming,
    limited,
    ran,
    service,
)

WINDOW = Window(END - 15 * DAY_SECONDS, END)


def judged(subject, stated="500ms", *tables):
    subject = replace(subject, stated_latency=stated)
    limits = tuple(LatencyLimit(**table) for table in tables)
    return follow_up(size(subject, latency_limits=limits), subject, WINDOW, Options(latency_limits=limits))


def moved(before, after, buckets=DAY, new=SLICED, series=(), **fields):
    series = {"latency": after, **dict(series)}
    return service(new, buckets, earlier={"series": {"latency": before}}, series=series, **fields)


def spell(base, peak, at, buckets, length=DAY):
    values = np.full(length, float(base))
    values[at : at + buckets] = peak
    return values


DAILY_PEAK = np.tile(spell(0.2, 0.8, 0, 8 * HOUR), 3)
CASES = {
    "it holds": (moved(0.1, 0.45), "ok"),
    "it breaks": (moved(0.1, 0.6), "regressed"),
    "after an hour and a half": (moved(0.1, 0.6, 6), "regressed"),
    "but no sooner": (moved(0.1, 0.6, 5), "too-early"),
    "for one hour of the day": (moved(0.1, spell(0.3, 0.9, 50, HOUR)), "regressed"),
    "every other quarter of an hour": (moved(0.1, np.tile([0.3, 0.9], DAY // 2)), "regressed"),
    "a slow start": (moved(0.1, spell(0.3, 9, 0, 5)), "ok"),
    "a long load, then a slow start": (moved(0.1, np.repeat([np.nan, 9, 0.3], [4, 4, DAY - 8])), "ok"),
    "a restart": (moved(0.1, spell(0.3, 9, 40, 5), series={"restarts": spell(0, 1, 40, 1)}), "ok"),
    "blips": (moved(0.1, np.tile(spell(0.3, 9, 5, 2, 12), 8)), "ok"),
    "no requests since": (moved(0.1, np.nan), "too-early"),
    "no figure from before": (moved(None, 0.6), "regressed"),
    "as slow before": (moved(0.7, 0.8), "ok"),
    "clearly slower than before": (moved(0.7, 0.9), "regressed"),
    "one worse incident before": (moved(spell(0.1, 9, 50, 2 * HOUR, 3 * DAY), 0.6), "regressed"),
    "changed at its daily peak": (moved(DAILY_PEAK, 0.8, 6 * HOUR), "too-early"),
    "its peak now lasts all day": (moved(DAILY_PEAK, 0.8), "regressed"),
    "its arguments changed too": (moved(0.1, 0.6, changes=NEW_IMAGE), "regressed"),
    "only memory was cut": (moved(0.1, 0.6, new=LESS_MEMORY), "ok"),
    "it was given more": (moved(0.1, 0.6, new=LARGE, old=SLICED), "ok"),
    "after a good week": (moved(0.1, np.repeat([0.3, 0.9], [8 * DAY, DAY]), 9 * DAY), "ok"),
}


@pytest.mark.parametrize("case", CASES)
def test_verdicts(case):
    subject, verdict = CASES[case]
    entry = judged(subject)
    assert entry.changes[0].verdict == verdict, entry.changes[0].reason
    assert blaming(entry) == ({"latency"} if verdict == "regressed" else set())


def test_it_blames_what_was_cut_and_gives_its_figures():
    entry = judged(moved(0.1, 0.6))
    assert (entry.changes[0].blamed, entry.cost.gpu) == (("gpu",), LARGE.gpu)
    said = "Requests took 600 ms in their slowest hour, against 100 ms before, over its limit of 500 ms."
    assert said in message(entry, "regressed")
    assert judged(moved(0.1, 0.6, new=limited(2), old=limited(8))).changes[0].blamed == ("cpu",)


@pytest.mark.parametrize(
    ("stated", "table", "verdict"),
    [
        (None, {"max_latency": "500ms", "namespaces": "ml*", "workloads": ["a?p"]}, "regressed"),
        (None, {"max_latency": "500ms", "namespaces": "other"}, "ok"),
        (None, {"max_latency": "500ms", "workloads": "other"}, "ok"),
        ("2s", {"max_latency": "0.5s"}, "regressed"),
        ("0.5 s", {"max_latency": "2s"}, "regressed"),
        ("soon", {"max_latency": "500ms"}, "regressed"),
    ],
)
def test_the_strictest_limit_that_covers_it_holds(stated, table, verdict):
    assert judged(moved(0.1, 0.6), stated, table).changes[0].verdict == verdict


def serving(latency, current=LARGE, **fields):
    return workload(ran(current, 3 * DAY, busy=0.02, series={"latency": latency}), current=current, **fields)


@pytest.mark.parametrize(
    ("latency", "profile"), [(0.05, "1g.5gb"), (0.1, "2g.10gb"), (0.15, "3g.20gb"), (0.4, None), (0.9, None)]
)
def test_the_smallest_slice_that_would_hold_the_limit_is_advised(latency, profile):
    entry = judged(serving(latency))
    assert profiles(entry) == (profile, profile)
    assert latency * (entry.outcome("cost").request_slowdown or 0) <= 0.5
    assert profiles(judged(serving(latency), None)) == ("1g.5gb", "1g.5gb")


def test_the_steps_explain_a_slice_that_is_passed_over():
    steps = [step.text for step in judged(serving(0.1)).steps]
    assert "Not 1g.5gb: requests could take 8 x 100 ms = 800 ms, and its limit is 500 ms." in steps


def test_a_slice_is_compared_with_the_one_that_it_has():
    half = LARGE.model_copy(update={"gpu": SLICED.gpu.model_copy(update={"profile": "3g.20gb"})})
    assert profiles(judged(serving(0.2, half))) == ("2g.10gb", "2g.10gb")
    assert profiles(judged(serving(0.9, half))) == ("3g.20gb", "3g.20gb")


def test_a_slice_that_mended_too_little_is_advised_to_grow():
    def history(on_the_card):
        next_up = LARGE.model_copy(update={"gpu": mig("2g.10gb")})
        periods = ((LARGE, 2 * DAY, on_the_card), (SLICED, DAY, 0.9), (next_up, 0, 0.6))
        pods = (ran(held, DAY, ended, busy=0.02, series={"latency": took}) for held, ended, took in periods)
        return size(workload(*pods, current=next_up, stated_latency="500ms"))

    assert profiles(history(0.05)) == ("3g.20gb", "3g.20gb")
    assert profiles(history(0.6)) == ("2g.10gb", "2g.10gb")  # no GPU is known to hold its limit


def test_vllms_lower_reservation_holds_the_limit_too():
    def offered(stated):
        series = {"kv_cache_peak": 0.02, "kv_cache_tokens": 250_000, "latency": 2}
        program = ContainerCommand(arguments=("vllm", "serve", "chat-1b", "--max-model-len=2048"))
        server = ran(LARGE, 3 * DAY, busy=0.02, mib=36900, series=series)
        return size(workload(server, current=LARGE, program=program, stated_latency=stated)).alternatives[0]

    assert offered(None).request_slowdown > 2.25 >= offered("4.5s").request_slowdown
    assert offered("3s").gpu is None


def test_a_fraction_holds_the_limit_too():
    def share(stated):
        return size(serving(0.2, stated_latency=stated), sharing="kai").cost.gpu.share.fraction

    assert (share(None), share("500ms")) == (0.1, 0.4)


def test_a_limit_that_nothing_measures_is_named_but_not_for_a_job():
    assert "not checked against it" in message(judged(serving(None)), "latency-unchecked")
    assert "latency-unchecked" not in codes(judged(serving(None, lifecycle="batch")))
    assert "latency-unchecked" not in codes(judged(serving(None), None))


@pytest.mark.parametrize("text", ["500", "500m", "0ms", "-1s", '1s"} or up{a="'])
def test_a_miswritten_annotation_keeps_the_gpu_and_the_cpu(text):
    entry = judged(serving(0.01), text)
    assert gpu_is_kept(entry, "latency-unchecked")
    assert entry.cost.cpu_request_cores == LARGE.cpu_request_cores
    assert f'"{text}" cannot be read' in message(entry, "latency-unchecked")
