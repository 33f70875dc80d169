"""The report as one HTML file, to send to a team: inline SVG and styles, no script, nothing to fetch."""

from functools import partial

from models.devices.catalog import load_catalog
from models.report import Report
from models.reporting.cards import count_cards
from models.sizes import ModelName
from recommender.formats.html_figures import most_recoverable_first
from recommender.formats.html_gauges import gauges_of
from recommender.formats.html_markup import environment, stylesheet

# Every entry has its row. Charts for thousands would make a file too large to mail.
MOST_DETAILED = 200

_MODEL: ModelName = "performance"
_TEMPLATES = environment(svg=True, links=None)


def render_html(report: Report) -> str:
    catalog, entries = load_catalog(), most_recoverable_first(report.recommendations, _MODEL)
    addresses = {entry.key: f"#entry-{number}" for number, entry in enumerate(entries[:MOST_DETAILED], 1)}
    text = _TEMPLATES.get_template("report.jinja").render(
        report=report,
        entries=entries,
        model=_MODEL,
        cards=count_cards(report, _MODEL, catalog),
        stylesheet=stylesheet(),
        gauges_of=partial(gauges_of, catalog=catalog),
        address_of=lambda entry, _: addresses.get(entry.key),
        most_detailed=MOST_DETAILED,
    )
    return text.encode("ascii", "xmlcharrefreplace").decode() + "\n"  # no locale can then alter it
