"""Writes down whose each container was, while the API server and kube-state-metrics still know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from collectors.attribution.cluster_view import ClusterView, metric_labels
from collectors.attribution.owners import Owners, owners_by_siblings, role_of
from collectors.prometheus.kube_state import ContainerFacts, Facts
from collectors.prometheus.namespace import Measurements
from collectors.prometheus.queries import SeriesKey
from models.findings import Finding, FindingCode
from models.kube.fingerprints import Fingerprint, fingerprint_of, spec_digests
from models.kube.kinds import ContainerRef, Ref, split_kind_id
from models.kube.objects import container_status, last_termination
from models.kube.whole_spec import as_submitted, settings_of
from models.usage.buckets import BUCKET_SECONDS
from models.usage.history import History, PodRecord, Track
from models.values import dig

_FIXED_TEMPLATES = ("Pod", "ReplicaSet", "Job")  # these say what a pod was, not what the next will be

_Specs = Callable[[Ref], dict[str, str] | None]


def history_of(measured: Measurements, view: ClusterView) -> History:
    tracks = tuple(_with_container(track, view) for track in measured.tracks)
    held = sorted({(track.pod, track.container) for track in tracks if not track.is_of_waiting})
    findings = (
        Finding(
            code=FindingCode.PARTIAL_DATA,
            message=f"Prometheus warned that its answer may be partial: {warning}. Peaks may be missing; "
            "rerun when the server is well.",
        )
        for warning in measured.warnings[:3]
    )
    return History(
        tracks=tracks,
        records=tuple(records_of(held, view, measured.facts, tracks)),
        findings=(*findings, *measured.findings),
        queries=measured.queries,
        complete=not measured.warnings,
    )


def records_of(
    containers: Sequence[tuple[str, str]], view: ClusterView, facts: Facts, tracks: Sequence[Track] = ()
) -> list[PodRecord]:
    guessed = owners_by_siblings(pod for pod, _ in containers)
    owners = Owners(view.kinds, view.inventory, facts.owners, guessed)
    newest_first = sorted(tracks, key=lambda track: -track.usage.first_bucket)
    seen = {
        track.pod: track.usage.first_bucket * BUCKET_SECONDS for track in newest_first if track.usage.length
    }
    whole_spec = cache(partial(_whole_spec, view=view))
    return [_record(pod, name, view, facts, owners, seen.get(pod), whole_spec) for pod, name in containers]


def _with_container(track: Track, view: ClusterView) -> Track:
    """Gives a GPU's series that names none of its pod's containers to the container that holds a GPU."""
    containers = view.containers(("Pod", track.pod)) if track.device or not track.container else []
    holders = [container.name for container in containers if container.size().gpu]
    known = any(container.name == track.container for container in containers)
    return replace(track, container=holders[0]) if holders and not known else track


def _record(
    pod: str,
    container: str,
    view: ClusterView,
    facts: Facts,
    owners: Owners,
    seen: float | None,
    whole_spec: _Specs,
) -> PodRecord:
    ref: Ref = ("Pod", pod)
    labels = facts.labels.get(ref, {}) | view.labels(ref)
    chain = owners.chain(ref, labels, seen)
    top, kind = chain[-1], view.kinds.get(chain[-1][0])
    specs = (view.container(link, container) for link in chain[:2] if link[0] in _FIXED_TEMPLATES)
    if spec := next(filter(None, specs), None):
        labels = metric_labels(spec.pod) | labels
    kind_name, api_group = split_kind_id(top[0])
    job = next((link[1] for link in chain if link[0] == "Job"), None)
    remembered = facts.containers.get(SeriesKey(pod, container), ContainerFacts())
    document = view.inventory.objects.get(ref)
    status = container_status(document, container)
    role = _role(chain, container, labels, view)
    return PodRecord(
        pod=pod,
        container=container,
        kind=kind_name,
        api_group=api_group,
        name=top[1],
        role=role,
        run=top[1] if kind and kind.is_one_run else job or (pod if kind and kind.runs_as else None),
        labels=facts.labels.get(top, {}) | view.labels(top) | labels,
        node=dig(document, "spec", "nodeName") or facts.nodes.get(pod),
        image=str(spec.spec.get("image") or "") if spec else remembered.image,
        fingerprint=_fingerprint(top, view.container(top, container, role), spec, view, whole_spec(top)),
        size=spec.size() if spec and (document or not remembered.size) else remembered.size,
        init=spec.init if spec else remembered.init,
        restarts=max(status.get("restartCount", 0), remembered.restarts),
        exit_code=last_termination(status).get("exitCode", remembered.exit_code),
        waiting_reason=dig(status, "state", "waiting", "reason") if status else remembered.waiting_reason,
        failed=remembered.failed,
        confirmed=document is not None,
    )


def _fingerprint(
    owner: Ref,
    template: ContainerRef | None,
    in_pod: ContainerRef | None,
    view: ClusterView,
    whole_spec: dict[str, str] | None,
) -> Fingerprint | None:
    """Fingerprints a run by its owner, since operators add arguments and variables to its pods."""
    is_one_run = (kind := view.kinds.get(owner[0])) and kind.is_one_run
    if template and whole_spec is not None:
        return fingerprint_of(template, view.inventory.objects[owner] if is_one_run else None, whole_spec)
    return fingerprint_of(in_pod) if in_pod and not is_one_run else None


def _whole_spec(owner: Ref, view: ClusterView) -> dict[str, str] | None:
    """Digests the spec of an owner that may be submitted again: a run, a notebook or a bare pod."""
    kind, document = view.kinds.get(owner[0]), view.inventory.objects.get(owner)
    if kind is None or document is None:
        return None
    again = kind.is_one_run or kind.pooled or kind.lifecycle == "interactive" or kind.kind == "Pod"
    return spec_digests(settings_of(as_submitted(document))) if again else None


def _role(chain: Sequence[Ref], container: str, labels: Mapping[str, str], view: ClusterView) -> str | None:
    """Finds a pod's role. In a wrapper it is the role in the wrapped object, or else that object's name."""
    roles = {found.role for found in view.containers(chain[-1]) if found.role and found.name == container}
    top = view.kinds.get(chain[-1][0])
    wrapped = top is not None and top.wraps and len(chain) > 1
    kind, name = chain[-2 if wrapped else -1]
    if wrapped and name in roles:
        return name
    return role_of(view.kinds.get(kind), name, chain[0][1], labels, roles) or (name if wrapped else None)
