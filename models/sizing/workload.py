"""One workload in, one entry of the report out."""

from models.findings import FindingCode
from models.kube.opt_outs import IGNORE_ANNOTATION
from models.report import TERM_DAYS, Recommendation, Step, Term, TermSizes
from models.sizes import MODEL_NAMES, Size
from models.sizing import changes, dropped, evidence, failures, throttling
from models.sizing.case import EVERYTHING, Case
from models.sizing.cpu import size_cpu
from models.sizing.entries import describe
from models.sizing.gpu.verdict import size_gpu
from models.sizing.memory import size_memory
from models.sizing.options import Options
from models.sizing.policy import policies_of
from models.sizing.timeline import Timeline, timeline_of
from models.usage.buckets import DAY_SECONDS
from models.usage.snapshot import Snapshot
from models.usage.workloads import Workload


def size_workload(workload: Workload, snapshot: Snapshot, options: Options) -> Recommendation:
    policies, window = policies_of(options.tuning), snapshot.window

    def case_of(timeline: Timeline, sizes_only: bool = False) -> Case:
        return Case(workload, snapshot, options, policies, timeline, list(workload.findings), sizes_only)

    timeline = timeline_of(workload, window)
    case = case_of(timeline)
    sizes = _decide(case)
    # A term is what a report on that window alone would say.
    terms: dict[Term, TermSizes] = {}
    for term, days in TERM_DAYS.items():
        if (seconds := days * DAY_SECONDS) <= window.seconds:
            inside = window.last(seconds).first_bucket <= timeline.container.first_bucket
            terms[term] = sizes if inside else _decide(case_of(timeline.since(window.end - seconds), True))
    entry = describe(workload, timeline, snapshot, options)
    return entry.model_copy(
        update={
            "cost": sizes.cost,
            "performance": sizes.performance,
            "terms": terms,
            "confidence": evidence.confidence_of(case) if timeline.running_seconds else "low",
            "observed": entry.observed.model_copy(update={"gpu_idle_hours": case.idle_hours}),
            "findings": tuple(case.findings),
            "outcomes": case.outcomes,
            "alternatives": tuple(case.alternatives),
            "steps": _steps(case),
        }
    )


def _decide(case: Case) -> TermSizes:
    """The order matters: a finding stops the rules after it from shrinking what it keeps."""
    workload = case.workload
    if workload.ignored:
        message = f"Its owner opted out with the annotation {IGNORE_ANNOTATION}. Remove that to get advice."
        case.find(FindingCode.IGNORED, message, EVERYTHING)
        return TermSizes(cost=workload.current, performance=workload.current)
    changes.restart_histories(case)
    failures.find_crash_loop(case)
    kill = failures.find_oom_kill(case)
    enough = evidence.has_enough(case)
    dropped.find_dropped(case)
    if not case.sizes_only:
        evidence.note_short_runs(case)
    _note_autoscalers(case)
    ceiling = throttling.find_throttling(case) if enough else None
    gpu, cpu, memory = (
        size_gpu(case, enough),
        size_cpu(case, enough, ceiling),
        size_memory(case, enough, kill),
    )
    cost, performance = (
        Size(
            cpu_request_cores=cpu[model].request,
            cpu_limit_cores=cpu[model].limit,
            memory_request_bytes=memory[model].request,
            memory_limit_bytes=memory[model].limit,
            gpu=gpu[model],
        )
        for model in MODEL_NAMES
    )
    if _is_guaranteed(workload.current) and not (_is_guaranteed(cost) and _is_guaranteed(performance)):
        case.find(
            FindingCode.QOS_CHANGES,
            "A request will differ from its limit, so a Guaranteed pod becomes Burstable. If it relies on "
            "pinned CPUs, set the CPU limit and request to the same whole number instead.",
        )
    return TermSizes(cost=cost, performance=performance)


def _note_autoscalers(case: Case) -> None:
    for resource, scaler in case.workload.autoscalers.items():
        name = resource if resource == "memory" else resource.upper()
        case.find(
            FindingCode.AUTOSCALED,
            f"{scaler} targets its {name}, so a new size would change how it scales. "
            "Resize it by hand, together with the autoscaler's target.",
            (resource,),
        )


def _is_guaranteed(size: Size) -> bool:
    limits = (size.cpu_limit_cores, size.memory_limit_bytes)
    return None not in limits and limits == (size.reserved_cores, size.reserved_bytes)


def _steps(case: Case) -> tuple[Step, ...]:
    """A resource that no rule reached still says why it was kept."""
    steps = [Step(resource=resource, model=model, text=text) for resource, model, text in case.steps]
    for resource in EVERYTHING:
        code = case.held_by(resource)
        explained = any(step.resource == resource for step in steps)
        if code and not explained and (resource != "gpu" or case.workload.current.gpu):
            steps.append(Step(resource=resource, text=f"It stays as it is, because of {code}."))
    return tuple(steps)
