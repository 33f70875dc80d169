"""What the rows of each format become: workloads, devices, buckets and the window."""

import gzip
import random
import re
import shlex
from datetime import UTC, datetime

import numpy as np
import pytest

from collectors.files import rows, source, text
from collectors.files.rows import Hints
from collectors.files.source import read_files
from models.errors import RightsizerError
from models.kube.kinds import load_kinds
from models.quantities import MIB
from models.sizes import Gpu
from models.usage.buckets import DAY_SECONDS, Metric

T0 = 1_773_356_400  # on the grid
CARD = "NVIDIA A100-SXM4-40GB"
PLAIN = "timestamp,workload,cpu_cores,memory_mib"
SMI = "timestamp, index, name, utilization.gpu [%], memory.used [MiB]"
KINDS = load_kinds()


@pytest.fixture
def collect(tmp_path):
    def collect(*files, hints=None, **options):
        paths = [tmp_path / f"log{place}.csv" for place in range(len(files))]
        for path, lines in zip(paths, files, strict=True):
            path.write_text(lines if isinstance(lines, str) else "\n".join(lines) + "\n")
        return read_files(paths, hints or Hints(), KINDS, **options)

    return collect


def workloads(collection):
    return {
        workload.key.name: workload for snapshot in collection.snapshots for workload in snapshot.workloads
    }


def series(usage):
    return {metric: np.nan_to_num(row, nan=-1).tolist() for metric, row in usage.series.items()}


def summary(collection):
    return {
        name: [(series(pod.usage), [series(held.usage) for held in pod.devices]) for pod in workload.pods]
        for name, workload in workloads(collection).items()
    }


def smi_time(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]


def smi_rows(polls=range(1, 31), used=2000):
    return [
        f"{smi_time(T0 + poll * 60 + gpu * 0.004)}, {gpu}, {CARD}, {10 + gpu} %, {used + gpu} MiB"
        for poll in polls
        for gpu in (0, 1)
    ]


def test_samples_become_buckets_with_means_peaks_and_running_time(collect):
    lines = [f"{T0 + 300 * step},a,{step},{100 * step}" for step in (1, 2, 3, 4, 10, 11)]
    [pod] = workloads(collect([PLAIN, *lines], seconds=DAY_SECONDS))["a"].pods
    assert pod.usage.first_bucket == T0 // 900 + 1
    assert series(pod.usage) == {
        Metric.RUNNING_SECONDS: [900, 300, -1, 600],
        Metric.CPU_MEAN: [2, 4, -1, 10.5],
        Metric.CPU_PEAK: [3, 4, -1, 11],
        Metric.MEMORY_PEAK: [300 * MIB, 400 * MIB, -1, 1100 * MIB],
    }


def test_the_cpu_peak_of_frequent_samples_is_the_busiest_five_minutes(collect):
    lines = [f"{T0 + 60 * step},a,{6 if step == 3 else 1},1" for step in range(1, 16)]
    [pod] = workloads(collect([PLAIN, *lines], seconds=DAY_SECONDS))["a"].pods
    assert series(pod.usage)[Metric.CPU_PEAK] == [2]


@pytest.mark.parametrize(
    ("offsets", "hours"),
    [
        (range(57, 57 * 121, 57), 1.9),
        (range(600, 7201, 600), 2),
        (range(3600, 86401, 3600), 24),
        (range(86400, 4 * 86400, 86400), 3),
        ([*range(1, 601), *range(660, 3601, 60)], 1 - 2 * 59 / 3600),
        ([poll + gpu / 100 for poll in range(600, 7201, 600) for gpu in range(4)], 2),
    ],
    ids=["57 s", "10 min", "hourly", "daily", "a change of pace", "in bursts"],
)
def test_running_time_follows_the_pace_of_sampling(collect, offsets, hours):
    lines = [f"{T0 + offset},a,1,1" for offset in offsets]
    [pod] = workloads(collect([PLAIN, *lines], seconds=15 * DAY_SECONDS))["a"].pods
    running = pod.usage.get(Metric.RUNNING_SECONDS)
    assert np.nansum(running) / 3600 == pytest.approx(hours, abs=1e-3)
    assert np.nanmax(running) <= 900
    assert (np.isnan(running) == np.isnan(pod.usage.get(Metric.CPU_MEAN))).all()


def test_order_repeats_and_the_split_into_files_change_nothing(collect):
    lines = [f"{T0 + 60 * step},{name},{step % 7},{step}" for step in range(100) for name in "ab"]
    mixed = random.Random(1).sample(lines + lines[:50], 250)
    clean = summary(collect([PLAIN, *lines]))
    assert summary(collect([PLAIN, *mixed])) == clean
    assert summary(collect([PLAIN, *lines[120:]], [PLAIN, *lines[:150]])) == clean


