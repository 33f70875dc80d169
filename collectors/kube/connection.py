"""Finds the API server and the credentials for it. Nothing is assumed: no configuration, no client."""

import base64
import binascii
import logging
import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import urllib3

from collectors.kube.client import KubeClient
from collectors.text_files import read_text
from models.errors import RightsizerError, UsageError
from models.quantities import MIB

MAX_KUBECONFIG_MIB = 4  # some 600 clusters with embedded certificates

_LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class KubeAccess:
    kubeconfig: str | None = None  # may list several files, as KUBECONFIG does
    context: str | None = None
    server: str | None = None
    token: str | None = field(default=None, repr=False)
    ca_data: str | None = None  # base64 or PEM
    service_account_dir: Path = Path("/var/run/secrets/kubernetes.io/serviceaccount")
    timeout_seconds: float = 60


def connect(access: KubeAccess, environment: Mapping[str, str]) -> KubeClient | None:
    """Tries in order a named kubeconfig or context, a server URL, the pod's account and ~/.kube/config."""
    load: Callable[[KubeAccess, Any], str | None]  # fills in the configuration, and returns the namespace
    if access.kubeconfig or access.context:
        load = _from_kubeconfig
    elif access.server:
        load = _from_url
    elif environment.get("KUBERNETES_SERVICE_HOST") and (access.service_account_dir / "token").exists():
        load = partial(_from_service_account, environment)
    elif os.access(Path("~/.kube/config").expanduser(), os.R_OK):
        load = _from_kubeconfig
    else:
        return None

    from kubernetes.client.api_client import ApiClient
    from kubernetes.client.configuration import Configuration

    configuration = Configuration()
    namespace = load(access, configuration)
    configuration.retries = False  # KubeClient alone decides which calls are safe to repeat
    if not configuration.verify_ssl:
        _LOG.warning("The kubeconfig turns off TLS verification for %s.", configuration.host)
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return KubeClient(ApiClient(configuration), access.timeout_seconds, namespace)


def _from_kubeconfig(access: KubeAccess, configuration: Any) -> str:
    import yaml
    from kubernetes.config import ConfigException, kube_config

    paths = access.kubeconfig or "~/.kube/config"
    named = (Path(path).expanduser() for path in paths.split(os.pathsep) if path)
    if not (files := [file for file in named if os.access(file, os.R_OK)]):
        raise RightsizerError(f"Cannot read the kubeconfig {paths}.", "Check --kubeconfig or KUBECONFIG.")
    fix = "Check it with `kubectl config get-contexts`."
    if large := [file for file in files if file.stat().st_size > MAX_KUBECONFIG_MIB * MIB]:
        raise RightsizerError(
            f"The kubeconfig {large[0]} is over the limit of {MAX_KUBECONFIG_MIB} MiB.", fix
        )
    try:
        merged = kube_config.KubeConfigMerger(paths).config
        loader = kube_config.KubeConfigLoader(merged, active_context=access.context, config_base_path=None)
        loader.load_and_set(configuration)
    except ConfigException as error:
        raise RightsizerError(f"Cannot use the kubeconfig {paths}: {str(error)[:200]}.", fix) from error
    except RecursionError as error:
        raise RightsizerError(f"The kubeconfig {paths} is nested too deeply.", fix) from error
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError, OSError) as error:
        # A parser's message quotes the line, which may hold a token.
        raise RightsizerError(f"{paths} is not a valid kubeconfig.", fix) from error
    return str(loader.current_context["context"].get("namespace") or "default")


def _from_url(access: KubeAccess, configuration: Any) -> None:
    if not (access.server or "").startswith("https://"):
        raise UsageError("KUBE_SERVER is not an https:// address.", "Give the API server's full URL.")
    if not access.token:
        raise UsageError("KUBE_SERVER is set without KUBE_TOKEN.", "Set it to a bearer token.")
    configuration.host = access.server
    configuration.api_key = {"BearerToken": f"Bearer {access.token}"}
    if access.ca_data:
        try:
            pem = access.ca_data if "-----" in access.ca_data else base64.b64decode(access.ca_data).decode()
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        except (binascii.Error, ValueError, TypeError, ssl.SSLError) as error:
            raise UsageError(
                "KUBE_CA_DATA is not a base64-encoded certificate.", "Set it to `base64 -w0 ca.crt`."
            ) from error
        configuration.ca_cert_data = pem


def _from_service_account(
    environment: Mapping[str, str], access: KubeAccess, configuration: Any
) -> str | None:
    from kubernetes.config import ConfigException, incluster_config

    folder = access.service_account_dir
    try:
        loader = incluster_config.InClusterConfigLoader(
            str(folder / "token"), str(folder / "ca.crt"), environ=environment
        )
        loader.load_and_set(configuration)
    except (ConfigException, OSError) as error:
        raise RightsizerError(
            f"Cannot use the pod's service account: {error}", "Check automountServiceAccountToken."
        ) from error
    return read_text(folder / "namespace").strip() if (folder / "namespace").exists() else None
