"""One pass of `reconcile`, for a terminal or a pod's log."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from models.outcomes import Outcome, Pass, Phase
from models.refusals import Code
from models.wording import counted, moment, some
from recommender.formats.terminal import printable

_NOT_WORTH_A_LINE = (Code.NOTHING_TO_DO, Code.GONE)


def render_pass(record: Pass) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(record))


def _lines(record: Pass) -> Iterator[str]:
    actions = (
        ", ".join(record.actions) or "no action is enabled; name some under [automation] in the settings"
    )
    yield f"Pass at {moment(record.started_at)} UTC: {actions}."
    yield from record.summary
    left = [each for each in record.outcomes if each.phase in (Phase.REFUSED, Phase.UNCHANGED)]
    taken = [each for each in record.outcomes if each.phase not in (Phase.REFUSED, Phase.UNCHANGED)]
    yield from _section("Stuck", record.stuck)
    taken = [each for each in taken if each not in record.stuck]
    yield from _section("Would do", [each for each in taken if each.phase == Phase.PROPOSED])
    yield from _section("Done or under way", [each for each in taken if each.phase != Phase.PROPOSED])
    yield from _section("Left for Git", [each for each in left if each.patch])
    yield from _left_alone([each for each in left if not each.patch and each.code not in _NOT_WORTH_A_LINE])
    if record.dry_run:
        yield from ("", "Dry run; nothing was changed or sent. Add --yes to go ahead.")


def _section(title: str, outcomes: Sequence[Outcome]) -> Iterator[str]:
    yield from ("", f"{title}:") if outcomes else ()
    if published := [each for each in outcomes if each.action == "publish" and not each.code]:
        yield f"  publish {counted(len(published), 'SizeRecommendation')}"
    for each in (each for each in outcomes if each.action != "publish" or each.code):
        yield f"  {each.action} {_name(each)}: {each.phase}"
        waits = f"It waits for {each.waits_for}." if each.waits_for and each.phase != Phase.PROPOSED else ""
        yield from (
            f"    {line}" for line in (*each.diff, *each.notes, each.message, waits, each.fix) if line
        )


def _left_alone(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yields each reason once, with all that it holds for."""
    reasons: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for each in outcomes:
        reasons[each.action, each.code or "", each.message, each.fix].append(_name(each))
    yield from ("", "Left alone:") if reasons else ()
    for (action, code, message, fix), names in sorted(reasons.items()):
        yield f"  {action} {some(names)}: {code}"
        yield f"    {message} {fix}".rstrip()


def _name(outcome: Outcome) -> str:
    return f"{outcome.kind} {'/'.join(filter(None, (outcome.namespace, outcome.name)))}"
