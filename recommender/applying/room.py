"""Where a pod could run now: a cautious sketch of the scheduler, asked before any pod is stopped."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from datetime import UTC, datetime
from decimal import Decimal

from collectors.kube.client import KubeClient
from collectors.kube.nodes import UNFINISHED_PODS, read_node
from models.kube.nodes import HOSTNAME, REQUIRED, Node, selects
from models.kube.placement import Placement
from models.quantities import parse_quantity
from models.sizes import WHOLE_GPU, is_gpu_resource
from models.values import Json, dig
from recommender.applying.objects import condition, finished, is_terminating, labels_of
from recommender.applying.session import Session, polls

Amounts = defaultdict[str, Decimal]

_OVERDUE_SECONDS = 10


def demand(pod: Json, section: str = "requests") -> Amounts:
    """A pod's requests or limits as the scheduler and quotas count them."""
    running: Amounts = defaultdict(Decimal)
    starting: Amounts = defaultdict(Decimal)
    spec = pod.get("spec") or {}
    inits = spec.get("initContainers") or []
    for index, container in enumerate([*inits, *(spec.get("containers") or ())]):
        resources = container.get("resources") or {}
        for name, text in {**(resources.get("limits") or {}), **(resources.get(section) or {})}.items():
            if index < len(inits) and container.get("restartPolicy") != "Always":
                starting[name] = max(starting[name], running[name] + parse_quantity(text))
            else:
                running[name] += parse_quantity(text)
    for name, amount in starting.items():
        running[name] = max(running[name], amount)
    for name, text in (spec.get("overhead") or {}).items():
        running[name] += parse_quantity(text)
    return running


def gpus_of(pod: Json) -> dict[str, int]:
    return {name: int(amount) for name, amount in demand(pod).items() if amount and is_gpu_resource(name)}


def placement_of(pod: Json) -> Placement:
    spec = pod.get("spec") or {}
    return Placement(
        node_selector=spec.get("nodeSelector") or {},
        affinity=spec.get("affinity") or {},
        tolerations=spec.get("tolerations") or (),
    )


def node_of(pod: Json) -> str:
    return str(dig(pod, "spec", "nodeName") or "")


