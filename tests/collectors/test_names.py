"""What is read from names: generated suffixes, owners, resource names, and text inside PromQL."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectors.attribution.owners import Owners
from collectors.attribution.recorded_changes import changes_of
from collectors.kube.inventory import Inventory
from collectors.prometheus.promql import matcher, one_of
from models.devices.nvidia import resource_of_metric_label
from models.kube.job_identity import stems
from models.kube.kinds import Kind, find_kind, load_kinds
from models.usage.buckets import Metric, Usage


@pytest.mark.parametrize(
    "suffix",
    [
        "x2k4q",
        "bcdfg",
        "7",
        "00042",
        "3f9a1c2e",
        "deadbeef",
        "a1b2c3",
        "1766640000",
        "20261201-120000",
        "2026-12-01",
        "123e4567-e89b-12d3-a456-426614174000",
    ],
)
def test_a_generated_suffix_is_dropped(suffix):
    name = f"ml-train-resnet50-{suffix}"
    assert stems([name]) == {name: "ml-train-resnet50"}


def test_a_models_name_is_not_a_generated_suffix():
    names = [
        f"train-{model}" for model in ("resnet50", "resnet18", "bert", "gpt2", "llama3", "70b", "v2", "large")
    ]
    assert stems(names) == {name: name for name in names}


def test_a_random_suffix_that_spells_a_word_follows_its_siblings():
    assert set(stems(["run-a8f3k", "run-9xq2m", "run-hello"]).values()) == {"run"}


@given(
    st.lists(st.text("bcdfghjklmnpqrstvwxz2456789", min_size=5, max_size=5) | st.uuids().map(str), min_size=1)
)
def test_any_suffix_that_kubernetes_or_a_uuid_gives_pools(suffixes):
    assert set(stems(f"ml-train-bert-{suffix}" for suffix in suffixes).values()) == {"ml-train-bert"}


@pytest.mark.parametrize(
    ("remembered", "top"),
    [
        ({("Pod", "p"): ("ReplicaSet", "web-7d9f8b6c5")}, ("Deployment", "web")),
        (
            {("Pod", "p"): ("ReplicaSet", "web-7d9f8b6c5"), ("ReplicaSet", "web-7d9f8b6c5"): None},
            ("ReplicaSet", "web-7d9f8b6c5"),
        ),
        ({("Pod", "p"): ("Job", "nightly-29967840")}, ("CronJob", "nightly")),
        ({("Pod", "p"): ("Job", "report-20261201")}, ("Job", "report-20261201")),
        ({("Pod", "p"): ("Node", "gpu-0")}, ("Pod", "p")),
        ({("Pod", "p"): ("A", "a"), ("A", "a"): ("B", "b"), ("B", "b"): ("A", "a")}, ("B", "b")),
    ],
)
def test_the_top_owner_of_a_pod_that_is_gone(remembered, top):
    assert Owners(load_kinds(), Inventory(), remembered).chain(("Pod", "p"))[-1] == top


@pytest.mark.parametrize(
    "name",
    [
        "nvidia.com/gpu",
        "nvidia.com/gpu.shared",
        "nvidia.com/mig-1g.5gb",
        "nvidia.com/mig-1g.5gb.me",
        "nvidia.com/gpumem-percentage",
        "cpu",
    ],
)
def test_resource_names_are_recovered(name):
    assert resource_of_metric_label(re.sub(r"\W", "_", name)) == name


def test_only_a_succession_is_a_change():
    def during(first, last):
        return Usage(first, {Metric.RUNNING_SECONDS: [900] * (last - first + 1)})

    (change,) = changes_of([("a", during(0, 51)), ("b", during(50, 99))], [], [])
    assert (change.last_old_bucket, change.what) == (51, "the image changed from a to b")
    assert changes_of([("stable", during(0, 98)), ("canary", during(50, 99))], [], []) == ()
    assert changes_of([("a", during(0, 40)), ("b", during(41, 50)), ("a", during(51, 99))], [], []) == ()


@settings(max_examples=60)
@given(
    st.text(
        st.characters(codec="utf-8", exclude_characters="\ufffd") | st.sampled_from('"\\{}|.*$()\n'),
        min_size=1,
    )
)
def test_text_stays_text_in_promql(prometheus, text):
    (found,) = prometheus.query(f"absent(nothing{{{matcher('name', '=', text)}}})")
    assert found["metric"] == {"name": text}
    assert prometheus.query(f"nothing{{{matcher('name', '=~', one_of([text, 'b']))}}}") == []
    assert re.fullmatch(one_of([text, "b"]), text)


@pytest.mark.parametrize(
    ("job", "kind"), [("train-27481936", "Job"), ("train-29969999", "Job"), ("train-29967840", "CronJob")]
)
def test_a_number_names_a_cronjobs_run_only_if_it_is_the_time_of_that_run(job, kind):
    owners = Owners(load_kinds(), Inventory(), {("Pod", "p"): ("Job", job)})
    assert owners.chain(("Pod", "p"), seen=29967840 * 60 + 900)[-1][0] == kind


@pytest.mark.parametrize(
    ("pod", "kind"),
    [("j-worker-0", "Job.batch.volcano.sh"), ("j-x2k4q", "Job"), ("j-24567", "Job"), ("j-3-24567", "Job")],
)
def test_volcanos_job_is_told_from_the_built_in_one_by_its_pods_names(pod, kind):
    assert Owners(load_kinds(), Inventory(), {("Pod", pod): ("Job", "j")}).chain(("Pod", pod))[-1] == (
        kind,
        "j",
    )


def test_an_owner_of_another_group_is_not_the_built_in_kind():
    owner = {"apiVersion": "apps.kruise.io/v1beta1", "kind": "StatefulSet", "name": "db", "controller": True}
    inventory = Inventory({("Pod", "db-0"): {"metadata": {"ownerReferences": [owner]}}})
    assert Owners(load_kinds(), inventory, {}).chain(("Pod", "db-0"))[-1] == (
        "StatefulSet.apps.kruise.io",
        "db",
    )


def test_a_users_kind_replaces_only_that_of_its_own_group():
    own = [Kind(kind="Job", group="batch.volcano.sh"), Kind(kind="Workflow", group="example.org")]
    kinds = load_kinds(own)
    assert kinds["Job"] == load_kinds()["Job"]
    assert find_kind(kinds, "Job", "batch.volcano.sh").templates == ()
    assert kinds["Workflow"].group == "example.org"
    assert find_kind(kinds, "Workflow", "argoproj.io") == load_kinds()["Workflow"]
