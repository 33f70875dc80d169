"""Accepted alternatives that reach beyond the container's own manifest."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from models.kube.kinds import ContainerRef
from models.kube.opt_outs import is_opted_out
from models.report import Recommendation, Report, ScaleToZero
from models.resize.accepted_edits import scaling_edits
from models.resize.advice import ContainerResize
from models.resize.alternatives import take_alternatives
from models.resize.edits import Edit, container_in
from models.resize.flags import flag_values
from models.resize.guards import Refusal
from models.resize.matching import name_of
from models.values import Json, dig


class ScaledObjects:
    """The KEDA ScaledObjects through which a report's workloads scale to zero."""

    def __init__(self, report: Report, accept: Collection[str], namespace: str | None) -> None:
        """Indexes them by name. `namespace` is for objects that name none."""
        self._namespace = namespace
        self._by_name: dict[str, list[tuple[Recommendation, ScaleToZero]]] = defaultdict(list)
        for entry in report.recommendations if accept else ():
            if (how := take_alternatives(entry, accept).scale_to_zero) and how.by == "keda":
                self._by_name[how.name].append((entry, how))

    def edits_for(self, document: Json, ignored_namespaces: Collection[str]) -> list[Edit]:
        """Returns a ScaledObject's edits, or none if the report does not have it for that workload."""
        namespace = dig(document, "metadata", "namespace") or self._namespace
        target = dig(document, "spec", "scaleTargetRef", "name")
        found = [
            (entry, how)
            for entry, how in self._by_name.get(name_of(document), ())
            if namespace in (None, entry.namespace) and target in (None, entry.name)
        ]
        if len(namespaces := sorted({entry.namespace for entry, _ in found})) > 1:
            raise Refusal(f"The report has it in {', '.join(namespaces)}.", "Choose with -n.")
        if not found or is_opted_out([document]) or namespaces[0] in ignored_namespaces:
            return []
        entry, how = found[0]
        return scaling_edits(document, how, entry.role, entry.container)


def without_unseen_flag(document: Json, container: ContainerRef, advice: ContainerResize) -> ContainerResize:
    """Turns a flag that Helm values or an overlay lack into a note: new `args` would replace the base's."""
    if advice.flag is None or flag_values(container_in(document, container), advice.flag.name):
        return advice
    return replace(advice, flag=None, notes=(*advice.notes, flag_by_hand(advice)))


def flag_by_hand(advice: ContainerResize) -> str:
    assert advice.flag is not None
    return f"In the same change, give the server {advice.flag.name}={advice.flag.value} in its arguments."
