"""What the alternatives that `--accept` takes add to a plan."""

from collections.abc import Collection, Iterator, Sequence

from models.findings import FindingCode
from models.kube.owners import WorkloadKey
from models.plan import Move, Plan
from models.planning.inventory import OwnerKey
from models.refusals import Refusal
from models.report import Recommendation, Report
from models.resize.advice import Accepted, take_alternatives
from models.resize.sharing import SHARE, begins_to_share
from models.sizes import MODEL_NAMES
from models.wording import listed


class AcceptedChanges:
    def __init__(self, report: Report, types: Collection[str]) -> None:
        self._taken: dict[WorkloadKey, Accepted] = {}
        for entry in report.recommendations:
            # With --sharing a fraction is the size itself, and the same rules hold for it.
            if any(begins_to_share(entry.current.gpu, entry.size(model).gpu) for model in MODEL_NAMES):
                self._taken[entry.key] = _taken_unattended(entry, {*types, SHARE})
            elif types and entry.alternatives:
                self._taken[entry.key] = _taken_unattended(entry, types)

    @property
    def not_shared(self) -> dict[WorkloadKey, Refusal]:
        return {key: taken.not_shared for key, taken in self._taken.items() if taken.not_shared}

    def with_sizes(self, report: Report) -> Report:
        """Returns the report as if it advised the accepted GPUs."""
        if not self._taken:
            return report
        entries = (
            self._taken[entry.key].entry if entry.key in self._taken else entry
            for entry in report.recommendations
        )
        return report.model_copy(update={"recommendations": tuple(entries)})

    def asleep(self, report: Report) -> frozenset[OwnerKey]:
        """Returns the servers that would hold no GPU now, as all of theirs are idle and may scale to zero."""
        sleeping = {
            key
            for key, taken in self._taken.items()
            if taken.scale_to_zero and taken.entry.has(FindingCode.GPU_IDLE)
        }
        holders = (entry for entry in report.recommendations if entry.current.gpu) if sleeping else ()
        awake = {entry.key[:3] for entry in holders if entry.key not in sleeping}
        return frozenset(key[:3] for key in sleeping) - awake

    def added_to(self, plan: Plan, asleep: Collection[OwnerKey]) -> Plan:
        """Gives each move its flag and its scaling, and lists the changes that move nothing."""
        if not self._taken:
            return plan
        moves = tuple(map(self._completed, plan.moves))
        others = tuple(self._other_changes({move.key for move in moves}))
        steps = (*_first_steps(others, asleep), *plan.steps)
        return plan.model_copy(update={"moves": moves, "other_changes": others, "steps": steps})

    @property
    def notes(self) -> list[str]:
        """Why alternatives of the accepted types are left out."""
        taken = self._taken.items()
        return [f"{key.namespace}/{key.name}: {note}" for key, accepted in taken for note in accepted.notes]

    def _completed(self, move: Move) -> Move:
        if (taken := self._taken.get(move.key)) is None:
            return move
        return move.model_copy(update={"flag": taken.flag, "scale_to_zero": taken.scale_to_zero})

    def _other_changes(self, moved: Collection[WorkloadKey]) -> Iterator[Move]:
        for key, (entry, flag, scale_to_zero, *_) in self._taken.items():
            gpu = entry.current.gpu
            flag = flag if entry.performance.gpu == gpu else None  # a slice's value is wrong for today's GPU
            if gpu and key not in moved and (flag or scale_to_zero):
                yield Move(
                    **key._asdict(),
                    target=entry.target,
                    confidence=entry.confidence,
                    current=gpu,
                    planned=gpu,
                    flag=flag,
                    scale_to_zero=scale_to_zero,
                )


def _taken_unattended(entry: Recommendation, types: Collection[str]) -> Accepted:
    """Leaves out what `apply` would refuse until the owner has changed a setting."""
    waiting = [option for option in entry.alternatives if option.change_first and option.type in types]
    taken = take_alternatives(entry, set(types) - {option.type for option in waiting})
    notes = (
        f"{option.type} is not taken for {entry.container}: its {option.change_first} counts on more GPUs. "
        "Change that in its manifest, and use `recommend patch`."
        for option in waiting
    )
    return taken._replace(notes=(*taken.notes, *notes))


def _first_steps(others: Sequence[Move], asleep: Collection[OwnerKey]) -> Iterator[str]:
    for move in others:
        if move.flag:
            yield f"Set {move.flag.name} to {move.flag.value} in {move.namespace}/{move.name}; its GPU stays."
    if names := [f"{move.namespace}/{move.name}" for move in others if move.scale_to_zero]:
        yield f"Let {listed(names)} scale to zero."
    if asleep:
        names = sorted(f"{namespace}/{name}" for namespace, _, name in asleep)
        yield (
            f"The plan counts no card for what is idle and would sleep: {listed(names)}. "
            "Waking needs a free GPU of the old size; keep one with --spare."
        )
