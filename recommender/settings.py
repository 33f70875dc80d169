"""Every setting, declared once. Flags, variables and the TOML file's keys are all derived from here."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from models.automation import Acceptable, Automation, listed
from models.devices.catalog import GpuModel
from models.durations import parse_duration
from models.kube.hubs import JupyterHub
from models.kube.kinds import Kind
from models.runtimes.catalog import Runtime
from models.usage.latency import LatencyLimit


def _seconds(text: object) -> object:
    return parse_duration(text) if str(text)[-1:].isalpha() else text


def _time(text: object) -> datetime:
    try:
        moment = text if isinstance(text, datetime) else datetime.fromisoformat(str(text).strip().upper())
    except ValueError:
        raise ValueError("give an RFC 3339 time, such as 2026-12-01T00:00:00Z") from None
    if not 1980 <= moment.year < 2200:
        raise ValueError("give a time between 1980 and 2200")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _share(text: object) -> float:
    try:
        number = float(str(text).strip().removesuffix("%"))
    except ValueError:
        raise ValueError("give a percentage, such as 10%") from None
    return number / 100 if "%" in str(text) or number >= 1 else number


def _shard(text: object) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", str(text).strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("give I/N, with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])


def _comma_separated(value: object) -> object:
    items = listed(value)
    if not isinstance(items, list | tuple):
        return value
    return list(dict.fromkeys(name.strip() for item in items for name in str(item).split(",")))


def _comma_joined(value: object) -> object:
    names = _comma_separated(value)
    return ",".join(filter(None, names)) if isinstance(names, list) else value


def _token(secret: SecretStr) -> SecretStr:
    token = secret.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError("a token is one word of printable ASCII")
    return SecretStr(token)


def _setting(group: str, about: str, default: Any = None, **options: Any) -> Any:
    """Declares a setting, whose `flags`, `variable`, `metavar` and `repeats` are derived unless given.

    Any other option is pydantic's, such as `ge`.
    """
    limits = {name: options.pop(name) for name in ("ge", "gt", "le", "repr") if name in options}
    return Field(default, description=about, json_schema_extra={"group": group, **options}, **limits)


def _secret(group: str, about: str, variable: str) -> Any:
    return _setting(group, about, flags=[], variable=variable)


@dataclass(frozen=True)
class Metavar:
    """What the help calls a value of the type that this annotates."""

    name: str


Duration = Annotated[float, BeforeValidator(parse_duration), Metavar("DURATION")]
Names = Annotated[tuple[str, ...], BeforeValidator(_comma_separated)]
Texts = Annotated[tuple[str, ...], BeforeValidator(listed)]
Token = Annotated[SecretStr, AfterValidator(_token)]


class NotifyRoute(BaseModel):
    """Where the messages for some namespaces and owners go. The patterns take `*` and `?`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    namespaces: Texts = ("*",)
    owners: Texts = ("*",)
    url: SecretStr | None = None
    url_variable: str | None = None


