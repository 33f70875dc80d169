"""Whether a namespace's LimitRanges and quotas would let a workload's new pods be created.

A dry run of the owner does not tell: the API server applies both only when a controller makes a pod.
"""

import copy
from collections.abc import Iterator, Sequence

from collectors.kube.client import KubeClient
from models.kube.kinds import ContainerRef
from models.kube.limit_ranges import LimitRanges
from models.kube.pod_resources import Resources, pod_total, read_amounts
from models.kube.quotas import Quotas
from models.values import Json, dig
from recommender.applying.changes import Change
from recommender.applying.edits import Edit, make
from recommender.applying.objects import Owner, finished
from recommender.applying.session import Refusal, Session

RULE_KINDS = ("LimitRange", "ResourceQuota")

_ALL_STATED = Resources({"cpu": 1, "memory": 1}, {"cpu": 1, "memory": 1})


class Rules:
    """One namespace's, as they are now. None is what this account may not list."""

    def __init__(self, client: KubeClient, namespace: str) -> None:
        self._ranges = client.try_list(f"/api/v1/namespaces/{namespace}/limitranges")
        self._quotas = client.try_list(f"/api/v1/namespaces/{namespace}/resourcequotas")

    @property
    def unread(self) -> list[str]:
        lists = zip(RULE_KINDS, (self._ranges, self._quotas), strict=True)
        return [kind for kind, found in lists if found is None]

    def against(self, slots: Sequence[ContainerRef]) -> Iterator[str]:
        """Why a pod of these containers would be forbidden, however much of the quota were free."""
        ranges = LimitRanges(self._ranges or ())
        counting = (quota for quota in self._quotas or () if in_scope(quota, slots[0].pod))
        quotas = Quotas({**quota, "spec": {"hard": dig(quota, "spec", "hard")}} for quota in counting)
        asked = [ranges.with_defaults(_stated(slot)) for slot in slots]
        for slot, each in zip(slots, asked, strict=True):
            found = (
                *ranges.check_container(slot.name, each),
                *quotas.check_container(slot.name, _ALL_STATED, each),
            )
            yield from (f"{obstacle.text} (container {slot.name})" for obstacle in found)
        inits = [slot.init for slot in slots]
        total = Resources(*(pod_total(zip(side, inits, strict=True)) for side in zip(*asked, strict=True)))
        for obstacle in (*ranges.check_pod(total), *quotas.check_owner(total, total, total)):
            yield obstacle.text

    def against_edits(
        self, session: Session, owner: Owner, edits: Sequence[Edit], pods: Sequence[Json]
    ) -> str | None:
        """Every container counts, edited or not: a rule may be newer than the pods that run."""
        after = copy.deepcopy(owner.document)
        make(owner.kind, after, edits)
        reasons: list[str] = []
        for role in dict.fromkeys(edit.role for edit in edits):
            old, new = (
                [slot for slot in owner.kind.containers(document) if slot.role == role]
                for document in (owner.document, after)
            )
            if not new:
                continue
            injected = _injected(session, owner, new, pods)
            # An operator fills in what such a template leaves out, so only what the edits cause is certain.
            partial = owner.kind.kind == "InferenceService" or new[0].pod_spec_path is None
            doubtful = set(self.against([*old, *injected])) if partial else set()
            reasons += [why for why in self.against([*new, *injected]) if why not in doubtful]
        return "; ".join(dict.fromkeys(reasons)) or None


def refuse_inadmissible(session: Session, change: Change, pods: Sequence[Json]) -> list[str]:
    """Has no override: unlike nodes, a rule does not give way to waiting pods. Notes what was not read."""
    rules = Rules(session.client, change.owner.namespace)
    if why := rules.against_edits(session, change.owner, change.edits, pods):
        raise Refusal(f"Its new pods would be forbidden: {why}.", "Ask an admin to change that rule.")
    for kind in rules.unread:
        if reported := [why for wish in change.wishes for why in wish.obstacles if kind in why]:
            cause = f"The report found that its new pods would be forbidden: {'; '.join(reported)}."
            raise Refusal(cause, "Ask an admin to change that rule, and make a new report.")
    return [f"{kind}s cannot be listed with this account, so they were not checked." for kind in rules.unread]


def in_scope(quota: Json, pod: Json) -> bool:
    """Whether a quota counts a pod that states sizes. It is taken not to under any other scope."""
    spec = pod.get("spec") or {}
    ends, priority = spec.get("activeDeadlineSeconds") is not None, spec.get("priorityClassName")
    plain = {"NotBestEffort": True, "Terminating": ends, "NotTerminating": not ends}

    def matches(rule: Json) -> bool:
        if rule["scopeName"] != "PriorityClass":
            return plain.get(rule["scopeName"], False)
        listed = priority in (rule.get("values") or ())
        outcomes = {"In": listed, "NotIn": not listed, "DoesNotExist": not priority}
        return outcomes.get(rule.get("operator", "Exists"), bool(priority))

    named = [{"scopeName": name} for name in dig(quota, "spec", "scopes") or ()]
    return all(map(matches, (*named, *(dig(quota, "spec", "scopeSelector", "matchExpressions") or ()))))


def _stated(slot: ContainerRef) -> Resources:
    """A limit stands in for a missing request before any default does."""
    limits = read_amounts(slot.resources.get("limits"))
    return Resources(limits | read_amounts(slot.resources.get("requests")), limits)


def _injected(
    session: Session, owner: Owner, template: Sequence[ContainerRef], pods: Sequence[Json]
) -> list[ContainerRef]:
    """The containers that a webhook added to a live pod, and will add to the next."""
    role, names = template[0].role, {slot.name for slot in template}
    alike = [pod for pod in pods if not finished(pod) and (role is None or owner.role_of(pod) == role)]
    return [
        slot for pod in alike[:1] for slot in session.kinds["Pod"].containers(pod) if slot.name not in names
    ]
