"""One workload in, one entry of the report out."""

from collections.abc import Iterator
from dataclasses import replace

from models.findings import FindingCode
from models.report import TERM_DAYS, IdleObject, Recommendation, Term, TermSizes
from models.runtimes.parsing import detect_runtimes
from models.sizes import MODEL_NAMES, RESOURCES, Gpu, Size
from models.sizing import changes, evidence, failures, runtime_settings
from models.sizing.context import SizingContext
from models.sizing.cpu import find_throttling, size_cpu
from models.sizing.entries import describe
from models.sizing.gpu.advice import size_gpu
from models.sizing.gpu.idleness import idle_seconds, is_gpu_silent, stop_command
from models.sizing.gpu.sleeping import is_model_server, offer_scale_to_zero
from models.sizing.job_runs import gpu_of_run, pods_by_run
from models.sizing.memory import size_memory
from models.sizing.policy import Options, policies_of
from models.sizing.timeline import card_of, timeline_of
from models.usage.buckets import DAY_SECONDS
from models.usage.workloads import Snapshot, Workload
from models.wording import resource_name


def size_workload(workload: Workload, snapshot: Snapshot, options: Options) -> Recommendation:
    policies, window = policies_of(options.tuning), snapshot.window
    runtimes = detect_runtimes(options.runtimes.values(), workload.key.kind, workload.program)
    timeline = timeline_of(workload, window)
    context = SizingContext(
        workload, snapshot, options, policies, timeline, runtimes, list(workload.findings)
    )
    evidence.note_waiting(context)
    sizes = _decide(context)
    _explain_kept(context)
    offer_scale_to_zero(context)
    idle_runs = tuple(_idle_runs(context))
    # A term is what a report on that window alone would say.
    terms: dict[Term, TermSizes] = {}
    for term, days in TERM_DAYS.items():
        if (seconds := days * DAY_SECONDS) <= window.seconds:
            inside = window.last(seconds).first_bucket <= timeline.container.first_bucket
            terms[term] = (
                sizes if inside else _decide(context.for_sizes_in(timeline.since(window.end - seconds)))
            )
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
                    "unused_hours": None
                    if context.unused_hours == context.idle_hours
                    else context.unused_hours,
                    "sign_of_use": context.sign_of_use,
                    "works_on_cpu": context.sign_of_use == "cpu",
                    "ended_idle": bool(
                        timeline.devices and not timeline.running_pods and idle_seconds(timeline)
                    ),
                    "gpu_silent": is_gpu_silent(workload, timeline),
                }
            ),
            "idle_runs": idle_runs,
            "run_gpus": _run_gpus(workload, snapshot),
            "findings": tuple(context.findings),
            "outcomes": context.outcomes,
            "alternatives": tuple(context.alternatives),
            "sharing": context.sharing,
            "steps": tuple(context.steps),
        }
    )
    if entry.should_stop:
        return entry.model_copy(update={"stop_command": stop_command(workload, timeline, options.kinds)})
    return entry


def _run_gpus(workload: Workload, snapshot: Snapshot) -> dict[str, Gpu | None]:
    """Finds the runs of a pool that hold other GPUs than its newest, among them any without this role."""
    if not workload.pool:
        return {}
    parts = (other for other in snapshot.workloads if other.pool == workload.pool)
    names = {name for other in parts if other.key.kind == workload.key.kind for name in other.members}
    pods = pods_by_run(workload.pods)  # once, as a pool may have thousands
    held = {
        name: gpu_of_run(replace(workload, pods=tuple(pods.get(name, ()))), name) for name in sorted(names)
    }
    return {name: gpu for name, gpu in held.items() if gpu != workload.current.gpu}


def _idle_runs(context: SizingContext) -> Iterator[IdleObject]:
    """Judges each run of a pool on its own pods and GPUs, and yields those that are idle or warned."""
    workload = context.workload
    if not (workload.pool and workload.current.gpu):
        return
    running = pods_by_run(context.timeline.running_pods)
    for name, member in workload.members.items():
        timeline = timeline_of(replace(workload, pods=tuple(running.get(name, ()))), context.timeline.window)
        run = context.for_sizes_in(timeline)
        if timeline.pods and idle_seconds(timeline):
            own = workload.current.model_copy(update={"gpu": gpu_of_run(workload, name)})
            run.workload = replace(workload, current=own)
            _decide(run)
        if run.idle_hours:
            context.add_step(
                "gpu", f"The GPU of its run {name} has been idle for {run.idle_hours:.1f} hours."
            )
        if run.idle_hours or member.stop_at:
            yield IdleObject(
                name=name,
                owner=member.owner,
                unused_hours=run.unused_hours or 0,
                sign_of_use=run.sign_of_use,
                stop_at=member.stop_at,
                gpu_model=card_of(timeline, context.options.catalog)[0],
            )


def _decide(context: SizingContext) -> TermSizes:
    """Runs the rules. Order matters: a finding stops later rules from shrinking what it keeps."""
    workload = context.workload
    if workload.ignored:
        message = f"Its owner opted out with the annotation {workload.ignored_by}. Remove that to get advice."
        context.add_finding(FindingCode.IGNORED, message, *RESOURCES)
        if workload.snoozed_too_long and workload.current.gpu:
            _find_only_idleness(context)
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


def _find_only_idleness(context: SizingContext) -> None:
    """Judges an ignored workload by every rule, and keeps nothing but what those say of an idle GPU."""
    trial = replace(context.for_sizes_in(context.timeline), workload=replace(context.workload, ignored=False))
    _decide(trial)
    context.findings += (finding for finding in trial.findings if finding.code == FindingCode.GPU_IDLE)
    context.idle_hours, context.unused_hours = trial.idle_hours, trial.unused_hours
    context.sign_of_use = trial.sign_of_use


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
