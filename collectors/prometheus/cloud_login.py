"""Logs in to Amazon's, Google's or Azure's managed Prometheus, through the maker's own library.

Each library is an optional extra, and finds credentials in its usual way: variables, files, the pod's
workload identity or the machine's. None looks for any before the first request.
"""

import os
import re
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

from requests import PreparedRequest

from models.errors import RightsizerError, UsageError

Cloud = Literal["aws", "google", "azure"]

_LIKE_A_TOKEN = re.compile(r"[\w+=~.-]{60,}|(?=[\w+/=]*[0-9])[A-Za-z0-9+/=]{40,}")
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET")


class CloudLogin(ABC):
    """Adds credentials to requests. A subclass imports its library when it is made."""

    maker: ClassVar[str]
    hosts: ClassVar[re.Pattern[str]]  # the service's own
    how_to_log_in: ClassVar[str]
    how_to_grant: ClassVar[str]

    def __init__(self, host: str, region: str | None, timeout_seconds: float) -> None:
        self.secrets: set[str] = set()
        """The tokens sent so far, to keep out of messages."""
        self._lock = threading.Lock()  # so that parallel queries share one login
        self._load(host, region, timeout_seconds)

    def authorise(self, request: PreparedRequest) -> None:
        """Signs the request. Call it last, since a signature covers the URL and the body."""
        try:
            with self._lock:
                self.secrets = self.secrets | {self._add_credentials(request) or ""}
        except Exception as error:  # each library has its own, and lets others through on a damaged file
            raise RightsizerError(
                f"Cannot log in to {self.maker}: {_brief(error)}.", self.how_to_log_in
            ) from None

    @abstractmethod
    def _load(self, host: str, region: str | None, timeout_seconds: float) -> None: ...

    @abstractmethod
    def _add_credentials(self, request: PreparedRequest) -> str | None:
        """Renews them if they are about to expire, and returns the token that it added."""


class _Aws(CloudLogin):
    maker = "AWS"
    hosts = re.compile(
        r"(?:.+\.)?aps-workspaces(?:-fips)?\.(?P<region>[a-z0-9-]+)\.(?:(?:vpce\.)?amazonaws\.com|api\.aws)"
    )
    how_to_log_in = (
        "Set AWS_PROFILE or the AWS_ACCESS_KEY_ID variables, or give the pod's account an IAM role."
    )
    how_to_grant = "Allow aps:QueryMetrics, aps:GetSeries and aps:GetLabels, and check --prometheus-region."

    def _load(self, host: str, region: str | None, timeout_seconds: float) -> None:
        from botocore.config import Config
        from botocore.session import Session

        named = self.hosts.fullmatch(host)
        self._region = region or (named["region"] if named else os.environ.get("AWS_REGION"))
        if not self._region:
            raise UsageError(f"{host} does not name its AWS region.", "Give it with --prometheus-region.")
        self._session = Session()
        self._session.set_default_client_config(
            Config(connect_timeout=timeout_seconds, read_timeout=timeout_seconds)
        )

    def _add_credentials(self, request: PreparedRequest) -> str | None:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import NoCredentialsError

        if (credentials := self._session.get_credentials()) is None:
            raise NoCredentialsError
        frozen = credentials.get_frozen_credentials()
        # requests writes a space as +, and botocore signs the query as it stands. SigV4 wants %20.
        base, mark, query = (request.url or "").partition("?")
        request.url = base + mark + query.replace("+", "%20")
        body = request.body.encode() if isinstance(request.body, str) else request.body
        signed = AWSRequest(request.method, request.url, data=body)
        SigV4Auth(frozen, "aps", self._region).add_auth(signed)
        request.headers.update(signed.headers.items())
        return str(frozen.token or "")


