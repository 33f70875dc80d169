"""One workload in, one entry of the report out."""

from models.findings import FindingCode
from models.report import TERM_DAYS, Recommendation, Term, TermSizes
from models.runtimes.parsing import detect_runtimes
from models.sizes import MODEL_NAMES, RESOURCES, Size
from models.sizing import changes, evidence, failures, runtime_settings
from models.sizing.context import SizingContext
from models.sizing.cpu import find_throttling, size_cpu
from models.sizing.entries import describe
from models.sizing.gpu.advice import size_gpu
from models.sizing.gpu.idleness import is_gpu_silent, is_model_server, offer_scale_to_zero, stop_command
from models.sizing.memory import size_memory
from models.sizing.policy import Options, policies_of
from models.sizing.timeline import Timeline, timeline_of
from models.usage.buckets import DAY_SECONDS
from models.usage.workloads import Snapshot, Workload
from models.wording import resource_name


def size_workload(workload: Workload, snapshot: Snapshot, options: Options) -> Recommendation:
    policies, window = policies_of(options.tuning), snapshot.window
    runtimes = detect_runtimes(options.runtimes.values(), workload.key.kind, workload.program)

    def context_of(timeline: Timeline, sizes_only: bool = False) -> SizingContext:
        findings = list(workload.findings)
        return SizingContext(workload, snapshot, options, policies, timeline, runtimes, findings, sizes_only)

    timeline = timeline_of(workload, window)
    context = context_of(timeline)
    sizes = _decide(context)
    _explain_kept(context)
    offer_scale_to_zero(context)
    # A term is what a report on that window alone would say.
    terms: dict[Term, TermSizes] = {}
    for term, days in TERM_DAYS.items():
        if (seconds := days * DAY_SECONDS) <= window.seconds:
            inside = window.last(seconds).first_bucket <= timeline.container.first_bucket
            terms[term] = sizes if inside else _decide(context_of(timeline.since(window.end - seconds), True))
    confidence, doubt = evidence.confidence_of(context)
    target = options.target_gpu if workload.current.gpu else None
    entry = describe(workload, timeline, snapshot, options)
    entry = entry.model_copy(
        update={
            "cost": sizes.cost,
            "performance": sizes.performance,
            "terms": terms,
            "gpu_model": target.id if target else entry.gpu_model,
            "model_server": is_model_server(context),
            "confidence": confidence,
            "confidence_reason": doubt,
            "observed": entry.observed.model_copy(
                update={
                    "gpu_idle_hours": context.idle_hours,
                    "works_on_cpu": context.works_on_cpu,
                    "gpu_silent": is_gpu_silent(workload, timeline),
                }
            ),
            "findings": tuple(context.findings),
            "outcomes": context.outcomes,
            "alternatives": tuple(context.alternatives),
            "steps": tuple(context.steps),
        }
    )
    if entry.should_stop:
        return entry.model_copy(update={"stop_command": stop_command(workload, timeline, options.kinds)})
    return entry


def _decide(context: SizingContext) -> TermSizes:
    """Runs the rules. Order matters: a finding stops later rules from shrinking what it keeps."""
    workload = context.workload
    if workload.ignored:
        message = f"Its owner opted out with the annotation {workload.ignored_by}. Remove that to get advice."
        context.add_finding(FindingCode.IGNORED, message, *RESOURCES)
        return TermSizes(cost=workload.current, performance=workload.current)
    changes.restart_histories(context)
    failures.find_crash_loop(context)
    kill = failures.find_oom_kill(context)
    enough = evidence.has_enough(context)
    evidence.find_bad_samples(context)
    if not context.sizes_only:
        evidence.note_short_runs(context)
        failures.find_waiting_gpu(context)
    _note_autoscalers(context)
    runtime_settings.find_unreadable(context)
    hit_limit = find_throttling(context) if enough else None
    gpu = size_gpu(context, enough)
    cpu = size_cpu(context, enough, hit_limit)
    memory = size_memory(context, enough, kill)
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
        context.add_finding(
            FindingCode.QOS_CHANGES,
            "A request will differ from its limit, so a Guaranteed pod becomes Burstable. If it relies on "
            "pinned CPUs, set the CPU limit and request to the same whole number instead.",
        )
    return TermSizes(cost=cost, performance=performance)


def _note_autoscalers(context: SizingContext) -> None:
    for resource, scaler in context.workload.autoscalers.items():
        context.add_finding(
            FindingCode.AUTOSCALED,
            f"{scaler} targets its {resource_name(resource)}, so a new size would change how it scales. "
            "Resize it by hand, together with the autoscaler's target.",
            resource,
        )


def _is_guaranteed(size: Size) -> bool:
    limits = (size.cpu_limit_cores, size.memory_limit_bytes)
    return None not in limits and limits == (size.reserved_cores, size.reserved_bytes)


def _explain_kept(context: SizingContext) -> None:
    """Records why each resource that no rule reached was kept."""
    explained = {step.resource for step in context.steps}
    for resource in RESOURCES:
        code = context.blocking_finding(resource)
        if code and resource not in explained and (resource != "gpu" or context.workload.current.gpu):
            context.add_step(resource, f"It stays as it is, because of {code}.")
