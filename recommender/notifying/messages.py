"""What each owner is told: the few workloads that matter, in words that a researcher would read."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from models.findings import FindingCode
from models.kube.hubs import JupyterHub, hub_of
from models.kube.opt_outs import max_snooze_in
from models.report import Recommendation, Report
from models.reporting.priorities import has_ended
from recommender.formats import summaries, words
from recommender.formats.remedies import SNOOZE, snooze_command
from recommender.notifying.notices import (
    Notice,
    advice_notices,
    as_text,
    resized_notices,
    stop_notice,
    stopped_notice,
)
from recommender.settings import Settings

_MOST_NOTICES = 10  # so that a message stays well within Slack's and Teams' limits


@dataclass(frozen=True)
class Message:
    namespace: str
    owner: str | None
    notices: tuple[Notice, ...]
    hub: JupyterHub | None = None
    max_snooze: timedelta | None = None

    @property
    def title(self) -> str:
        count = len(self.notices)
        return as_text(f"gpu-rightsizer: {words.counted(count, 'workload')} to look at in {self.namespace}")

    def body(self, report: Report, today: date) -> str:
        whom = f"For {self.owner}, about" if self.owner else "About"
        period = f", from {words.period(report.window)}" if report.window else ""
        paragraphs = [
            [summaries.SYNTHETIC] if report.source == "demo" else [],
            [as_text(f"{whom} the namespace {self.namespace}{period}.")],
            *(notice.lines for notice in self.notices),
            list(self._ways_to_act(today)),
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def _ways_to_act(self, today: date) -> Iterator[str]:
        """Yields the hub's address, and how to snooze the other workloads without restarting any."""
        if self.hub and any(notice.on_hub for notice in self.notices):
            yield f"The hub's home page: {self.hub.home_page}"  # the operator's own link, so it stays one
        if not (kinds := {notice.annotating_restarts for notice in self.notices if not notice.on_hub}):
            return
        cap = self.max_snooze
        days = SNOOZE if cap is None else min(SNOOZE, timedelta(cap.days))
        if None in kinds:
            yield "To snooze a workload, which also cancels a stop:"
            yield as_text(f"  {snooze_command(self.namespace, ['KIND', 'NAME'], today, days)}")
        if restarting := sorted(filter(None, kinds)):
            yield f"Annotating any {' or '.join(restarting)} restarts it, so snooze its namespace instead:"
            yield as_text(f"  {snooze_command(self.namespace, ['namespace', self.namespace], today, days)}")
        if cap is not None:
            yield f"A date more than {words.counted(cap.days, 'day')} ahead does not hold off a stop."
        yield as_text(f"For the reasons behind a figure: recommend explain NAME -n {self.namespace}")


def messages_of(
    report: Report,
    namespaces: Sequence[str],
    already_sent: Container[str],
    ever_sent: Container[str] = (),
    settings: Settings | None = None,
) -> list[Message]:
    """Makes one message for each namespace and owner that has something new to hear.

    Nothing about a stop is said twice, since its grace period runs from the delivery. Nor is a new size.
    """
    by_owner: dict[tuple[str, str | None], list[Recommendation]] = defaultdict(list)
    once: dict[tuple[str, str | None], list[Notice]] = defaultdict(list)
    given_up = {entry.key[:3] for entry in report.recommendations if entry.was_given_up}
    settings = settings or Settings()
    for entry in report.recommendations:
        if namespaces and entry.namespace not in namespaces:
            continue
        stopped = entry.stopped_objects if entry.current.gpu else ()
        for each in stopped if entry.target or entry.pool or entry.is_hub_server else ():
            once[entry.namespace, each.owner].append(stopped_notice(entry, each))
        if entry.reclaimed_at or has_ended(entry, report):
            continue
        ignored = entry.has(FindingCode.IGNORED)
        for warned in entry.idle_objects if entry.current.gpu else ():
            if warned.stop_at and (warned.unused_hours or not ignored):  # a snooze that holds shows no hours
                once[entry.namespace, warned.owner].append(stop_notice(entry, warned, warned.stop_at))
        if not ignored and settings.automation.changes_sizes:
            once[entry.namespace, entry.owner] += resized_notices(entry, report.generated_at)
        if not (ignored or entry.stop_at or entry.key[:3] in given_up):
            by_owner[entry.namespace, entry.owner].append(entry)
    messages = []
    for namespace, owner in once | by_owner:
        unheard = (notice for notice in once[namespace, owner] if notice.key not in ever_sent)
        advice = advice_notices(
            by_owner[namespace, owner], report.generated_at, settings.automation, settings.model
        )
        notices = (*unheard, *advice)
        if new := {notice.key: notice for notice in notices if notice.key not in already_sent}:
            hub, cap = hub_of(settings.jupyterhubs, namespace), max_snooze_in(settings.automation, namespace)
            messages.append(Message(namespace, owner, tuple(new.values())[:_MOST_NOTICES], hub, cap))
    return messages
