"""The proxy demands, confines and fails as it is told."""

import pytest
import requests

from tests.scenarios.telemetry import Gpu, Telemetry
from tests.servers import processes, proxies, tenancy


def ask(proxy, query="1", method="GET", params=None, timeout=60, **options):
    params = {"query": query} | (params or {})
    with processes.direct_session() as session:
        return session.request(method, f"{proxy.url}/api/v1/query", params, timeout=timeout, **options)


def test_credentials_and_certificates_are_demanded(prometheus, start_proxy):
    proxy = start_proxy(prometheus.url, client_certificate=True, basic=("u", "p"), prefix="/prom")
    tls = {"verify": str(proxy.ca_file), "cert": tuple(map(str, proxy.client))}
    assert ask(proxy, auth=("u", "p"), **tls).json()["data"]["result"][1] == "1"
    assert ask(proxy, auth=("u", "wrong"), **tls).status_code == 401
    for lacking in tls:
        with pytest.raises(requests.ConnectionError):
            ask(proxy, auth=("u", "p"), **{key: value for key, value in tls.items() if key != lacking})
    assert [request.query for request in proxy.requests] == ["1", "1"]


def test_faults_come_in_turn(prometheus, start_proxy):
    faults = [proxies.status(503), proxies.LOGIN_PAGE, proxies.DISCONNECT]
    proxy = start_proxy(prometheus.url, faults=faults, warnings=["partial"], max_url_length=100)
    assert ask(proxy).status_code == 503
    assert ask(proxy).headers["Content-Type"] == "text/html"
    with pytest.raises(requests.ConnectionError):
        ask(proxy)
    assert ask(proxy).json()["warnings"] == ["partial"]
    assert ask(proxy, "1" * 100).status_code == 414
    proxy.faults = lambda request: proxies.HANG
    with pytest.raises(requests.Timeout):
        ask(proxy, timeout=0.2)


def test_the_tenancy_port_hides_the_exporters_series(prometheus, start_proxy, namespace):
    telemetry = Telemetry(hours=1).pod(namespace, "p", gpus=[Gpu()]).pod(f"{namespace}-other", "q")
    prometheus.write(telemetry)
    proxy = start_proxy(prometheus.url, tenancy={namespace})
    mine = {"namespace": namespace, "time": telemetry.end}
    (only,) = ask(proxy, "max by (pod) (kube_pod_info)", params=mine).json()["data"]["result"]
    assert only["metric"] == {"pod": "p"}
    hidden = ask(proxy, f'DCGM_FI_DEV_FB_USED{{exported_namespace="{namespace}"}}', params=mine)
    assert hidden.json()["data"]["result"] == []
    assert ask(proxy).status_code == 400
    assert ask(proxy, 'up{namespace="other"}', params=mine).status_code == 400
    assert ask(proxy, method="POST", params=mine).status_code == 403
    assert ask(proxy, params={"namespace": "other"}).status_code == 403


@pytest.mark.parametrize(
    "promql",
    [
        "max_over_time(rate(a@[5m] offset 1h)[15m:5m]) > bool 1e3",
        'sum by (pod) (a@) * on (pod) group_left (node) label_replace(b:c@, "x", "{y}", "z", "(.*)")',
        "a@ or order@ unless on () max(b@) without (job)",
    ],
)
def test_every_selector_is_confined_and_nothing_else(promql):
    assert tenancy.enforce(promql.replace("@", ""), "ml0") == promql.replace("@", '{namespace="ml0",}')
