"""Sorts a report's advice into what is worth a change with nobody watching, and what is left, with why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import takewhile

from models.actions.changes import Change
from models.actions.outages import outage_by_rollout
from models.actions.resize import Resize, read_workload, template_change
from models.actions.steps import Step, Subject
from models.actions.view import View
from models.actions.workloads import WorkloadObject
from models.capacity.cards import whole_cards
from models.errors import RightsizerError
from models.findings import FindingCode
from models.followup.amounts import cut_resources
from models.kube.disruption import USE_PATCH
from models.kube.gitops import managed_by
from models.kube.json_patch import json_patch
from models.kube.opt_outs import APPLY_ANNOTATION, is_opted_in
from models.refusals import Code, Refusal
from models.report import Recommendation, Report
from models.reporting.priorities import has_ended, risk_of
from models.resize.advice import ContainerResize, WorkloadRef, WorkloadResize, from_report
from models.resize.edits import diff_lines
from models.resize.journal import journal_if_sound
from models.resize.resizer import ResizeOptions
from models.resize.sharing import SHARE, begins_to_share
from models.sizes import ModelName
from models.wording import moment

UNDONE_FOR = timedelta(days=30)
"""How long a change is not made again after it was taken back."""

_AS_IF_OFFERED = ResizeOptions(allow_unavailable=True)


@dataclass
class Choices:
    """A workload whose move the plan leaves out gets what `in_any_case` or `left` has for it."""

    running: dict[WorkloadRef, WorkloadResize] = field(default_factory=dict)
    """The services whose new GPU would free a card."""
    stopped: dict[WorkloadRef, WorkloadResize] = field(default_factory=dict)
    """The workbenches whose next pod would take fewer cards."""
    in_any_case: dict[WorkloadRef, WorkloadResize] = field(default_factory=dict)
    """The changes that need no plan."""
    left: dict[WorkloadRef, Step] = field(default_factory=dict)


def entries_by_workload(report: Report) -> dict[WorkloadRef, list[Recommendation]]:
    entries = defaultdict(list)
    for entry in report.recommendations:
        entries[WorkloadRef(*entry.key[:3])].append(entry)
    return dict(entries)


def choose_sizes(
    view: View, report: Report, model: ModelName, last_changed: Mapping[str, datetime]
) -> Choices:
    choices, entries = Choices(), entries_by_workload(report)
    for request in from_report(report, model, view.options.policy.accept):
        own, subject = entries[request.workload], Subject("resize", *request.workload)
        if request.has_advice and not all(has_ended(entry, report) for entry in own):
            try:
                _Advice(view, request, own, last_changed.get(subject.title)).sort_into(choices)
            except RightsizerError as error:  # one tenant's damaged object must not hold up the rest
                why = error if isinstance(error, Refusal) else Refusal(Code.ERROR, error.cause, error.fix)
                choices.left[request.workload] = Step.refusing(subject, why)
    return choices


@dataclass(frozen=True)
class _Advice:
    """The advice for one workload. The live object is read only where the report leaves the answer open."""

    view: View
    request: WorkloadResize
    entries: Sequence[Recommendation]
    last_changed: datetime | None

    def sort_into(self, choices: Choices) -> None:
        request, ref, policy = self.request, self.request.workload, self.view.options.policy
        covered = policy.covers(ref.namespace)
        annotated = (policy.restart_annotated or not covered) and self._is_annotated
        if not (covered or annotated):
            fix = f'Add its namespace to the policy, or annotate it {APPLY_ANNOTATION}: "true".'
            raise Refusal(Code.NOT_OPTED_IN, "Neither the policy nor an annotation opts it in.", fix)
        if any(entry.changed_by == "git" for entry in self.entries):
            choices.left[ref] = self._for_git()
        elif annotated and policy.restart_annotated:
            choices.in_any_case[ref] = request
        else:
            self._sort_by_gain(choices)

    def _sort_by_gain(self, choices: Choices) -> None:
        request, ref, lead = self.request, self.request.workload, self.entries[0]
        runs = any(entry.placement.replicas != 0 for entry in self.entries)
        if any(entry.has(FindingCode.REGRESSED) for entry in self.entries):
            raise Refusal(
                Code.UNDER_WAY, "Its last change regressed, and nothing else changes before that is mended."
            )
        if lead.kind == "Pod":
            cause = "It is a bare pod, so its size is set by whatever made it, such as a hub's profile."
            raise Refusal(Code.CANNOT_RESIZE, cause)
        if runs and lead.lifecycle == "interactive":
            raise Refusal(Code.NOTEBOOK, "It is a running notebook, which gets its size while it is stopped.")
        if lead.lifecycle == "batch":
            raise Refusal(
                Code.BATCH_WORK, "It is a job, so only its next run can have another size.", USE_PATCH
            )
        if any(entry.was_given_up for entry in self.entries) or not (runs or lead.lifecycle != "service"):
            raise Refusal(
                Code.NOT_RUNNING, "It is not running, and holds nothing that a new size would free."
            )
        needed = self._worth_a_restart() if runs else self._with_its_gpu()
        asleep = needed and any(entry.has(FindingCode.GPU_IDLE) for entry in self.entries)
        moves = not asleep and any(
            whole_cards(each.wanted.gpu) < whole_cards(each.current.gpu) for each in request.containers
        )
        why = next(filter(None, map(self._why_no_fraction, request.containers)), None)
        moves = moves and not (why and why.code == Code.NOT_OPTED_IN)
        if not (needed or moves):
            cause = "Its advice would neither free a card nor end harm, so it is not restarted for that."
            raise why or Refusal(
                Code.NO_GAIN, cause, "Take it with its next release, or use `recommend apply`."
            )
        self._require_not_undone()
        if needed:
            choices.in_any_case[ref] = needed
        if moves:
            self._require_movable()
            (choices.running if runs else choices.stopped)[ref] = request

    def _why_no_fraction(self, advice: ContainerResize) -> Refusal | None:
        if begins_to_share(advice.current.gpu, advice.wanted.gpu) and not advice.packs:  # from --sharing
            return Refusal(
                Code.NOT_OPTED_IN, "Its advice is a fraction.", f"Add {SHARE} to the policy's accept."
            )
        return advice.not_shared

    @property
    def _live(self) -> WorkloadObject:
        if (workload := read_workload(self.view, self.request)) is None:
            raise Refusal(Code.GONE, "It no longer exists.")
        return workload

    @property
    def _is_annotated(self) -> bool:
        workload = self.request.target and read_workload(self.view, self.request)
        return bool(workload and is_opted_in(workload.document))

    def _with_its_gpu(self) -> WorkloadResize | None:
        """Returns the advice for CPU and memory alone, unless it has not run since the last change.

        While it is stopped, its peaks leave the window one by one, and the advice would follow them down.
        """
        ends = (run.end for entry in self.entries for run in entry.runs)
        if self.last_changed and not any(end > self.last_changed for end in ends):
            return None
        return self._if_any(
            replace(each, wanted=each.wanted.with_part("gpu", each.current), flag=None, obstacles=())
            for each in self.request.containers
        )

    def _worth_a_restart(self) -> WorkloadResize | None:
        """Returns what lets it sleep or ends harm to it, if anything does. Nothing in that shrinks."""
        return self._if_any(map(self._what_it_lacks, self.request.containers, self.entries))

    def _what_it_lacks(self, advice: ContainerResize, entry: Recommendation) -> ContainerResize:
        """Raises what a failing container lacks, and a slice or a fraction of ours that it has outgrown."""
        size, card = advice.current, self.view.catalog.find(entry.gpu_model)
        # Once a day at most, or a leak would take a node's memory within hours.
        may_grow = not (self.last_changed and self.view.now < self.last_changed + timedelta(days=1))
        for resource in cut_resources(advice.wanted, size, card):
            if self._live.journal.steps if resource == "gpu" else risk_of(entry) and may_grow:
                size = size.with_part(resource, advice.wanted)
        # A failure lowers the confidence in how much is enough, and leaves no doubt that more is needed.
        confidence = advice.confidence if advice.scale_to_zero else "medium"
        return replace(advice, wanted=size, confidence=confidence, flag=None, obstacles=(), notes=())

    def _if_any(self, containers: Iterable[ContainerResize]) -> WorkloadResize | None:
        request = replace(self.request, containers=tuple(containers))
        return request if request.has_advice else None

    def _require_not_undone(self) -> None:
        if self.last_changed and self.view.now < (until := self.last_changed + UNDONE_FOR):
            journal = self._live.journal
            if not (journal.steps or journal.failures):
                cause = f"Its last change was taken back, so none is made before {moment(until)} UTC."
                raise Refusal(Code.RESTING, cause, retry_at=until)

    def _require_movable(self) -> None:
        """Raises what would refuse the move even with a slice for it, so that no card is cut in vain."""
        view, workload = self.view, self._live
        view.refuse(outage_by_rollout(workload))
        change = Change(workload, self.request, template_change(workload, self.request, _AS_IF_OFFERED)[0])
        shortages = takewhile(lambda why: why.code != Code.NOT_OFFERED, change.shortages())
        quotas = view.core("resourcequotas", workload.namespace) or ()
        ours = any(journal_if_sound(quota).quota for quota in quotas)  # a plan raises the limits that it set
        lifted = (Code.NO_ROOM, *([Code.NOT_ADMITTED] if ours else []))
        found = (*change.objections(), *change.doubts(), *shortages)
        view.refuse(*(why for why in found if why.code not in lifted and not why.clears_soon))

    def _for_git(self) -> Step:
        workload = self._live
        edits, notes = template_change(workload, self.request, _AS_IF_OFFERED)
        if not edits:
            return Step.unchanged(Resize(self.request).subject, "There is nothing left to set.", notes=notes)
        why = Refusal(Code.GITOPS, f"{managed_by(workload.document)} manages it, so it is left.", USE_PATCH)
        patch = list(json_patch(workload.document, workload.edited(edits)))
        return Step.refusing(
            Resize(self.request).subject, why, diff=diff_lines(edits), notes=notes, patch=patch
        )
