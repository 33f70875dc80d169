"""Runs the real helm on the chart."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.servers import binaries

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
CHART = DEPLOY / "helm" / "gpu-rightsizer"
NAME = "gpu-rightsizer"
BY_HAND = {"schedule": "0 0 29 2 *"}  # so that the real controller starts no pass beside a test's own
RULES = yaml.safe_load((CHART / "rules.yaml").read_text())


class HelmError(Exception):
    pass


def helm(*arguments, values=None):
    """Its stdout and stderr. It sees no kubeconfig but one that is passed."""
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            [binaries.binary("helm"), *map(str, arguments), "--values=-"],
            input=json.dumps(values or {}),
            env={"PATH": os.environ["PATH"], "HOME": home},
            capture_output=True,
            text=True,
            timeout=300,
        )
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout, done.stderr


def render(*arguments, release=NAME, **values):
    """The objects. prometheus.url has a default here, which nothing calls."""
    values["prometheus"] = {"url": "https://prometheus.invalid"} | values.get("prometheus", {})
    text, _ = helm("template", release, CHART, "--namespace=tools", *arguments, values=values)
    return [document for document in yaml.safe_load_all(text) if document]


def pick(objects, kind, suffix=""):
    (found,) = (each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, NAME + suffix))
    return found


def template_of(workload):
    return workload["spec"].get("jobTemplate", workload)["spec"]["template"]
