"""Whether a report or a plan may be applied at all."""

from datetime import datetime, timedelta

from models.errors import RightsizerError
from models.plan import Plan
from models.report import Report
from recommender.formats import words

_CLOCK_SKEW = timedelta(hours=1)
_UNTRUSTED = {
    "demo": "describes the synthetic demo cluster",
    "files": "was made from files, which do not say what runs in this cluster",
    "kruize": "was made with --policy kruize, which is for comparison only",
}


def require_trusted(document: Report | Plan, now: datetime, max_age_seconds: float) -> None:
    what = type(document).__name__.lower()
    again = "Make a new report from the cluster" + (", and a plan from it." if what == "plan" else ".")
    if why := _UNTRUSTED.get(document.source) or _UNTRUSTED.get(document.policy):
        raise RightsizerError(f"Refused: the {what} {why}.", again)
    if any(finding.code == "no-nodes" for finding in document.findings):
        raise RightsizerError(
            "Refused: the plan is for example nodes, since its report had none.",
            "Make the report with an account that can list nodes.",
        )
    if document.generated_at is None:
        raise RightsizerError(f"Refused: the {what} does not say when it was made.", again)
    if document.generated_at > now + _CLOCK_SKEW:
        raise RightsizerError(
            f"Refused: the {what} is dated {words.moment(document.generated_at)}, which is in the future.",
            "Check the clocks of this machine and of the one that made it.",
        )
    # A report made today with an old --end knows as little as one made back then.
    newest = min(document.generated_at, document.window.end if document.window else document.generated_at)
    if (now - newest).total_seconds() > max_age_seconds:
        raise RightsizerError(
            f"Refused: the {what} is stale. Its data ends at {words.moment(newest)}, "
            f"and the limit is {words.length(max_age_seconds)}.",
            f"{again} To accept older data, raise --max-age.",
        )