def test_the_window_ends_at_the_last_sample_and_includes_it(collect):
    lines = [PLAIN, f"{T0 - DAY_SECONDS},a,1,900", f"{T0 - 60},a,1,100", f"{T0},a,1,200"]
    for end, peak in ((None, 200), (T0, 200), (T0 - 1, 900)):
        collection = collect(lines, seconds=DAY_SECONDS, end=end)
        assert collection.window.end == (end or T0)
        assert np.nanmax(workloads(collection)["a"].pods[0].usage.get(Metric.MEMORY_PEAK)) == peak * MIB
    with pytest.raises(RightsizerError, match=r"No sample lies in the window.*run from 2026-03-11T23:00:00Z"):
        collect(lines, seconds=DAY_SECONDS, end=T0 + 2 * DAY_SECONDS)


@pytest.mark.parametrize(
    "wild", ["0", "17733564", "2099-01-01T00:00:00Z", "9999-12-31T00:00:00Z", "1999-01-01"]
)
def test_one_wild_time_is_left_out_and_named(collect, wild):
    lines = [PLAIN, *(f"{T0 + 60 * step},a,1,1" for step in range(20))]
    collection = collect([*lines, f"{wild},a,9,9"])
    assert [finding.code for finding in collection.findings] == ["bad-samples"]
    assert summary(collection) == summary(collect(lines))


def test_namespaces_are_filtered_and_an_absent_one_is_an_error(collect):
    lines = ["timestamp,namespace,workload,cpu_cores", f"{T0},null,a,1", f"{T0},007,b,1", f"{T0},,c,1"]
    assert [snapshot.namespace for snapshot in collect(lines).snapshots] == ["007", "default", "null"]
    assert list(workloads(collect(lines, namespaces=["007"]))) == ["b"]
    with pytest.raises(RightsizerError, match=r"'ml0'.*They have 007, default, null"):
        collect(lines, namespaces=["ml0"])


def test_pods_and_gpus_stay_apart_and_run_on_whole_cards(collect):
    lines = ["timestamp,workload,pod,gpu,gpu_model,gpu_util_percent,gpu_memory_bytes,cpu_cores"]
    for step in range(1, 61):
        at, card = T0 + 60 * step, CARD if step == 5 else ""
        lines += [f"{at},pair,p{pod},{gpu},{card},{10 * gpu},{MIB},2" for pod in (0, 1) for gpu in (0, 1)]
        lines += [f"{at},moved,m,{step // 25},{CARD},5,{MIB},", f"{at},web,w,,,,,1"]
    found = workloads(collect(lines, seconds=DAY_SECONDS))
    assert found["pair"].current.gpu == Gpu(resource="nvidia.com/gpu", count=2)
    assert found["moved"].current.gpu == Gpu(resource="nvidia.com/gpu", count=1)
    assert found["web"].current.gpu is None
    for pod in found["pair"].pods:
        assert series(pod.usage)[Metric.RUNNING_SECONDS] == [900] * 4
        assert series(pod.usage)[Metric.CPU_MEAN] == [2] * 4
        assert [held.device.model_name for held in pod.devices] == [CARD, CARD]
        assert [series(held.usage)[Metric.GPU_PEAK][0] for held in pod.devices] == [0, 0.1]
        assert series(pod.devices[0].usage)[Metric.GPU_MEMORY_PEAK][0] == 1


