import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from models.devices.nvidia import WHOLE_GPU
from models.findings import Finding
from models.report import Report
from models.sizes import Gpu, Share
from models.usage.buckets import Reading
from recommender.formats import words
from recommender.formats.render import render
from tests.models.costs.advice import WHOLE, entry, mig, node, report, size

SLICED = entry(size(4, 16, WHOLE), size(0.5, 3.5, mig("1g.5gb")), name="embedder", hours=70)


def rows(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_now_cost_and_performance_stand_side_by_side_with_the_biggest_gpu_saving_first():
    both = SLICED.model_copy(update={"performance": size(4, 4, mig("2g.10gb"))})
    text = render(
        report(entry(size(64, 512), size(1, 1), name="api"), both, nodes=[node({WHOLE_GPU: 1})]), "table"
    )
    assert text.index("Deployment/embedder main") < text.index("Deployment/api main")
    assert ["GPU", "10%", "1 GPU", "1g.5gb", "2g.10gb", "60 / 50 GPU-h"] in rows(text)
    assert ["CPU", "-", "4", "500m", "no change", "165 / 137 USD"] in rows(text)
    assert ["memory", "-", "16Gi/16Gi", "3584Mi/3584Mi", "4Gi/4Gi", "needs repartitioning"] in rows(text)


def test_no_change_is_told_from_no_advice_and_the_reason_is_given():
    why = Finding(code="too-little-data", message="It ran for 20 minutes.", keeps=("cpu", "memory", "gpu"))
    text = render(report(entry(size(1, 1), name="fine"), entry(size(1, 1, WHOLE), findings=(why,))), "table")
    assert "Deployment/fine main (high confidence): no change" in text
    assert ["GPU", "10%", "1 GPU", "kept", "kept"] in rows(text)
    assert "! too-little-data: It ran for 20 minutes." in text


def test_totals_keep_available_now_apart_from_repartitioning_and_from_idle():
    larger = entry(size(gpu=WHOLE), size(gpu=mig("3g.20gb")), name="larger", hours=70)
    idle = entry(size(gpu=WHOLE), name="idle", seen={"gpu_idle_hours": 30})
    table = rows(render(report(SLICED, larger, idle, nodes=[node({"nvidia.com/mig-1g.5gb": 7})]), "table"))
    assert ["GPU-hours saved by resizing", "100", "100"] in table
    assert ["available now", "60", "60"] in table
    assert ["after repartitioning", "40", "40"] in table
    assert ["GPU-hours freed by releasing idle GPUs", "30", "30"] in table


def test_no_gpu_saving_is_shown_without_telemetry():
    text = render(report(entry(size(1, 1, WHOLE), busy=None)), "table")
    assert "their use is unknown" in text and "GPU-hours saved" not in text


def test_the_time_really_covered_is_shown_when_it_is_less_than_the_window():
    assert "Usage covers only 2027-01-12 10:00 to 2027-01-15 08:00 UTC (2.9 days)" in render(
        report(SLICED), "table"
    )
    assert "covers only" not in render(report(entry(size(1, 1))), "table")


def test_the_latest_reading_stands_beside_the_history():
    seen = {"cpu_peak_cores": 1.5, "reading": Reading(cpu_cores=0.25, memory_bytes=780 * 2**20)}
    text = render(report(entry(size(2, 1), seen=seen)), "table")
    assert ["CPU", "1.5", "250m", "2", "no change", "no change"] in rows(text)
    assert "780Mi" in text and "LATEST is from metrics.k8s.io" in text


def test_a_finding_of_several_namespaces_is_said_once():
    findings = tuple(Finding(code="partial-data", message="Gaps.", namespace=name) for name in "ab")
    assert render(report(SLICED, findings=findings), "table").count("! partial-data (in a, b): Gaps.") == 1


@pytest.mark.parametrize("output", ["table", "markdown", "csv", "yaml", "json"])
def test_a_report_with_only_its_required_fields_renders(output):
    for entries in ((), (SLICED,)):
        assert ("embedder" in render(Report(recommendations=entries), output)) == bool(entries)


NAMES = st.text("ab-.7[]/界é", min_size=1, max_size=253) | st.just("x" * 253)


@given(NAMES, NAMES, NAMES, st.text(max_size=300), st.sampled_from(["utf-8", "ascii", "latin-1"]))
def test_any_name_fits_100_columns_and_none_of_it_is_lost(name, role, container, message, encoding):
    share = Share(by="hami", fraction=0.333, memory_mib=123457, compute_percent=33)
    huge = size(1234.567, 12345.678, Gpu(resource=WHOLE_GPU, count=8, share=share), cpu_limit_cores=9999.999)
    finding = Finding(code="gpu-idle", message=message)
    seen = {"reading": Reading(cpu_cores=1000, memory_bytes=2**42)}
    wide = entry(
        huge,
        size(1.001, 1.001, WHOLE),
        name=name,
        role=role,
        container=container,
        findings=(finding,),
        seen=seen,
    )
    text = render(report(wide, findings=(finding,)), "table", encoding)
    assert max(map(cell_len, text.splitlines())) <= 100
    identity = f"Deployment/{name}{role}{container}".encode(encoding, "backslashreplace")
    assert identity in re.sub(r"\s", "", text).encode(encoding)
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)


