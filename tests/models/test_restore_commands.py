"""The command that restores a change that `apply` did not make."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from datetime import date

import pytest

from models.devices.catalog import load_catalog
from models.followup.changes import follow_up
from models.followup.commands import restore_command
from models.followup.status import status_of
from models.kube.kinds import load_kinds
from models.kube.owners import Target
from models.kube.placement import Placement
from models.sizes import Gpu, Share
from models.sizing.policy import Options
from models.usage.buckets import DAY_SECONDS, Window
from recommender.formats.render import render
from recommender.formats.status import render_status
from recommender.notifying.messages import messages_of
from tests.models.sizing.builders import END, message, size
from tests.models.test_changes_of_size import HARMS, LARGE, entry_of, report_of

PRODUCT, A100 = "nvidia.com/gpu.product", "NVIDIA-A100-SXM4-40GB"
BY_NODE = LARGE.model_copy(update={"gpu": Gpu(resource="nvidia.com/gpu", count=1, profile="1g.5gb")})
SHARED = LARGE.model_copy(
    update={"gpu": Gpu(resource="gpu-fraction", count=1, share=Share(by="kai", fraction=0.2))}
)


def command_for(harm, after=None, **fields):
    entry = entry_of(HARMS[harm])
    change = entry.changes[0].model_copy(update={"after": after or entry.current})
    entry = entry.model_copy(update={"current": change.after} | fields)
    return restore_command(entry, change, load_kinds(), load_catalog().find(entry.gpu_model), by_apply=False)


def pod_spec(command):
    return json.loads(shlex.split(command)[-1])["spec"]["template"]["spec"]


def test_it_sets_only_what_was_blamed_in_that_one_container():
    command = command_for("oom-kills", HARMS["oom-kills"].current.model_copy(update={"cpu_request_cores": 1}))
    resources = {"requests": {"memory": "32Gi"}, "limits": {"memory": "32Gi"}}
    assert command.startswith("kubectl -n ml0 patch deployment/app -p ")
    assert pod_spec(command) == {"containers": [{"name": "main", "resources": resources}]}


def test_a_slice_that_the_node_decides_is_restored_with_its_selector():
    placement = Placement(node_selector={PRODUCT: f"{A100}-MIG-1g.5gb", "pool": "a"})
    assert pod_spec(command_for("gpu-saturation", BY_NODE, placement=placement))["nodeSelector"] == {
        PRODUCT: A100
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "Job"},
        {"kind": "Notebook"},
        {"kind": "StatefulSet", "placement": Placement(queue="team")},
        {"target": Target(api_version="apps/v1", in_template=False)},
        {"target": None, "placement": Placement(replicas=0)},
        {"after": BY_NODE},
        {"after": SHARED},
    ],
    ids=["immutable", "custom", "queued", "injected", "deleted", "selector unknown", "fraction"],
)
def test_there_is_none_where_a_patch_would_fail_or_do_half(fields):
    assert command_for("gpu-saturation", **fields) is None


def test_it_knows_the_kinds_of_the_settings():
    subject, window = HARMS["oom-kills"], Window(END - 15 * DAY_SECONDS, END)
    fixed = load_kinds()["Deployment"].model_copy(update={"live_patch": "never"})
    commands = [
        follow_up(size(subject), subject, window, Options(kinds=load_kinds(own))).changes[0].restore_command
        for own in ((), (fixed,))
    ]
    assert [command is None for command in commands] == [False, True]


def test_without_one_the_finding_and_the_status_say_what_to_set():
    subject = HARMS["oom-kills"]
    report = report_of(replace(subject, key=subject.key._replace(kind="Notebook")))
    said = "To restore it, set memory 32Gi (limit 32Gi) in its manifest."
    assert message(report.recommendations[0], "regressed").endswith(said)
    assert said in " ".join(render_status(status_of(report), "table").split())


def test_a_shell_reads_the_same_command_from_the_terminal_and_from_a_message():
    report = report_of(HARMS["gpu-saturation"])
    *expected, patch = shlex.split(report.recommendations[0].changes[0].restore_command)
    (sent,) = messages_of(report, (), ())
    texts = render(report, "table"), render_status(status_of(report), "table"), sent.body(report, date.min)
    shown = [found for text in texts for found in re.findall(r"kubectl -n ml0 patch.*?}'", text, re.DOTALL)]
    assert len(shown) == 4  # the table has it at the top, and in the finding
    for command in shown:
        read = subprocess.run(["sh", "-c", f"printf '%s\\0' {command}"], capture_output=True, text=True)
        *arguments, pasted, _ = read.stdout.split("\0")
        assert (arguments, json.loads(pasted)) == (expected, json.loads(patch))
