"""Who changed a size, from the annotations on its owner."""

import pytest

from collectors.attribution.recorded_changes import recorded_changes
from models.kube.kinds import load_kinds
from models.resize import submissions
from models.resize.edits import Edit
from tests.scenarios import manifests

JOB = load_kinds()["Job"]


def changes_of(document):
    document["metadata"]["creationTimestamp"] = "2027-01-15T08:00:00Z"
    return recorded_changes(JOB, document, JOB.containers(document)[0])


def test_the_webhooks_record_gives_the_size_that_was_submitted():
    job = manifests.job("ml0", "train", requests={"cpu": "1"})
    edit = Edit(container="app", area="requests", key="cpu", before="8", after="1")
    submissions.write_record(job, submissions.ResizeRecord(kind="Job", job="train", edits=(edit,)))
    (change,) = changes_of(job)
    assert (change.by, change.before.cpu_request_cores, change.after.cpu_request_cores) == ("webhook", 8, 1)


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"version": 2}',
        '{"steps": [{"at": "2027-01-15T08:00:00Z", "edits": '
        '[{"container": "app", "area": "requests", "key": "cpu", "before": "lots", "after": "1"}]}]}',
    ],
)
def test_a_damaged_record_is_passed_over(text):
    annotations = {"gpu-rightsizer/undo": text, submissions.RESIZED_ANNOTATION: text}
    assert changes_of(manifests.job("ml0", "train", requests={"cpu": "1"}, annotations=annotations)) == ()


def test_a_fraction_that_is_asked_for_by_annotation_is_a_change_of_size():
    job = manifests.job("ml0", "train", requests={"cpu": "1"})
    job["spec"]["template"].setdefault("metadata", {})["annotations"] = {"gpu-memory": "4422"}
    edits = (
        Edit(container="app", area="requests", key="cpu", before="8", after="1"),
        Edit(container="app", area="limits", key="nvidia.com/gpu", before="1", after=None),
        Edit(container="app", area="annotations", key="gpu-memory", before=None, after="4422"),
    )
    submissions.write_record(job, submissions.ResizeRecord(kind="Job", job="train", edits=edits))
    (change,) = changes_of(job)
    assert change.before.gpu.share is None and change.after.gpu.share.memory_mib == 4422
