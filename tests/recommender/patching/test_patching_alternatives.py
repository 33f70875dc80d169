"""`patch --accept`: the flag changes wherever it is spelt, and every other byte stays."""

import copy
import json
import random
import subprocess
import textwrap

import pytest
import yaml

from models.devices.catalog import load_catalog
from models.findings import Finding
from models.kube.kinds import load_kinds
from models.refusals import Refusal
from models.report import Alternative, FieldValue, Report
from models.resize.accepted_edits import flag_edits
from models.resize.edits import apply_edits, is_applied, revert
from recommender.cli.main import main
from recommender.patching.kustomize import component
from recommender.patching.manifests import Patcher
from recommender.patching.snippets import patch_snippet
from tests.scenarios import manifests
from tests.scenarios.alternatives import (
    FLAG,
    LOWER,
    RETENTION,
    SECRET,
    SPELLINGS,
    WHOLE,
    fewer,
    offered,
    sleep,
)
from tests.servers.binaries import binary

KINDS = load_kinds()
EVERYTHING = ("lower-reservation", "fewer-gpus", "scale-to-zero")
HEAD = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  template:
    spec:
      containers:
      - name: app
        resources: {limits: {nvidia.com/gpu: 1}}
"""


def patch(text, *entries, accept=EVERYTHING, **options):
    report = Report(recommendations=entries or [offered(LOWER)])
    outcome = Patcher(report, "performance", KINDS, load_catalog(), accept=accept).patch(
        text.encode(), "file", **options
    )
    return outcome.data.decode(), outcome


def manifest(container):
    return HEAD + textwrap.indent(container, " " * 8)


def sliced(text):
    return text.replace("nvidia.com/gpu", "nvidia.com/mig-3g.20gb")


@pytest.mark.parametrize(
    "container",
    [
        "args:\n- --model=m  # ours\n- --gpu-memory-utilization=0.95\n",
        "args: ['--gpu_memory_utilization', '0.95', --port, '80']\n",
        'command: [sh, -c, "vllm serve m \\\n  --top-p 0.951 --gpu-memory-utilization \\"0.95\\""]\n',
        "command: [bash, -c]\nargs:\n- |\n  # start\n  vllm serve m \\\n    --gpu-memory-utilization 0.95\n",
        "command: [bash, -c]\nargs:\n- >-\n  vllm serve m --gpu-memory-utilization\n  0.95 --port 80\n",
        "args: [--gpu-memory-utilization=$(SHARE)]\nenv:\n- {name: SHARE, value: '0.95'}\n",
        "env:\n- name: VLLM_ARGS\n  value: --port 80 --gpu-memory-utilization 0.95\n",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_value_and_the_gpu_change(container, newline):
    text = manifest(container).replace("\n", newline)
    result, outcome = patch(text)
    assert result == sliced(text).replace("0.95", "0.9").replace("top-p 0.91", "top-p 0.951")
    assert not outcome.warnings
    assert patch(result)[0] == result
    assert patch(text, accept=())[0] == text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("args:\n  - --model=m # ours\n", 'args:\n  - --model=m # ours\n  - "@"\n'),
        ("args: ['--model', 'm']\n", "args: ['--model', 'm', '@']\n"),
        (
            "command:\n- sh\n- -c\n- |\n  # vllm serve a\n  exec vllm serve $MODEL \\\n    -q | tee\n",
            "command:\n- sh\n- -c\n- |\n  # vllm serve a\n  exec vllm serve $MODEL @ \\\n    -q | tee\n",
        ),
    ],
)
def test_an_absent_flag_is_added_where_the_server_reads_it(before, after):
    assert patch(manifest(before))[0] == sliced(manifest(after)).replace("@", f"{FLAG}=0.9")


@pytest.mark.parametrize(
    "container",
    [
        "image: ours\n",
        "command: [sh, -c, ./start.sh]\n",
        "command: [sh, -c, 'vllm serve a & vllm serve b']\n",
        f"command: [sh, -c, 'vllm serve m {FLAG} $(cat /{SECRET})']\n",
        f"args: [{FLAG}, --api-key={SECRET}]\n",
        "args: --model\n",
    ],
)
def test_without_the_flag_the_slice_is_not_written_either(container):
    result, outcome = patch(manifest(container))
    assert result == manifest(container)
    (warning,) = outcome.warnings
    assert "The GPU is left as it is" in warning and FLAG in warning and SECRET not in warning


@pytest.mark.parametrize("name", SPELLINGS)
def test_edits_hold_only_the_value_and_are_taken_back_exactly(name):
    kind, (before, after) = KINDS["Deployment"], SPELLINGS[name]
    original = manifests.deployment("ml0", "llm", **before)
    document = copy.deepcopy(original)
    edits = flag_edits(document, kind.containers(document)[0], LOWER.flag)
    apply_edits(kind, document, edits)
    assert document == manifests.deployment("ml0", "llm", **after)
    assert all(is_applied(kind, document, edit) for edit in edits)
    assert SECRET not in repr(edits)
    revert(kind, document, edits)
    assert document == original


def test_any_command_line_is_refused_or_restored_to_the_letter():
    chance, kind, changed = random.Random(0), KINDS["Deployment"], 0
    pieces = [
        FLAG,
        f"{FLAG}=",
        "0.5",
        ".95",
        " ",
        " ",
        "\n",
        "'",
        '"',
        "$(A)",
        "$B",
        ";",
        "vllm serve m",
        f"/{SECRET}",
    ]

    def text():
        return "".join(chance.choices(pieces, k=chance.randint(1, 4)))

    for _ in range(3000):
        fields = {
            "args": [text() for _ in range(chance.randint(1, 3))],
            "env": [{"name": "A", "value": text()}],
        }
        original = manifests.deployment(
            "ml0", "llm", command=chance.choice([["sh", "-c"], ["vllm"]]), **fields
        )
        document = copy.deepcopy(original)
        try:
            edits = flag_edits(document, kind.containers(document)[0], LOWER.flag)
        except Refusal as refusal:
            assert SECRET not in str(refusal)
            continue
        apply_edits(kind, document, edits)
        changed += 1
        assert all(is_applied(kind, document, edit) for edit in edits) and SECRET not in repr(edits), fields
        revert(kind, document, edits)
        assert document == original, fields
    assert changed > 1000


def test_kustomize_replaces_the_argument_once_it_has_checked_it():
    outcome = patch(manifest(f"args: [--api-key={SECRET}, {FLAG}, '0.95']\n"), edit=False)[1]
    text = component(outcome.objects)
    operations = yaml.safe_load(yaml.safe_load(text)["patches"][0]["patch"])
    path = "/spec/template/spec/containers/0/args/2"
    assert operations[-2:] == [
        {"op": "test", "path": path, "value": "0.95"},
        {"op": "replace", "path": path, "value": "0.9"},
    ]
    assert SECRET not in text


def test_kustomize_builds_what_patch_writes(tmp_path):
    documents = [
        manifests.deployment("ml0", name, limits={WHOLE.resource: 1}, **SPELLINGS[name][0])
        for name in SPELLINGS
    ]
    entries = [offered(LOWER, name=name) for name in SPELLINGS]
    text = yaml.safe_dump_all(documents)
    result, outcome = patch(text, *entries)
    (tmp_path / "sizes").mkdir()
    (tmp_path / "sizes/kustomization.yaml").write_text(component(outcome.objects))
    (tmp_path / "base.yaml").write_text(text)
    (tmp_path / "kustomization.yaml").write_text("resources: [base.yaml]\ncomponents: [sizes]\n")
    built = subprocess.run(
        [binary("kubectl"), "kustomize", tmp_path], capture_output=True, text=True, check=True
    )

    def arguments(text):
        found = {document["metadata"]["name"]: document for document in yaml.safe_load_all(text)}
        specs = {name: KINDS["Deployment"].containers(found[name])[0].spec for name in SPELLINGS}
        return {name: {key: specs[name][key] for key in after} for name, (_, after) in SPELLINGS.items()}

    assert arguments(built.stdout) == arguments(result) == {name: pair[1] for name, pair in SPELLINGS.items()}


def test_an_overlay_gets_no_args_which_would_replace_those_of_its_base():
    result, outcome = patch(manifest("command: [vllm]\n"), overrides=True)
    assert "args" not in result and "mig-3g.20gb" in result
    assert f"{FLAG}=0.9" in outcome.warnings[0]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (offered(Alternative(type="lower-reservation", message="")), "gpu-rightsizer/model-weights"),
        (offered(LOWER.model_copy(update={"flag": None})), "make a new report"),
        (offered(LOWER, findings=[Finding(code="autoscaled", message="", keeps=["gpu"])]), "autoscaled"),
    ],
)
def test_an_alternative_that_cannot_be_taken_says_why(entry, reason):
    text = manifest("args: [--model=m]\n")
    result, outcome = patch(text, entry)
    assert result == text and reason in outcome.warnings[0]


@pytest.mark.parametrize(
    ("container", "setting"),
    [
        ("args: [train.py, --nproc_per_node=1]\n", None),
        ("args: [train.py, --nproc_per_node, '2']\n", "nproc_per_node"),
        ("args: [--device=cuda:1]\n", "cuda:N"),
        ("env: [{name: CUDA_VISIBLE_DEVICES, value: '1'}]\n", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_fewer_gpus_unless_the_program_counts_on_them(container, setting):
    text = manifest(container).replace("gpu: 1", "gpu: 2")
    result, outcome = patch(text, offered(fewer(1), gpu=WHOLE.model_copy(update={"count": 2})))
    assert result == (text if setting else manifest(container))
    assert [setting in warning for warning in outcome.warnings] == [True] * bool(setting)


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
@pytest.mark.parametrize("least", [{}, {"minReplicas": 1}])
def test_scale_to_zero_on_knative_writes_a_number_and_a_text(dump, least):
    model = {"resources": {"limits": {"nvidia.com/gpu": "1"}}}
    server = manifests.custom("InferenceService", "ml0", "llm", {"predictor": {"model": model, **least}})
    entry = offered(sleep("knative"), kind="InferenceService", role="predictor", container="kserve-container")
    result = patch(dump(server), entry)[0]
    asleep = {"minReplicas": 0, "annotations": {RETENTION: "30m"}}
    assert yaml.safe_load(result)["spec"]["predictor"] == {"model": model, **asleep}
    assert patch(result, entry)[0] == result
    snippet = patch_snippet(entry, "performance", KINDS, accept=EVERYTHING)
    assert yaml.safe_load(snippet)["spec"]["predictor"].items() >= asleep.items()


def test_scale_to_zero_reaches_neither_another_kind_nor_another_field():
    result, outcome = patch(HEAD, offered(sleep("knative")))
    assert result == HEAD and "InferenceService llm" in outcome.warnings[0]
    how = sleep("knative").scale_to_zero.model_copy(
        update={"kind": "Deployment", "values": (FieldValue(path=("spec", "replicas"), value=0),)}
    )
    result, outcome = patch(HEAD, offered(Alternative(type="scale-to-zero", message="", scale_to_zero=how)))
    assert result == HEAD and "spec.replicas is not a field" in outcome.warnings[0]


def test_scale_to_zero_with_keda_edits_the_scaled_object():
    scaler = "---\napiVersion: keda.sh/v1alpha1\nkind: ScaledObject\nmetadata: {name: llm-scaler}\nspec:\n"
    scaler += "  scaleTargetRef: {name: llm}\n  minReplicaCount: 1\n"
    entry = offered(sleep("keda"))
    result, outcome = patch(HEAD + scaler, entry)
    assert result == HEAD + scaler.replace("Count: 1\n", "Count: 0\n  cooldownPeriod: 1800\n")
    assert not outcome.warnings
    assert "ScaledObject llm-scaler" in patch(HEAD, entry)[1].warnings[0]
    of_another = scaler.replace("{name: llm}", "{name: other}")
    assert patch(of_another, entry)[0] == of_another
    snippet = yaml.safe_load(patch_snippet(entry, "performance", KINDS, accept=EVERYTHING))
    assert (snippet["kind"], snippet["spec"]) == (
        "ScaledObject",
        {"minReplicaCount": 0, "cooldownPeriod": 1800},
    )


def test_the_snippet_names_the_flag_beside_the_slice():
    assert not patch_snippet(offered(LOWER), "performance", KINDS)
    snippet = patch_snippet(offered(LOWER), "performance", KINDS, accept=EVERYTHING)
    assert f"{FLAG}=0.9" in snippet and "nvidia.com/mig-3g.20gb: 1" in snippet


def test_the_command_takes_accept_but_not_stop_idle(tmp_path, capfd):
    report, file = tmp_path / "report.json", tmp_path / "llm.yaml"
    report.write_text(Report(recommendations=[offered(LOWER)]).model_dump_json())
    file.write_text(manifest(f"args: [{FLAG}=0.95]\n"))
    command = ["patch", "--report", str(report), "-f", str(file), "--accept"]
    assert main([*command, "lower-reservation"]) == 0
    assert capfd.readouterr().out == sliced(manifest(f"args: [{FLAG}=0.9]\n"))
    assert main([*command, "stop-idle"]) == 2
    assert "recommend reclaim" in capfd.readouterr().err
