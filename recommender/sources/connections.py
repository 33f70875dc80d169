"""Turns settings into clients."""

import os
import re
from typing import TYPE_CHECKING

from pydantic import SecretStr

from collectors.kube.client import KubeClient
from collectors.kube.connection import KubeAccess, connect
from models.errors import RightsizerError, UsageError
from recommender.settings import Settings

if TYPE_CHECKING:
    from collectors.prometheus.client import Prometheus


def open_sources(settings: Settings) -> tuple["Prometheus | None", KubeClient | None]:
    """Refuses settings that name neither server, nor a store."""
    prometheus, kube = open_prometheus(settings), open_kube(settings)
    if not (prometheus or kube or settings.store):
        raise UsageError(
            "There is nothing to read: no Prometheus and no Kubernetes API server is configured.",
            "Give --prometheus-url, or set PROMETHEUS_URL. To try it without a cluster, use --demo.",
        )
    return prometheus, kube


def open_kube(settings: Settings) -> KubeClient | None:
    """Connects to the API server, or gives None if none is configured or the user asked to do without."""
    if settings.prometheus_only:
        return None
    access = KubeAccess(
        kubeconfig=settings.kubeconfig,
        context=settings.context,
        server=settings.kube_server,
        token=_reveal(settings.kube_token),
        ca_data=settings.kube_ca_data,
        service_account_dir=settings.service_account_dir or KubeAccess.service_account_dir,
        timeout_seconds=settings.timeout,
    )
    return connect(access, os.environ)


def require_kube(settings: Settings) -> KubeClient:
    client = open_kube(settings)
    if client is None:
        raise RightsizerError(
            "No Kubernetes API server is configured.",
            "Pass --kubeconfig, or set KUBE_SERVER, KUBE_TOKEN and KUBE_CA_DATA.",
        )
    return client


def named_namespaces(settings: Settings, kube: KubeClient | None) -> tuple[str, ...]:
    """Returns the namespaces that were given, or else the context's. An empty result means all."""
    if settings.all_namespaces:
        return ()
    named = settings.namespaces or ((kube.namespace,) if kube and kube.namespace else ())
    if not named:
        raise UsageError("No namespace is given.", "Add --namespace NAME, or -A for every namespace.")
    for name in named:
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise UsageError(
                f"{name[:80]!r} is not a namespace name.",
                "A name has lower-case letters, digits and hyphens.",
            )
    return named


def open_prometheus(settings: Settings) -> "Prometheus | None":
    if not settings.prometheus_url:
        return None
    from collectors.prometheus.client import Prometheus
    from collectors.prometheus.transport import PrometheusAccess

    access = PrometheusAccess(
        url=settings.prometheus_url,
        token=_reveal(settings.prometheus_token),
        token_file=settings.prometheus_token_file,
        username=settings.prometheus_username,
        password=_reveal(settings.prometheus_password),
        headers=settings.prometheus_headers,
        ca_file=settings.prometheus_ca_file,
        cert_file=settings.prometheus_cert_file,
        key_file=settings.prometheus_key_file,
        cloud=settings.prometheus_auth,
        region=settings.prometheus_region,
        timeout_seconds=settings.timeout,
    )
    return Prometheus(access, settings.cluster_label, settings.concurrency, settings.max_query_points)


def _reveal(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None
