"""When `--accept share` may give a workload a fraction. One is no boundary between tenants."""

from collections.abc import Collection

from models.devices.schedulers import HAMI_OFF_SWITCH, HOW_TO_PACK, SCHEDULER_NAMES, TITLES
from models.refusals import Code, Refusal
from models.report import Recommendation
from models.sizes import Gpu

SHARE, UNENFORCED, ACROSS_NAMESPACES = "share", "share-unenforced", "share-across-namespaces"

_HOW_TO_ENFORCE = {
    "kai": "Turn on KAI's hamicore plugin, and run kai-resource-isolator on every GPU node",
    "hami": f"Leave {HAMI_OFF_SWITCH} unset, and HAMi's deviceMemoryScaling at 1",
    "runai": f"Leave {HAMI_OFF_SWITCH} unset",
}


def begins_to_share(held: Gpu | None, wanted: Gpu | None) -> bool:
    return bool(held and wanted and wanted.scheduler and not held.scheduler)


def why_not_shared(entry: Recommendation, accepted: Collection[str] = ()) -> Refusal | None:
    """Says what, in the workload or in its scheduler, rules out the fraction that the report names."""
    sharing = entry.sharing
    if sharing is None:
        fix = "For KAI or Run:ai, set its schedulerName. If the nodes cannot be read, give --sharing."
        return Refusal(Code.NOT_OFFERED, "Its scheduler is not known to be HAMi, KAI or Run:ai.", fix)
    title, named = TITLES[sharing.by], entry.placement.scheduler in SCHEDULER_NAMES
    if entry.lifecycle != "service":
        code = Code.BATCH_WORK if entry.lifecycle == "batch" else Code.NOTEBOOK
        return Refusal(code, "It is no service, and a neighbour's fault could cost it its work.")
    if entry.placement.queue:
        return Refusal(Code.QUEUED, "Kueue admits it, and its queue's quota does not count fractions.")
    if sharing.by != "hami" and entry.target and not named:
        fix = f"Set schedulerName: {sharing.by}-scheduler and a queue label first."
        return Refusal(Code.NOT_OFFERED, f"{title} does not schedule it.", fix)
    if sharing.obstacle == "turned-off":
        return Refusal(
            Code.NOT_OFFERED, f"{title} has GPU sharing turned off.", "Set global.gpuSharing=true."
        )
    if sharing.obstacle == "spreads":
        cause = f"{title} would spread the fractions over the cards, and so free none."
        return Refusal(Code.NO_GAIN, cause, HOW_TO_PACK[sharing.by])
    if entry.placement.spread_by:
        return spread_on_purpose(entry.placement.spread_by)
    if not (sharing.enforces_memory or UNENFORCED in accepted):
        cause = f"{title} is not seen to enforce GPU memory here, so one pod could make its neighbours fail."
        return Refusal(
            Code.NOT_ISOLATED, cause, f"{_HOW_TO_ENFORCE[sharing.by]}; or accept {UNENFORCED} too."
        )
    return None


def spread_on_purpose(setting: str) -> Refusal:
    cause = f"Its owner keeps its pods apart, with {setting}, and only packing them would free cards."
    return Refusal(Code.NO_GAIN, cause, "Remove that, if its pods may share a card.")


def beside_strangers() -> Refusal:
    """Refuses a fraction where pods of another namespace share cards, and nothing keeps the two apart."""
    return Refusal(
        Code.NOT_ISOLATED,
        "Another namespace has fractions on a node that it may run on, so the two could share a card.",
        f"Give it a node selector for other nodes, or accept {ACROSS_NAMESPACES} too.",
    )