class Settings(BaseModel):
    """The names are the TOML keys. Durations are held in seconds."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    namespaces: Names = _setting(
        "scope",
        "namespace; repeat for more (default: the context's, or all in a saved report)",
        (),
        flags=["-n", "--namespace"],
        metavar="NS",
    )
    all_namespaces: bool = _setting("scope", "every namespace", False, flags=["-A", "--all-namespaces"])

    term: Literal["short", "medium", "long"] | None = _setting("window", "1, 7 or 15 days (default: long)")
    window: Duration | None = _setting("window", "any duration, such as 90d")
    end: Annotated[datetime, BeforeValidator(_time)] | None = _setting(
        "window", "RFC 3339 (default: now; with --from, the last sample)", metavar="TIME"
    )

    demo: bool = _setting("source", "use a built-in synthetic cluster", False)
    files: Annotated[tuple[Path, ...], BeforeValidator(listed)] = _setting(
        "source", "read usage from a file; repeat for more", (), flags=["--from"], metavar="FILE"
    )
    columns: str | None = _setting(
        "source", "name a file's fields in order, if it has no header or a script's own names"
    )
    gpu_model: str | None = _setting("source", "the card, for a file that does not name it")
    target_gpu: str | None = _setting("source", "with --from: size for this card instead", metavar="CARD")
    min_history: Duration | None = _setting(
        "source", "with --from: advise from this much history (default: 1h)"
    )
    date_order: Literal["dmy", "mdy"] | None = _setting("source", "how a file means 01/02/2026")
    decimal: Literal["point", "comma"] | None = _setting("source", "how a file means 1,234")
    prometheus_only: bool = _setting("prometheus", "do not contact the Kubernetes API server", False)

    prometheus_url: str | None = _setting(
        "prometheus", "its address, with any path prefix", variable="PROMETHEUS_URL", metavar="URL"
    )
    prometheus_token: Token | None = _secret("prometheus", "bearer token", "PROMETHEUS_TOKEN")
    prometheus_token_file: Path | None = _setting("prometheus", "bearer token, reread for each request")
    prometheus_username: str | None = _setting("prometheus", "for basic auth", metavar="NAME")
    prometheus_password: SecretStr | None = _secret("prometheus", "for basic auth", "PROMETHEUS_PASSWORD")
    prometheus_auth: Literal["aws", "google", "azure"] | None = _setting(
        "prometheus", "log in to that cloud's managed service; needs the extra of the same name"
    )
    prometheus_region: str | None = _setting("prometheus", "for aws (default: the URL's)", metavar="NAME")
    prometheus_headers: Texts = _setting(
        "prometheus",
        "extra header, such as 'X-Scope-OrgID: team'; repeat for more",
        (),
        flags=["--prometheus-header"],
        metavar="HEADER",
        repr=False,
    )
    prometheus_ca_file: Path | None = _setting("prometheus", "private CA")
    prometheus_cert_file: Path | None = _setting("prometheus", "client certificate")
    prometheus_key_file: Path | None = _setting("prometheus", "its key")
    cluster_label: str | None = _setting(
        "prometheus", "picks one cluster out of a shared store", metavar="NAME=VALUE"
    )
    concurrency: int = _setting("prometheus", "queries at a time (default: 2)", 2, ge=1, le=32)
    max_query_points: int = _setting(
        "prometheus", "series times steps in one reply (default: 300000)", 300_000, ge=100
    )

    kubeconfig: str | None = _setting(
        "kubernetes",
        "else KUBE_SERVER with KUBE_TOKEN and KUBE_CA_DATA, else the in-cluster account, else ~/.kube/config",
        variable="KUBECONFIG",
        metavar="FILE",
    )
    context: str | None = _setting("kubernetes", "the kubeconfig's context", metavar="NAME")
    kube_server: str | None = _secret("kubernetes", "the API server's URL", "KUBE_SERVER")
    kube_token: Token | None = _secret("kubernetes", "its bearer token", "KUBE_TOKEN")
    kube_ca_data: str | None = _secret("kubernetes", "its CA, in base64", "KUBE_CA_DATA")
    service_account_dir: Path | None = _setting(
        "kubernetes", "where a pod's own service account is mounted", flags=[]
    )
    timeout: Annotated[float, BeforeValidator(_seconds)] = _setting(
        "kubernetes", "for each call to a server (default: 60)", 60, metavar="SECONDS", gt=0, le=3600
    )

    policy: Literal["default", "kruize"] = _setting("sizing", "kruize: its rules, for comparison", "default")
    max_slowdown: Annotated[float, BeforeValidator(_share)] = _setting(
        "sizing", "for the performance model (default: 10%)", 0.10, metavar="PERCENT", ge=0
    )
    group_by_label: Annotated[str | None, BeforeValidator(_comma_joined)] = _setting(
        "sizing", "pool runs by this label; repeat for more", metavar="LABEL", repeats=True
    )
    sharing: Literal["kai", "runai", "hami"] | None = _setting(
        "sizing", "advise fractions for this scheduler"
    )
    mig_strategy: Literal["single", "mixed"] | None = _setting("sizing", "for when nodes cannot be read")
    prices: Path | None = _setting("sizing", "your price file")

    model: Literal["cost", "performance"] = _setting(
        "model", "whose sizes to use (default: performance)", "performance"
    )
    accept: Annotated[tuple[Literal[Acceptable, "stop-idle"], ...], BeforeValidator(_comma_separated)] = (
        _setting(
            "accept",
            "take these alternatives as changes: lower-reservation, fewer-gpus, scale-to-zero, share, "
            "share-unenforced, share-across-namespaces; with `plan` also stop-idle",
            (),
            metavar="TYPE,...",
        )
    )

    store: Path | None = _setting("store", "keeps history and reports", metavar="DIR")
    retention: Duration = _setting(
        "history", "how long the store keeps things (default: 400d)", 400 * 86400.0
    )
    shard: Annotated[tuple[int, int], BeforeValidator(_shard)] | None = _setting(
        "history", "take one share of the namespaces; I counts from 0", metavar="I/N"
    )
    shard_run: str | None = _setting(
        "history", "a name that the shards of one run share, such as their Job's", metavar="NAME"
    )
    same_cluster: bool = _setting("history", "the store's cluster is this one, at a new address", False)

    owner_keys: Names = _setting(
        "sizing",
        "an annotation or label that names the owner; repeat for more",
        (),
        flags=["--owner-key"],
        metavar="KEY",
    )
    notify_url: SecretStr | None = _secret("notify", "an Apprise URL", "GPU_RIGHTSIZER_NOTIFY_URL")
    notify_email_domains: Names = _setting(
        "notify",
        "e-mail goes to an owner whose address is in this domain; repeat for more",
        (),
        flags=["--email-domain"],
        metavar="DOMAIN",
    )
    notify_repeat_after: Duration = _setting(
        "notify",
        "how long before the same thing is said again (default: 7d)",
        7 * 86400.0,
        flags=["--repeat-after"],
    )

    output: Literal["table", "json", "yaml", "csv", "markdown", "html", "summary"] = _setting(
        "output", "each command has its own formats (default: table)", "table", flags=["-o", "--output"]
    )
    quiet: bool = _setting("general", "no progress on stderr", False, flags=["-q", "--quiet"])

    # Tables that only the TOML file can hold.
    cost: dict[str, float] = Field(default_factory=dict)
    performance: dict[str, float] = Field(default_factory=dict)
    gpus: tuple[GpuModel, ...] = ()
    kinds: tuple[Kind, ...] = ()
    runtimes: tuple[Runtime, ...] = ()
    notify_routes: tuple[NotifyRoute, ...] = ()
    automation: Automation = Field(default_factory=Automation)
    jupyterhubs: tuple[JupyterHub, ...] = ()
    latency_limits: tuple[LatencyLimit, ...] = ()
