"""Writes deploy/manifests from the chart: `python -m tests.deploy.plain_manifests`."""

import yaml

from tests.deploy.helm import CHART, DEPLOY, NAME, helm

FOLDER = DEPLOY / "manifests"
_HEADER = """\
# {about}
# Written from the Helm chart by `python -m tests.deploy.plain_manifests`. See docs/running-in-a-cluster.md.
"""


def _objects(**values):
    values["prometheus"] = {"url": "https://prometheus.invalid"}
    text, _ = helm("template", NAME, CHART, f"--namespace={NAME}", values=values)
    objects = [document for document in yaml.safe_load_all(text) if document]
    for each in objects:
        each["metadata"].pop("annotations", None)  # they speak to Helm
    return objects


def files():
    """The text of each file, by name."""
    default = _objects()
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAME, "labels": labels}}
    contents = {
        "gpu-rightsizer.yaml": (
            "The CronJob and the dashboard, read-only. Replace the image and https://prometheus.invalid.",
            [namespace, *default],
        )
    }
    for part, about in {"applier": "change workloads", "mig": "change MIG layouts"}.items():
        added = [each for each in _objects(**{part: {"enabled": True}}) if each not in default]
        contents[f"optional/{part}.yaml"] = (f"An account that may {about}.", added)
    return {
        name: _HEADER.format(about=about) + yaml.safe_dump_all(objects, sort_keys=False, width=110)
        for name, (about, objects) in contents.items()
    }


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text(text)