class _Google(CloudLogin):
    maker = "Google Cloud"
    hosts = re.compile(r"monitoring\.googleapis\.com")
    how_to_log_in = (
        "Use Workload Identity, GOOGLE_APPLICATION_CREDENTIALS or `gcloud auth application-default login`."
    )
    how_to_grant = "Give the account roles/monitoring.viewer in the project that the URL names."

    def _load(self, host: str, region: str | None, timeout_seconds: float) -> None:
        from google.auth.transport.requests import Request

        class TimedRequest(Request):
            def __call__(self, *arguments: Any, **options: Any) -> Any:
                options.setdefault("timeout", timeout_seconds)
                return super().__call__(*arguments, **options)  # type: ignore[no-untyped-call]

        self._http = TimedRequest()
        self._credentials: Any = None

    def _add_credentials(self, request: PreparedRequest) -> str | None:
        import google.auth

        if self._credentials is None:
            scope = "https://www.googleapis.com/auth/monitoring.read"
            self._credentials, _ = google.auth.default([scope], self._http)
        if not self._credentials.valid:  # not before_request(), which may also call Google's IAM service
            self._credentials.refresh(self._http)
        self._credentials.apply(request.headers)
        return str(self._credentials.token)


class _Azure(CloudLogin):
    maker = "Azure"
    hosts = re.compile(r".+\.prometheus\.monitor\.azure\.com")
    how_to_log_in = (
        "Use a workload identity, `az login`, or AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
    )
    how_to_grant = "Give the identity the Monitoring Data Reader role on the workspace."
    _RENEW_SECONDS = 300  # before it expires

    def _load(self, host: str, region: str | None, timeout_seconds: float) -> None:
        from azure.identity import DefaultAzureCredential

        try:
            # Without instance discovery it asks only the authority that it is given, and no other about that.
            self._credential = DefaultAzureCredential(
                disable_instance_discovery=True,
                connection_timeout=timeout_seconds,
                read_timeout=timeout_seconds,
                retry_total=2,
            )
        except (ValueError, OSError) as error:
            raise UsageError(
                f"The AZURE_ variables are not usable: {_brief(error)}.", self.how_to_log_in
            ) from None
        self._token, self._expires_at = "", 0

    def _add_credentials(self, request: PreparedRequest) -> str | None:
        if (
            time.time() > self._expires_at - self._RENEW_SECONDS
        ):  # with `az login`, each call starts a process
            self._token, self._expires_at = self._credential.get_token(
                "https://prometheus.monitor.azure.com/.default"
            )
        request.headers["Authorization"] = f"Bearer {self._token}"
        return self._token


_LOGINS: dict[Cloud, type[CloudLogin]] = {"aws": _Aws, "google": _Google, "azure": _Azure}


def cloud_login(cloud: Cloud, url: str, region: str | None, timeout_seconds: float) -> CloudLogin:
    parts = urlsplit(url)
    if parts.scheme != "https":
        raise UsageError("Cloud credentials are sent only over TLS.", "Give --prometheus-url as https://...")
    try:
        return _LOGINS[cloud](parts.hostname or "", region, timeout_seconds)
    except ImportError as error:
        raise RightsizerError(
            f"--prometheus-auth {cloud} needs the optional extra `{cloud}`, which is not installed.",
            f"Install gpu-rightsizer[{cloud}]: `pip install '.[{cloud}]'` in its source, "
            f"or build the image with `--build-arg EXTRAS={cloud}`.",
        ) from error


def cloud_of(url: str) -> Cloud | None:
    """Tells whose managed service an address is. That serves only for advice: a login is never assumed."""
    host = urlsplit(url).hostname or ""
    return next((cloud for cloud, login in _LOGINS.items() if login.hosts.fullmatch(host)), None)


def _brief(error: Exception) -> str:
    """Returns a library's reason on one short line, without anything that may be a secret."""
    text = error.args[0] if error.args and isinstance(error.args[0], str) else str(error)
    for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
        text = text.replace(secret, "[hidden]")
    return " ".join(_LIKE_A_TOKEN.sub("[hidden]", text).split())[:500].rstrip(".") or type(error).__name__