class Room:
    """Nodes and their pods. `add`, `remove` and `place` change only this sketch."""

    def __init__(self, nodes: Iterable[Json], pods: Iterable[Json]) -> None:
        self.nodes: dict[str, Node] = {}
        self._free: dict[str, Amounts] = {}
        self._closed: set[str] = set()
        self._pods: dict[str, tuple[Json, str]] = {}  # by uid, with the node that holds it
        for raw in nodes:
            node = read_node(raw)
            self.nodes[node.name] = node
            offered = dig(raw, "status", "allocatable") or {}
            self._free[node.name] = defaultdict(Decimal, {k: parse_quantity(v) for k, v in offered.items()})
            if node.unschedulable or condition(raw, "Ready").get("status", "True") != "True":
                self._closed.add(node.name)
        live = [pod for pod in pods if not finished(pod)]
        for pod in live:
            if node_of(pod) in self.nodes:
                self._add(pod, node_of(pod))
        # Pods that already wait for a GPU take whatever they can before any that we cause.
        for pod in live:
            if not (node_of(pod) or is_terminating(pod) or dig(pod, "spec", "schedulingGates")) and gpus_of(
                pod
            ):
                self._add(pod, next(self.candidates(pod), ""))

    def copy(self, closed: Iterable[str] = ()) -> "Room":
        """A sketch to try things on, in which the `closed` nodes take no pods."""
        other = copy.copy(self)
        other._free = {name: free.copy() for name, free in self._free.items()}
        other._pods, other._closed = dict(self._pods), self._closed | set(closed)
        return other

    def pods_on(self, name: str) -> list[Json]:
        return [pod for pod, _ in self._pods.values() if node_of(pod) == name]

    @property
    def departing(self) -> list[Json]:
        """Pods that are stopping, and whose GPUs will soon be free."""
        return [pod for pod, _ in self._pods.values() if is_terminating(pod) and gpus_of(pod)]

    def profile_held(self, pod: Json) -> str | None:
        """The slice that `nvidia.com/gpu` means for a pod where it runs now."""
        node = self.nodes.get(node_of(pod))
        return node.single_profile if node else None

    def remove(self, pod: Json) -> None:
        held, name = self._pods.pop(pod["metadata"]["uid"], (pod, ""))
        if name:
            for resource, amount in _with_itself(held).items():
                self._free[name][resource] += amount

    def place(self, pod: Json, profile: str | None, among: Container[str] | None = None) -> bool:
        """Finds room for a pod like this one, on a node where `nvidia.com/gpu` means `profile`."""
        plain = WHOLE_GPU in gpus_of(pod)
        for name in self.candidates(pod):
            if (among is None or name in among) and (not plain or self.nodes[name].single_profile == profile):
                self._add({**pod, "metadata": {**pod["metadata"], "uid": f"{pod['metadata']['uid']}+"}}, name)
                return True
        return False

    def candidates(self, pod: Json) -> Iterator[str]:
        """The nodes that the scheduler could choose."""
        wanted, placement = _with_itself(pod), placement_of(pod)
        admitted = [node for node in self.nodes.values() if node.admits(placement)]
        shunned, sought = self._shunned(pod, admitted), self._sought(pod)
        for node in admitted:
            free, domains = self._free[node.name], set(node.labels.items())
            if (
                node.name not in self._closed
                and all(free[resource] >= amount for resource, amount in wanted.items() if amount)
                and not domains & shunned
                and all(domains & some for some in sought)
            ):
                yield node.name

    def _add(self, pod: Json, name: str) -> None:
        if name:
            self._pods[pod["metadata"]["uid"]] = pod, name
            for resource, amount in _with_itself(pod).items():
                self._free[name][resource] -= amount

    def _domains(self, key: str, term: Json, pod: Json) -> list[tuple[str, str]]:
        """The topology domain of each pod that the term selects."""
        nodes = (self.nodes[name] for other, name in self._pods.values() if _selected(term, pod, other))
        return [(key, node.labels[key]) for node in nodes if key in node.labels]

    def _sought(self, pod: Json) -> list[set[tuple[str, str]]]:
        """For each required pod affinity, the domains that meet it. The first of a group may go anywhere."""
        terms = dig(pod, "spec", "affinity", "podAffinity", REQUIRED) or ()
        found = [(set(self._domains(term["topologyKey"], term, pod)), term) for term in terms]
        return [domains for domains, term in found if domains or not _selected(term, pod, pod)]

    def _shunned(self, pod: Json, admitted: list[Node]) -> set[tuple[str, str]]:
        """The domains that anti-affinity, either way, host ports and hard spread constraints rule out."""
        shunned = {each for term in _repels(pod) for each in self._domains(term["topologyKey"], term, pod)}
        ports = _host_ports(pod)
        for other, name in self._pods.values():
            keys = [term["topologyKey"] for term in _repels(other) if _selected(term, other, pod)]
            if ports and ports & _host_ports(other):
                keys.append(HOSTNAME)
            shunned.update((key, self.nodes[name].labels.get(key, "")) for key in keys)
        for rule in dig(pod, "spec", "topologySpreadConstraints") or ():
            if rule.get("whenUnsatisfiable") == "DoNotSchedule":
                key = rule["topologyKey"]
                held = self._domains(key, rule, pod)
                domains = {(key, node.labels[key]) for node in admitted if key in node.labels}
                counts = {domain: held.count(domain) for domain in domains}
                least = min(counts.values(), default=0)
                shunned.update(each for each, count in counts.items() if count + 1 - least > rule["maxSkew"])
        return shunned


def read_room(client: KubeClient) -> Room | None:
    """None where this account may not list nodes, or pods across the cluster."""
    nodes = client.try_list("/api/v1/nodes")
    pods = None if nodes is None else client.try_list("/api/v1/pods", fieldSelector=UNFINISHED_PODS)
    return None if nodes is None or pods is None else Room(nodes, pods)


def await_departures(session: Session, room: Room) -> bool:
    """Waits, within their grace periods, for pods that are stopping. True if any has gone.

    The last change often leaves such a pod on the one spare GPU that the next change needs.
    """
    departing = room.departing
    if not departing or session.client.dry_run:
        return False
    due = max(datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]) for pod in departing)
    patience = (due - datetime.now(UTC)).total_seconds() + _OVERDUE_SECONDS
    left = {pod["metadata"]["uid"] for pod in departing}
    for _ in polls(min(patience, session.timeout_seconds)):
        left &= {
            pod["metadata"]["uid"]
            for node in {node_of(pod) for pod in departing if pod["metadata"]["uid"] in left}
            for pod in session.client.list("/api/v1/pods", fieldSelector=f"spec.nodeName={node}")
        }
        if not left:
            break
    return len(left) < len(departing)


def _with_itself(pod: Json) -> Amounts:
    amounts = demand(pod)
    amounts["pods"] += 1
    return amounts


def _repels(pod: Json) -> list[Json]:
    return dig(pod, "spec", "affinity", "podAntiAffinity", REQUIRED) or []


def _selected(term: Json, holder: Json, pod: Json) -> bool:
    """Whether a term of `holder` selects `pod`. A namespace selector is taken to select every one."""
    namespaces = term.get("namespaces") or [holder["metadata"]["namespace"]]
    in_scope = "namespaceSelector" in term or pod["metadata"]["namespace"] in namespaces
    return in_scope and "labelSelector" in term and selects(term["labelSelector"], labels_of(pod))


def _host_ports(pod: Json) -> set[int]:
    ports = (port for each in dig(pod, "spec", "containers") or () for port in each.get("ports") or ())
    return {port["hostPort"] for port in ports if port.get("hostPort")}
