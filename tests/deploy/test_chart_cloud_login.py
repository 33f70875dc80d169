"""What the chart renders for a managed Prometheus, and the login proxy's version."""

import pytest
import yaml

from tests.deploy.helm import CHART, HelmError, render, template_of

IDENTITY = {"azure.workload.identity/client-id": "made-up"}
APPLIER = {"enabled": True, "schedule": "@daily"}


def test_only_what_reads_prometheus_gets_the_cloud_identity():
    prometheus = {"url": "https://p.invalid", "auth": "azure", "serviceAccountAnnotations": IDENTITY}
    objects = render(
        prometheus=prometheus, applier=APPLIER, mig={"enabled": True}, extras={"schedule": "@daily"}
    )
    accounts = {
        item["metadata"]["name"]: item["metadata"].get("annotations")
        for item in objects
        if item["kind"] == "ServiceAccount"
    }
    pods = [template_of(item) for item in objects if item["kind"] in ("CronJob", "Deployment")]
    logs_in = ["--prometheus-auth=azure" in str(pod) for pod in pods]
    assert sorted(logs_in) == [False, True, True, True]
    assert [pod["metadata"]["labels"].get("azure.workload.identity/use") == "true" for pod in pods] == logs_in
    assert [accounts[pod["spec"]["serviceAccountName"]] == IDENTITY for pod in pods] == logs_in
    assert list(accounts.values()).count(IDENTITY) == 3  # the applier's own too, for runs by hand


def test_aws_takes_a_region_and_no_token_of_openshifts():
    prometheus = {"url": "https://p.invalid", "auth": "aws", "region": "eu-west-1"}
    text = str(render(prometheus=prometheus, openshift={"monitoring": "cluster"}))
    assert "--prometheus-region=eu-west-1" in text
    assert ("--prometheus-token-file" in text, "azure" in text) == (False, False)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"auth": "gcp"}, "auth"),
        ({"auth": "aws", "tokenFile": "/t"}, "only one of"),
        ({"auth": "google", "url": "http://p.invalid"}, "only over TLS"),
    ],
)
def test_a_login_that_cannot_work_is_refused(values, message):
    with pytest.raises(HelmError, match=message):
        render(prometheus={"url": "https://p.invalid"} | values)


def test_the_login_proxy_is_past_the_releases_with_known_bypasses():
    image = yaml.safe_load((CHART / "values.yaml").read_text())["dashboard"]["loginProxy"]["image"]
    assert tuple(map(int, image.rpartition(":v")[2].split("."))) >= (7, 15, 3)
