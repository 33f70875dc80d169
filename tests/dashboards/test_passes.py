"""The page of changes shows the automation's passes, and a limited view only its own part of them."""

import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from dashboards.reading import ContentsReader
from models.outcomes import Outcome, Pass
from recommender.dashboard_process.launch import Launch
from recommender.store.passes import save_pass
from tests.dashboards.clients import InProcess

PATCH = ({"op": "replace", "path": "/spec/x", "value": "<b>'1'</b>"},)


def outcome(name, phase, since, namespace="speech", **fields):
    given = {"action": "resize", "kind": "Deployment"} | fields
    return Outcome(name=name, phase=phase, since=since, namespace=namespace, **given)


def add_passes(store, node):
    now = datetime.now(UTC)
    earlier = now - timedelta(hours=3)
    events = (
        outcome("old-notebook", "done", earlier, action="stop-idle", message="Stopped."),
        outcome("embedder", "reverted", earlier, "ml0", code="oom-killed", message="A new pod was killed."),
    )
    save_pass(store, Pass(dry_run=False, started_at=earlier, outcomes=events))
    outcomes = (
        outcome("quiet", "unchanged", now, code="nothing-to-do"),
        outcome("deployment-quiet", "proposed", now, action="publish", kind="SizeRecommendation"),
        outcome("busy", "refused", earlier, code="no-room", message=f"{node} is <i>full</i>."),
        outcome("in-git", "refused", earlier, code="gitops", message="Argo CD manages it.", patch=PATCH),
        outcome("next", "proposed", now, diff=("cpu: 4 -> 1",)),
        outcome(
            "barred", "failed", now, code="forbidden", message="serviceaccount:ops-ns:x may not patch it."
        ),
        outcome(node, "draining", earlier, None, action="repartition", kind="Node", waits_for="ml0/embedder"),
    )
    fields = {"errors": ("prometheus.ops-ns was down.",), "summary": ("Cards freed: 77.",)}
    save_pass(store, Pass(dry_run=True, started_at=now, actions=("resize",), outcomes=outcomes, **fields))


@pytest.fixture
def store(demo_store, tmp_path):
    return shutil.copytree(demo_store, tmp_path / "store")


def test_the_last_pass_comes_worst_first_and_then_what_happened(store, demo_report):
    node = demo_report.nodes[0].name
    add_passes(store, node)
    page = InProcess(store=store).visit("changes")
    in_order = (
        *("Ledger", "last pass just now", "Dry run", "prometheus.ops-ns was down.", "Cards freed: 77."),
        *(f"Stuck 3 hours ago {node}", "Failed just now barred", "Would do just now next", "cpu: 4 -> 1"),
        *("in-git", f"{node} is <i>full</i>.", "Done 3 hours ago old-notebook", "Rolled back"),
    )
    places = [page.text.index(words) for words in in_order]
    assert places == sorted(places)
    assert "quiet" not in page.text and "<i>full" not in page.html
    assert json.loads(page.to_copy[0]) == list(PATCH)


def test_a_limited_view_has_no_node_no_other_namespace_and_no_errors_text(store, demo_report):
    node = demo_report.nodes[0].name
    add_passes(store, node)
    page = InProcess(store=store, namespaces=("speech",)).visit("changes")
    assert [word for word in (node, "embedder", "ml0", "ops-ns", "freed: 77") if word in page.wire] == []
    assert all(words in page.text for words in ("did not run", "barred", "in-git", "busy", "old-notebook"))


def test_a_new_pass_is_taken_up_though_the_report_is_the_same(store):
    assert "Automation" not in InProcess(store=store).visit("changes").text
    reader = ContentsReader(Launch(store=store))
    assert reader.contents().passes == ()
    add_passes(store, "node")
    assert [each.dry_run for each in reader.contents().passes] == [True, False]