def test_a_command_in_a_message_is_not_broken_across_lines():
    command = "`kubectl -n ml0 annotate notebook data-explore kubeflow-resource-stopped=now`"
    finding = Finding(code="gpu-idle", message=f"It has been idle for six days now. Stop it with {command}.")
    assert command in render(report(entry(size(gpu=WHOLE), findings=(finding,))), "table")


@pytest.mark.parametrize(
    ("size_bytes", "text"),
    [
        (780 * 2**20, "780Mi"),
        (2**30, "1Gi"),
        (3584 * 2**20, "3584Mi"),
        (1100 * 2**20, "1100Mi"),
        (129e6, "123Mi"),
        (0, "0"),
    ],
)
def test_memory_is_in_mi_or_gi_and_advice_is_exact(size_bytes, text):
    assert words.memory(size_bytes) == text


def test_a_limit_is_never_shown_as_the_request():
    assert words.size(size(memory_limit_bytes=2**30, cpu_limit_cores=0.3)) == "CPU -/300m, memory -/1Gi"


def test_the_demo_is_labelled_and_prints_on_an_ascii_terminal_without_colour(recommend):
    result = recommend("--demo", env={"PYTHONIOENCODING": "ascii", "FORCE_COLOR": "1"})
    assert result.code == 0 and result.stdout.isascii() and "\x1b" not in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 100
    assert "SYNTHETIC" in result.stdout.splitlines()[1]


def test_a_note_that_most_entries_have_is_said_once_and_a_rare_one_stays_with_its_entry():
    usual, rare = (Finding(code=code, message="x") for code in ("no-start-observed", "memory-cache"))
    entries = [entry(size(1, 1), name=f"w{index}", findings=(usual,)) for index in range(5)]
    text = render(report(*entries, entry(size(1, 1), findings=(usual, rare))), "table")
    assert text.count("no-start-observed") == 1 and "no-start-observed (6)" in text
    assert "Deployment/web main (high confidence): no change\n  notes: memory-cache\n" in text


def test_a_command_longer_than_a_line_can_still_be_pasted():
    command = f'kubectl -n {"n" * 60} patch notebook {"b" * 50} -p \'{{"spec": {{"suspend": true}}}}\''
    finding = Finding(code="gpu-idle", message=f"Idle. Stop it: `{command}`. Its memory is lost.")
    text = render(report(entry(size(gpu=WHOLE), findings=(finding,))), "table")
    shown = text.split("Stop it:\n")[1].split("\n    Its memory")[0]
    assert shlex.split(shown.replace("\\\n", "")) == shlex.split(command)
    assert max(map(len, text.splitlines())) <= 100


def test_the_bill_says_which_cards_it_leaves_out():
    text = render(report(SLICED, entry(size(gpu=WHOLE), gpu_model="B200")), "table")
    assert "without 1 container of unknown cost, there being no price for B200" in " ".join(text.split())
