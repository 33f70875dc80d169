"""A claimed GPU is resized by a new ResourceClaimTemplate, in every form of manifest."""

import json
import subprocess

import pytest
import yaml

from models.devices.claims import DraObjects, resolve_claims
from models.sizes import Size
from recommender.patching.kustomize import component
from recommender.patching.snippets import patch_snippet
from tests.recommender.patching.test_patching_manifests import KINDS, advice, patch
from tests.scenarios import dra, manifests
from tests.servers.binaries import binary

NIC = dra.request("rdma", name="nic", count=2)
WEB = manifests.deployment("ml0", "web", **dra.claiming({"cpu": "4"}, link="nvlink", gpu="one-gpu"))
TEXT = "# The web tier.\n" + yaml.safe_dump(WEB)


def entry(asked=None, performance="1g.5gb", cost="1g.5gb", allocated=()):
    requests = (asked or dra.request("a100"), NIC)
    templates = {
        "one-gpu": dra.template("one-gpu", *requests),
        "nvlink": dra.template("nvlink", dra.request("compute-domain-default-channel.nvidia.com")),
    }
    classes = {item["metadata"]["name"]: item for item in dra.classes()}
    claims = {"made": dra.claim("made", *requests, allocated=allocated)}
    pod = WEB["spec"]["template"] | {
        "status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "made"}]}
    }
    objects = DraObjects(classes=classes, templates=templates, claims=claims)
    gpu, claim = resolve_claims(pod["spec"]["containers"][0], pod, objects)
    sizes = {
        model: Size(cpu_request_cores=1.5, gpu=gpu.model_copy(update={"profile": profile}))
        for model, profile in (("cost", cost), ("performance", performance))
    }
    return advice(current=Size(cpu_request_cores=4, gpu=gpu), claim=claim, gpu_model="A100-40GB", **sizes)


def objects_in(data):
    found = [document for document in yaml.safe_load_all(data) if document]
    found = found[0] if isinstance(found[0], list) else found[0].get("items", found)
    return {document["kind"]: document for document in found}


def template_named(deployment):
    return deployment["spec"]["template"]["spec"]["resourceClaims"][-1]["resourceClaimTemplateName"]


def requests_of(outcome):
    return outcome.created[0]["spec"]["spec"]["devices"]["requests"]


def test_only_the_name_changes_and_the_template_keeps_its_other_requests():
    outcome = patch(TEXT, entry())
    new = objects_in(outcome.data)["ResourceClaimTemplate"]
    name = new["metadata"]["name"]
    assert name.startswith("web-1g-5gb-") and new["metadata"]["namespace"] == "ml0" and not outcome.warnings
    assert outcome.data.decode().startswith(TEXT.replace("one-gpu", name).replace("'4'", "'1500m'") + "---\n")
    on_a100 = f"{dra.ATTRIBUTES}.productName.contains('A100')"
    assert new["spec"]["spec"]["devices"]["requests"] == [dra.request("", on_a100, profile="1g.5gb"), NIC]


LIST = {"apiVersion": "v1", "kind": "List", "items": [WEB]}
FORMS = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "no last newline": TEXT.rstrip(),
    "ends with a separator": TEXT + "---\n",
    "yaml list": yaml.safe_dump(LIST),
    "flow": yaml.safe_dump(WEB, default_flow_style=True),
    "json": json.dumps(WEB, indent=2),
    "json list": json.dumps(LIST, indent=4),
    "json array": json.dumps([WEB]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gets_the_same_objects_and_a_second_run_changes_nothing(form):
    data = patch(FORMS[form], entry()).data
    assert objects_in(data) == objects_in(patch(TEXT, entry()).data)
    again = patch(data, entry())
    assert (again.data, again.changed, again.warnings) == (data, [], [])
    if form.startswith("json"):
        assert json.loads(data)
    if form == "crlf":
        assert data.count(b"\n") == data.count(b"\r\n")


def test_patching_again_switches_models():
    both = entry(performance=None)
    sliced = patch(TEXT, both, model="cost").data
    back = patch(sliced, both).data
    assert template_named(objects_in(back)["Deployment"]) == "one-gpu"
    assert patch(back, both, model="cost").data == sliced


def test_a_whole_card_must_be_as_large_as_the_one_measured():
    (asked, _) = requests_of(patch(TEXT, entry(dra.request(profile="3g.20gb"), None, None)))
    least = f"device.capacity['{dra.DRIVER}'].memory.compareTo(quantity('36Gi')) >= 0"
    assert asked == dra.request("gpu.nvidia.com", least)


def test_first_available_keeps_the_whole_card_to_fall_back_on():
    card = dra.asking(name="card")
    either = {"name": "gpu", "firstAvailable": [dra.asking(profile="3g.20gb", name="slice"), card]}
    (asked, _) = requests_of(patch(TEXT, entry(either, allocated=[("gpu/card", "gpu-0")])))
    assert asked["firstAvailable"] == [dra.asking(profile="1g.5gb", name="advised-1g-5gb"), card]


@pytest.mark.parametrize(
    ("text", "advised", "reason"),
    [
        (TEXT.replace("one-gpu", "eight-gpus"), entry(), "and here it does not"),
        (
            yaml.safe_dump(manifests.deployment("ml0", "web", limits={"nvidia.com/gpu": 1})),
            entry(),
            "here it",
        ),
        (TEXT, advice(), "did not resolve"),  # as from Prometheus alone, which sees a plain GPU
    ],
)
def test_a_claim_that_the_report_did_not_see_is_left_alone(text, advised, reason):
    outcome = patch(text, advised)
    assert outcome.data.decode() == text and reason in outcome.warnings[0]


def test_claims_for_other_devices_do_not_hold_up_cpu_advice():
    outcome = patch(TEXT, advice(advised=Size(cpu_request_cores=1.5), current=Size(cpu_request_cores=4)))
    assert outcome.data.decode() == TEXT.replace("'4'", "'1500m'") and not outcome.warnings


@pytest.mark.parametrize("stated", [True, False])
def test_kustomize_builds_the_template_from_the_component(tmp_path, stated):
    text = TEXT if stated else TEXT.replace("  namespace: ml0\n", "")
    outcome = patch(text, entry())
    (tmp_path / "sizes").mkdir()
    (tmp_path / "web.yaml").write_text(text)
    (tmp_path / "sizes/kustomization.yaml").write_text(component(outcome.objects, outcome.created))
    (tmp_path / "kustomization.yaml").write_text(
        "namespace: ml0\nresources: [web.yaml]\ncomponents: [sizes]\n"
    )
    built = subprocess.run([binary("kubectl"), "kustomize", tmp_path], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert objects_in(built.stdout) == objects_in(patch(TEXT, entry()).data)


def test_the_snippet_has_the_same_template():
    snippet = objects_in(patch_snippet(entry(), "cost", KINDS))
    assert snippet["ResourceClaimTemplate"] == objects_in(patch(TEXT, entry()).data)["ResourceClaimTemplate"]
    assert template_named(snippet["Deployment"]) == snippet["ResourceClaimTemplate"]["metadata"]["name"]
