"""Where a pod could run now: a cautious model of the scheduler, asked before any pod is stopped."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from models.devices.nvidia import HAMI_RESOURCES, WHOLE_GPU
from models.kube.nodes import BoundPod, Node, bound_pod_of, read_node, share_of
from models.kube.objects import condition, has_ended, is_terminating, labels_of, node_of, uid_of
from models.kube.placement import HOSTNAME, REQUIRED, anti_affinity_terms, placement_of, term_selects
from models.kube.pod_resources import Amounts, gpus_of, pod_requests, read_amounts
from models.kube.shared_cards import SharedCards
from models.values import Json, dig


class ClusterState:
    """Nodes and their pods. `add`, `remove` and `place` change only this copy."""

    def __init__(self, nodes: Iterable[Json], pods: Iterable[Json]) -> None:
        self.nodes: dict[str, Node] = {}
        self._free: dict[str, defaultdict[str, int]] = {}
        self._closed: set[str] = set()
        self.sharing_nodes: set[str] = set()  # the nodes that have had a fraction
        self._pods: dict[str, tuple[Json, str]] = {}  # by uid, with the node that holds it
        for raw in nodes:
            node = read_node(raw)
            self.nodes[node.name] = node
            offered = dig(raw, "status", "allocatable") or {}
            self._free[node.name] = defaultdict(int, read_amounts(offered))
            if node.unschedulable or condition(raw, "Ready").get("status", "True") != "True":
                self._closed.add(node.name)
        live = [pod for pod in pods if not has_ended(pod)]
        for pod in live:
            if node_of(pod) in self.nodes:
                self._add(pod, node_of(pod))
        # Pods that already wait for a GPU take whatever they can before any that we cause.
        for pod in live:
            if not (
                node_of(pod) or is_terminating(pod) or dig(pod, "spec", "schedulingGates")
            ) and asks_for_gpu(pod):
                self._add(pod, next(self.candidates(pod), ""))

    def copy(self, closed: Iterable[str] = ()) -> "ClusterState":
        """Returns a copy to try things on, in which the `closed` nodes take no pods."""
        other = copy.copy(self)
        other._free = {name: free.copy() for name, free in self._free.items()}
        other._pods, other._closed = dict(self._pods), self._closed | set(closed)
        other.sharing_nodes = set(self.sharing_nodes)
        return other

    def pods_on(self, name: str) -> list[Json]:
        return [pod for pod, _ in self._pods.values() if node_of(pod) == name]

    @property
    def departing(self) -> list[Json]:
        """Pods that are stopping, and whose GPUs will soon be free."""
        return [pod for pod, _ in self._pods.values() if is_terminating(pod) and asks_for_gpu(pod)]

    def shared_cards(self, name: str) -> SharedCards:
        """Says who has which card of a node. A pod that we placed there gets the card that has room."""
        pods = [pod for pod, host in self._pods.values() if host == name and asks_for_gpu(pod)]
        return SharedCards(self.nodes[name], (_bound(pod, is_new=uid_of(pod).endswith("+")) for pod in pods))

    def profile_held(self, pod: Json) -> str | None:
        """Names the slice that `nvidia.com/gpu` means for a pod where it runs now."""
        node = self.nodes.get(node_of(pod))
        return node.single_profile if node else None

    def remove(self, pod: Json) -> None:
        held, name = self._pods.pop(uid_of(pod), (pod, ""))
        if name:
            for resource, amount in _reserved(held).items():
                self._free[name][resource] += amount

    def place(self, pod: Json, profile: str | None, among: Container[str] | None = None) -> bool:
        """Finds room for a pod like this one, on a node where `nvidia.com/gpu` means `profile`."""
        plain = WHOLE_GPU in gpus_of(pod)
        for name in self.candidates(pod):
            if (among is None or name in among) and (not plain or self.nodes[name].single_profile == profile):
                self._add({**pod, "metadata": {**pod["metadata"], "uid": f"{uid_of(pod)}+"}}, name)
                return True
        return False

    def candidates(self, pod: Json) -> Iterator[str]:
        """Yields the nodes that the scheduler could choose."""
        wanted, placement = _reserved(pod), placement_of(pod)
        admitted = [node for node in self.nodes.values() if node.admits(placement)]
        forbidden, required = self._forbidden_domains(pod, admitted), self._required_domains(pod)
        asked = _bound(pod, is_new=True)
        for node in admitted:
            free, domains = self._free[node.name], set(node.labels.items())
            unlisted = HAMI_RESOURCES if node.runs_hami else ()  # HAMi keeps its own account of these
            by_card = node.runs_hami or node.name in self.sharing_nodes or asked.shares_a_card
            if (
                node.name not in self._closed
                and all(
                    free[name] >= amount for name, amount in wanted.items() if amount and name not in unlisted
                )
                and not domains & forbidden
                and all(domains & some for some in required)
                and (not by_card or self.shared_cards(node.name).has_room_for(asked))
            ):
                yield node.name

    def _add(self, pod: Json, name: str) -> None:
        if name:
            self._pods[uid_of(pod)] = pod, name
            self.sharing_nodes.update([name] if share_of(pod) else ())
            for resource, amount in _reserved(pod).items():
                self._free[name][resource] -= amount

    def _domains(self, key: str, term: Json, pod: Json) -> list[tuple[str, str]]:
        """Lists the topology domain of each pod that the term selects."""
        nodes = (self.nodes[name] for other, name in self._pods.values() if _selected(term, pod, other))
        return [(key, node.labels[key]) for node in nodes if key in node.labels]

    def _required_domains(self, pod: Json) -> list[set[tuple[str, str]]]:
        """Finds the domains that meet each required pod affinity. A group's first pod may go anywhere."""
        terms = dig(pod, "spec", "affinity", "podAffinity", REQUIRED) or ()
        found = [(set(self._domains(term["topologyKey"], term, pod)), term) for term in terms]
        return [domains for domains, term in found if domains or not _selected(term, pod, pod)]

    def _forbidden_domains(self, pod: Json, admitted: list[Node]) -> set[tuple[str, str]]:
        """Finds the domains ruled out by anti-affinity either way, host ports or hard spread rules."""
        forbidden = {
            domain
            for term in anti_affinity_terms(dig(pod, "spec", "affinity"))
            for domain in self._domains(term["topologyKey"], term, pod)
        }
        ports = host_ports(pod)
        for other, name in self._pods.values():
            keys = [
                term["topologyKey"]
                for term in anti_affinity_terms(dig(other, "spec", "affinity"))
                if _selected(term, other, pod)
            ]
            if ports and ports & host_ports(other):
                keys.append(HOSTNAME)
            forbidden.update((key, self.nodes[name].labels.get(key, "")) for key in keys)
        for rule in dig(pod, "spec", "topologySpreadConstraints") or ():
            if rule.get("whenUnsatisfiable") == "DoNotSchedule":
                key = rule["topologyKey"]
                held = self._domains(key, rule, pod)
                domains = {(key, node.labels[key]) for node in admitted if key in node.labels}
                counts = {domain: held.count(domain) for domain in domains}
                least = min(counts.values(), default=0)
                forbidden.update(
                    domain for domain, count in counts.items() if count + 1 - least > rule["maxSkew"]
                )
        return forbidden


def asks_for_gpu(pod: Json) -> bool:
    """Tells whether the pod asks for a card, a slice or a fraction."""
    return bool(gpus_of(pod) or share_of(pod))


def _bound(pod: Json, *, is_new: bool) -> BoundPod:
    """Reads what a pod holds. A successor is a copy of a live pod, but not bound to that one's card."""
    bound = bound_pod_of(pod, [pod["metadata"]["namespace"]])
    return bound.model_copy(update={"cards": ()}) if is_new else bound


def host_ports(pod: Json) -> set[int]:
    ports = (
        port for container in dig(pod, "spec", "containers") or () for port in container.get("ports") or ()
    )
    return {port["hostPort"] for port in ports if port.get("hostPort")}


def _reserved(pod: Json) -> Amounts:
    return pod_requests(pod) | {"pods": 1}


def _selected(term: Json, holder: Json, pod: Json) -> bool:
    """Tells whether a term of `holder` selects `pod`."""
    return term_selects(term, holder["metadata"]["namespace"], pod["metadata"]["namespace"], labels_of(pod))