def test_a_change_of_card_is_passed_on(collect):
    lines = [f"{T0 + 900 * step},a,{'A30' if step < 3 else 'H200'},5" for step in range(6)]
    [change] = workloads(collect(["timestamp,workload,gpu_model,gpu_util_percent", *lines]))["a"].changes
    assert (change.last_old_bucket, change.what) == (T0 // 900 + 2, "the GPU changed from A30 to H200")


def test_impossible_values_are_counted_in_their_bucket(collect):
    lines = [PLAIN, f"{T0 + 60},a,-1,-1", f"{T0 + 120},a,2,3", f"{T0 + 120},a,2,3"]
    found = series(workloads(collect(lines))["a"].pods[0].usage)
    assert (found[Metric.DROPPED_SAMPLES], found[Metric.CPU_MEAN]) == ([2], [2])


def test_an_nvidia_smi_log_has_an_entry_for_each_gpu(collect):
    found = workloads(collect([SMI, *smi_rows()]))
    assert list(found) == ["gpu-0", "gpu-1"]
    [device] = found["gpu-1"].pods[0].devices
    assert (device.device.model_name, device.device.index) == (CARD, "1")
    assert set(series(device.usage)[Metric.GPU_MEMORY_PEAK]) == {2001}
    assert set(series(device.usage)[Metric.GPU_PEAK]) == {0.11}


def test_an_nvidia_smi_log_reads_the_same_with_its_usual_noise(collect):
    clean, lines = summary(collect([SMI, *smi_rows()])), smi_rows()
    command = "$ nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,memory.used --format=csv -l 60"
    lost = "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"
    bare = [line.replace(" %", "").replace(" MiB", "") for line in lines]
    assert summary(collect([command, SMI, *lines[:20], lost, SMI, *bare[20:]])) == clean
    assert summary(collect([SMI, lines[0].replace(CARD, "[Unknown Error]"), *lines[1:]])) == clean
    assert summary(collect([SMI, *lines[:20]], [SMI, *lines[20:]], [SMI, *lines])) == clean
    hints = Hints(columns="timestamp,index,name,utilization.gpu,memory.used")
    assert summary(collect(["Logging started", *lines], hints=hints)) == clean
    assert summary(collect([f"{line}," for line in lines], hints=hints)) == clean


def test_a_last_line_cut_anywhere_is_left_out(collect):
    whole = "\n".join([SMI, *smi_rows()]) + "\n"
    clean, last = summary(collect(whole)), smi_rows([31])[0]
    for length in range(1, len(last)):
        collection = collect(whole + last[:length])
        assert "line 62: cut off" in collection.findings[0].message
        assert summary(collection) == clean, last[:length]


def test_gpus_with_no_index_are_told_apart_by_their_place_in_each_poll(collect):
    header = "timestamp, name, utilization.gpu [%], memory.used [MiB]"
    lines = [line.replace(", 0,", ",").replace(", 1,", ",") for line in smi_rows()]
    assert summary(collect([header, *lines])) == summary(collect([SMI, *smi_rows()]))
    with pytest.raises(RightsizerError, match=r"line 6: most polls list 2 GPUs.*Add index or uuid"):
        collect([header, *lines[:4], *lines[5:]])


def test_logs_of_two_hosts_stay_apart(collect):
    found = workloads(collect([SMI, *smi_rows()], [SMI, *smi_rows(used=9000)]))
    assert list(found) == ["gpu-0-log0", "gpu-0-log1", "gpu-1-log0", "gpu-1-log1"]


def test_a_log_with_no_header_needs_the_right_columns(collect):
    with pytest.raises(RightsizerError, match=r"line 1: .* no header.*--columns"):
        collect(smi_rows())
    with pytest.raises(RightsizerError, match="5 fields, and --columns names 2"):
        collect(smi_rows(), hints=Hints(columns="timestamp,memory.used"))


@pytest.mark.parametrize(
    ("name", "mib", "activity", "codes"),
    [("80gb-hbm3", 19818, [1], []), ("mig", 11125, None, ["gpu-metrics-missing"])],
)
def test_real_nvidia_smi_output_with_every_field(shared_data, name, mib, activity, codes):
    path = shared_data / "telemetry-samples" / f"all-fields-h100-{name}.csv"
    workload = workloads(read_files([path], Hints(), KINDS))["gpu-0"]
    [device] = workload.pods[0].devices
    assert device.device.model_name == "NVIDIA H100 80GB HBM3"
    assert series(device.usage)[Metric.GPU_MEMORY_PEAK] == [mib]
    assert series(device.usage).get(Metric.GPU_PEAK) == activity
    assert [finding.code for finding in workload.findings] == codes


def test_a_real_nvidia_smi_log_with_no_header(shared_data):
    columns = (
        "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,temperature.gpu,power.draw"
    )
    path = shared_data / "telemetry-samples" / "nvidia-smi-no-header.csv"
    [device] = workloads(read_files([path], Hints(columns, "A30"), KINDS))["gpu-0"].pods[0].devices
    assert device.device.model_name == "A30"
    assert max(series(device.usage)[Metric.GPU_MEMORY_PEAK]) == 20137


def test_cost_operator_rows_give_the_owner_its_requests_and_its_slice(collect):
    header = (
        "interval_end,container_name,pod,owner_name,owner_kind,workload,workload_type,namespace,"
        "cpu_request_container_avg,cpu_usage_container_avg,cpu_usage_container_max,memory_limit_container_avg,"
        "accelerator_model_name,accelerator_profile_name,accelerator_frame_buffer_usage_max"
    )
    owner = "app,web-1,web-5d,ReplicaSet,web,deployment,ml"
    lines = [
        f"2026-03-13 00:30:00 +0000 UTC,{owner},2,0.5,0.9,1024,{CARD},3g.20gb,900",
        f"2026-03-13 00:15:00 +0000 UTC,{owner},4,0.3,0.7,2048,{CARD},3g.20gb,800",
        "2026-03-13 00:15:00 +0000 UTC,app,etl-x,etl,Job,<none>,<none>,ml,,1,1,,,,",
    ]
    found = workloads(collect([header, *lines], seconds=DAY_SECONDS))
    web, etl = found["web"], found["etl"]
    assert (web.key.kind, etl.key.kind, etl.lifecycle, etl.current.gpu) == (
        "Deployment",
        "Job",
        "batch",
        None,
    )
    assert (web.current.cpu_request_cores, web.current.memory_limit_bytes) == (2, 1024)
    assert web.current.gpu == Gpu(resource="nvidia.com/mig-3g.20gb", count=1, profile="3g.20gb")
    assert series(web.pods[0].usage) == {
        Metric.RUNNING_SECONDS: [900, 900],
        Metric.CPU_MEAN: [0.3, 0.5],
        Metric.CPU_PEAK: [0.7, 0.9],
    }


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (text, "MAX_TEXT_BYTES", "of text, after gunzip"),
        (source, "MAX_LINES", "lines, for all files together"),
        (rows, "MAX_SERIES", "different pods, containers and GPUs"),
        (source, "MAX_WORKLOADS", "30 workloads; the limit is 20"),
        (source, "MAX_SERIES_DAYS", "add up to 30 days; the limit is 20"),
    ],
)
def test_input_past_a_limit_is_refused(collect, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 20)
    with pytest.raises(RightsizerError, match=message):
        collect([PLAIN, *(f"{T0 + at},w{name},1,1" for name in range(30) for at in (0, DAY_SECONDS - 900))])


