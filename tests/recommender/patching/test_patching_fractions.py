"""`patch --accept share` writes the fraction, and what keeps it packed and within its namespace."""

import pytest
import yaml

from models.kube.kinds import load_kinds
from models.kube.placement import APART_LABEL, REQUIRED, keeping_apart
from recommender.cli.main import main
from recommender.patching.snippets import patch_snippet
from tests.models.planning.fleets import apart, report
from tests.models.planning.test_planning_fractions import light

MANIFEST = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: ml0}
spec:
  template:
    metadata:
      labels: {app: web}  # selected
%s    spec:
%s      containers:
        - name: app
          resources:
            limits:
              nvidia.com/gpu: 1
"""
OWN_TERM = apart("web")["podAntiAffinity"][REQUIRED][0]


@pytest.fixture
def patch(tmp_path, capsys):
    (tmp_path / "report.json").write_text(report(None, light("web", ["n0"])).model_dump_json())

    def run(text, accept="share"):
        (tmp_path / "web.yaml").write_text(text)
        main(
            [
                "patch",
                "--report",
                str(tmp_path / "report.json"),
                "-f",
                str(tmp_path / "web.yaml"),
                "--accept",
                accept,
            ]
        )
        return capsys.readouterr()

    return run


def test_the_owners_anti_affinity_and_comments_stay_and_a_second_patch_changes_nothing(patch):
    patched = patch(MANIFEST % ("", f"      affinity: {apart('web')}\n")).out
    template = yaml.safe_load(patched)["spec"]["template"]
    assert template["spec"]["affinity"]["podAntiAffinity"][REQUIRED] == [OWN_TERM, keeping_apart("ml0")]
    assert template["metadata"]["labels"] == {"app": "web", APART_LABEL: "ml0"} and "# selected" in patched
    assert set(template["metadata"]["annotations"].values()) == {"binpack"}
    assert str(template["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumem"]) == "3584"
    assert patch(patched).out == patched


def test_across_namespaces_nothing_keeps_the_pod_apart(patch):
    patched = patch(MANIFEST % ("", ""), "share,share-across-namespaces").out
    assert "gpumem" in patched and "affinity" not in patched and APART_LABEL not in patched


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (
            MANIFEST % ("      annotations: {hami.io/gpu-scheduler-policy: mutex}\n", ""),
            "keeps its pods apart",
        ),
        (MANIFEST % ("", "      affinity: none\n"), "affinity is not a map"),
    ],
)
def test_the_card_is_kept_where_the_manifest_says_otherwise_or_makes_no_sense(patch, text, phrase):
    result = patch(text)
    assert "gpumem" not in result.out and phrase in result.err


def test_a_merge_patch_repeats_the_owners_terms_since_it_replaces_the_list():
    snippet = patch_snippet(
        light("web", ["n0"], affinity=apart("web")), "performance", load_kinds(), accept=["share"]
    )
    terms = yaml.safe_load(snippet)["spec"]["template"]["spec"]["affinity"]["podAntiAffinity"][REQUIRED]
    assert terms == [OWN_TERM, keeping_apart("ml0")]
