"""What a file holds and the advice does not rest on is said in the report."""

from datetime import UTC, datetime

import pytest

from recommender import pipeline
from recommender.settings import Settings

T0, DAY = 1_773_356_400, 86400
GPU = "timestamp,workload,gpu_util_percent,gpu_memory_mib"


@pytest.fixture
def report(tmp_path):
    def report(*files, **settings):
        paths = [tmp_path / f"{place}.csv" for place in range(len(files))]
        for path, lines in zip(paths, files, strict=True):
            path.write_text("\n".join(lines) + "\n")
        return pipeline.run(Settings(files=paths, gpu_model="A100-40GB", **settings), datetime.now(UTC))

    return report


def said(holder, words):
    return [finding for finding in holder.findings if words in finding.message]


def polls(*tails):
    return [f"{T0 + 300 * step},ddp,{tail}" for step in range(600) for tail in tails]


def test_the_default_window_says_what_it_leaves_out_and_which_window_covers_it(report):
    lines = ["timestamp,workload,pod,memory_mib,gpu_memory_mib"]
    lines += [f"{T0},gone,g,1,1", f"{T0},peaky,old,9000,100", f"{T0},hungry,h,1,30000"]
    lines += [
        f"{T0 + 3600 * hour},{name},p,500,100" for hour in range(481) for name in ("peaky", "hungry", "flat")
    ]
    default = report(lines)
    [finding] = said(default, "default window")
    assert "366 older samples, among them all of default/gone. --window 21d covers all." in finding.message
    peaks = {
        entry.name: [one.message for one in said(entry, "A higher")] for entry in default.recommendations
    }
    assert {name: [text.partition(" at ")[0] for text in texts] for name, texts in peaks.items()} == {
        "peaky": ["A higher memory peak, 9,000 MiB"],
        "hungry": ["A higher GPU memory peak, 30,000 MiB"],
        "flat": [],
    }
    whole = {
        entry.name: entry.observed.memory_peak_bytes for entry in report(lines, window="21d").recommendations
    }
    assert (whole["peaky"], whole["gone"]) == (9000 * 2**20, 2**20)
    assert not said(report(lines, window="15d"), "default window")


@pytest.mark.parametrize("column", ["gpu_index", "GPU ID", "gpu_uuid", "device_id"])
def test_other_names_for_the_gpu_column_keep_gpus_apart(report, column):
    [entry] = report([f"{GPU},{column}", *polls(*(f"8,3000,{gpu}" for gpu in range(4)))]).recommendations
    assert (entry.current.gpu.count, entry.cost.gpu.count, entry.cost.gpu.profile) == (4, 4, None)


@pytest.mark.parametrize(
    "files",
    [
        [[GPU, *polls("8,3000", "9,3000")]],
        [[f"{GPU},slot", *polls("8,3000,0", "8,3000,1")]],
        [[GPU, *polls("8,3000")], [GPU, *polls("8,3100")]],
    ],
    ids=["different values", "an unknown column", "two files"],
)
def test_rows_that_may_be_of_several_gpus_get_no_slice(report, files):
    [entry] = report(*files).recommendations
    assert entry.cost.gpu == entry.performance.gpu == entry.current.gpu
    assert [finding.keeps for finding in said(entry, "may hold several GPUs")] == [("gpu",)]


@pytest.mark.parametrize("tails", [("8,3000", "8,3000"), ("8,", ",3000")], ids=["copies", "a row a metric"])
def test_rows_that_agree_still_get_a_slice(report, tails):
    [entry] = report([GPU, *polls(*tails)], [GPU, *polls(*tails)]).recommendations
    assert entry.cost.gpu.profile == "1g.5gb"


def test_replicas_with_no_pod_column_are_sized_on_the_larger_and_named(report):
    [entry] = report(["timestamp,workload,memory_mib", *polls("100", "900")]).recommendations
    assert entry.observed.memory_peak_bytes == 900 * 2**20
    assert [finding.keeps for finding in said(entry, "add a pod column")] == [()]
