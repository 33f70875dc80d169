import json

import pytest

from models.findings import Finding
from models.kube.owners import Pool
from models.report import Alternative, GpuNeed, Outcome, Slowdown, Step, TermSizes
from recommender.formats.explanation import explain_all
from recommender.formats.render import render
from tests.models.costs.advice import WHOLE, entry, mig, report, size

QUERY = 'max_over_time(DCGM_FI_DEV_FB_USED{namespace="ml0"}[15m])' + " or vector(0)" * 9
ADVISED = size(1, 4, mig("2g.10gb"))
TRAINER = entry(
    size(4, 16, WHOLE),
    ADVISED,
    name="trainer",
    kind="Job",
    hours=70,
    lifecycle="batch",
    pool=Pool(members=("trainer-x7k2p",)),
    steps=(
        Step(resource="gpu", model="cost", text="1g.5gb is too small."),
        Step(resource="cpu", text="p95 is 0.8."),
    ),
    findings=(Finding(code="latency", message="Each step takes longer."),),
    alternatives=(Alternative(type="fraction", message="A quarter of a card."),),
    terms={"short": TermSizes(cost=ADVISED, performance=ADVISED)},
    outcomes={
        "cost": Outcome(
            gpu_need=GpuNeed(memory_mib=5120, compute_share=0.2),
            slowdown=Slowdown(low=1.05, expected=1.4, high=2.1),
        )
    },
)


def saved_report():
    whole = report(TRAINER, entry(size(1, 1), name="trainer"), entry(size(1, 1), name="web-界"))
    return whole.model_copy(
        update={"namespaces": (whole.namespaces[0].model_copy(update={"queries": (QUERY,)}),)}
    )


@pytest.fixture
def ask(recommend, tmp_path):
    path = tmp_path / "report.json"
    path.write_text(render(saved_report(), "json"))
    return lambda *words, **options: recommend("explain", *words, "--report", path, **options)


def test_it_gives_steps_findings_alternatives_terms_money_and_unbroken_queries():
    whole = saved_report()
    text = explain_all(whole, whole.recommendations[:1])
    for part in (
        "Steps for GPU\n  cost:\n    - 1g.5gb is too small.",
        "Steps for CPU\n  - p95 is 0.8.",
        "latency: Each step takes longer.",
        "fraction: A quarter of a card.",
        "short, 1 day",
        "5Gi, 20% of a card",
        "1.40x (1.05x to 2.10x)",
        "30% to 60% of today's",
        "70 GPU-hours",
        f"\n  {QUERY}\n",
    ):
        assert part in text


def test_a_name_finds_each_kind_and_kind_slash_name_finds_one(ask):
    both, job = ask("trainer").stdout, ask("job/trainer").stdout
    assert "Job/trainer" in both and "Deployment/trainer" in both and both.count(QUERY) == 1
    assert "Job/trainer" in job and "Deployment/trainer" not in job


def test_a_run_finds_its_pool_and_json_holds_only_that(ask):
    document = ask("trainer-x7k2p", "-o", "json").json
    assert [each["kind"] for each in document["recommendations"]] == ["Job"]
    assert document["totals"]["spend"] == document["recommendations"][0]["spend"]


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["trianer"], 1, "Did you mean"),
        (["zzzzzz"], 1, "It has "),
        (["trainer", "-n", "other"], 1, "check --namespace"),
        (["trainer", "-c", "side"], 1, "It has main."),
        (["trainer", "--demo"], 2, "Leave out --report"),
    ],
)
def test_what_cannot_be_found_gets_a_hint(ask, words, code, said):
    result = ask(*words)
    assert (result.code, result.stdout) == (code, "") and said in result.stderr


def test_it_prints_on_an_ascii_terminal(ask):
    assert "web-\\u754c" in ask("web-界", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_the_demo_and_its_saved_report_explain_alike(recommend, tmp_path):
    end = ("--end", "2026-12-01T00:00:00Z")
    path = tmp_path / "demo.json"
    path.write_text(json.dumps(recommend("--demo", *end, "-o", "json").json))
    live = recommend("explain", "torch-dist", "--demo", *end).stdout
    assert "SYNTHETIC" in live and "torch-dist Master" in live and "torch-dist Worker" in live
    assert recommend("explain", "torch-dist", "--report", path).stdout == live