@pytest.mark.parametrize(("filler", "message"), [(b"\n", "10,000,000 lines"), (b"a", "65,536 characters")])
def test_a_small_gzip_that_unpacks_without_end_is_refused(tmp_path, filler, message):
    path = tmp_path / "usage.csv.gz"
    path.write_bytes(gzip.compress(PLAIN.encode() + b"\n") + gzip.compress(filler * MIB) * 4096)
    with pytest.raises(RightsizerError, match=message):
        read_files([path], Hints(), KINDS)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("timestamp,gpu_util(%),memory_used(MB),memory_total(MB),temp(C)", "{},5,3072.0,40960.0,41"),
        ("time;GPU;Load %;mem_total_gb;VRAM (GB)", "{};0;5;40;3"),
        ("host,ts,gpu_id,mem_util,utilization,gpu_mem_used_bytes", f"a,{{}},0,70,5,{3072 * MIB}"),
        ("timestamp,gpu_model,gpu_util_percent,gpu_memory_mib", "{},A100-40GB,5,3072"),
    ],
)
def test_a_scripts_own_header_gets_a_hint_that_works(collect, header, row):
    lines = [header, *(row.format(T0 + 60 * step) for step in range(1, 31))]
    with pytest.raises(RightsizerError, match="line 1: this looks like a GPU log") as refusal:
        collect(lines)
    words = shlex.split(refusal.value.fix.split("`")[1])
    card = words[-1] if "--gpu-model" in words else None
    found = workloads(collect(lines, hints=Hints(words[words.index("--columns") + 1], card)))
    [held] = found["gpu-0"].pods[0].devices
    usage = series(held.usage)
    assert (held.device.model_name, usage[Metric.GPU_PEAK][0], usage[Metric.GPU_MEMORY_PEAK][0]) == (
        "A100-40GB",
        0.05,
        3072,
    )


@pytest.mark.parametrize(
    "lines",
    [
        [
            "Mon Mar  2 10:00:00 2026",
            "+------+",
            "| NVIDIA-SMI 570.1   Driver Version: 570.1 |",
            "| 9MiB / 99MiB | 4% |",
        ],
        ["==============NVSMI LOG==============", "Timestamp : Mon Mar  2 10:00:00 2026"],
        ["# gpu    pwr  gtemp     sm    mem", "    0     70     40      4      1"],
        ["[0] NVIDIA L4 | 40'C,   4 % |  300 / 23034 MB |"],
        ["#Entity   GPUTL  FBUSD", "GPU 0     4      300"],
        ["utilization.gpu [%], memory.used [MiB]", "4 %, 300 MiB"],
    ],
    ids=["table", "-q", "dmon", "gpustat", "dcgmi", "no time"],
)
def test_a_gpu_log_that_cannot_be_read_gets_a_command_whose_output_can(collect, lines):
    with pytest.raises(RightsizerError, match=r"display|names of its own") as refusal:
        collect(lines)
    fields = re.search(r"`nvidia-smi --query-gpu=(\S+) --format=csv -l", refusal.value.fix)[1].split(",")
    assert fields == [name.split()[0] for name in SMI.split(", ")]
    assert list(workloads(collect([SMI, *smi_rows()]))) == ["gpu-0", "gpu-1"]
