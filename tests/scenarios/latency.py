"""The series in which servers count their requests. Every request takes `seconds`, which is a signal."""

import numpy as np

from tests.scenarios.signals import sample

_VLLM = (0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0)
_KNATIVE_MS = (5, 10, 20, 40, 60, 80, 100, 150, 200, 250, 300, 350, 400, 450, 500, 600, 700, 800, 900, 1000)
_KNATIVE = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
SERVERS = ("vllm", "triton", "knative", "knative-otel", "knative-pushed")


def record_requests(telemetry, server, namespace, pod, seconds, per_second=1.0, labels=None, **span):
    """Adds the counters of one pod, whose container `app` has the GPU. `span` is `start` and `stop`."""
    scraped = {"namespace": namespace, "pod": pod, "container": "app"}
    proxy = scraped | {"container": "queue-proxy"}
    otel = {"k8s_namespace_name": namespace, "k8s_pod_name": pod, "kn_revision_name": "r-00001"}
    otel |= {"container_name": "queue-proxy", "http_response_status_code": "200"}
    census = {"namespace_name": namespace, "pod_name": pod, "container_name": "queue-proxy"}
    name, own, unit, bounds = {
        "vllm": ("vllm:e2e_request_latency_seconds", scraped | {"model_name": "m", "engine": "0"}, 1, _VLLM),
        "triton": ("", scraped | {"model": "m", "version": "1"}, 1e6, ()),
        "knative": (
            "revision_request_latencies",
            proxy | census | {"response_code": "200"},
            1e3,
            _KNATIVE_MS,
        ),
        "knative-otel": ("kn_serving_invocation_duration_seconds", proxy | otel, 1, _KNATIVE),
        "knative-pushed": ("kn_serving_invocation_duration_seconds", otel, 1, _KNATIVE),
    }[server]

    def counter(metric, each, **more):
        def values(times):
            return np.cumsum(each(sample(seconds, times) * unit) * sample(per_second, times) * telemetry.step)

        telemetry.raw(metric, own | (labels or {}) | more, values, **span)

    counter(f"{name}_count" if name else "nv_inference_request_success", np.ones_like)
    counter(f"{name}_sum" if name else "nv_inference_request_duration_us", np.asarray)
    for bound in (*bounds, np.inf) if name else ():
        counter(
            f"{name}_bucket", lambda took, bound=bound: took <= bound, le=str(bound).replace("inf", "+Inf")
        )
