"""The report as one HTML file, to send to a team: inline SVG and styles, no script, nothing to fetch."""

from functools import partial

from models.devices.catalog import load_catalog
from models.report import Report
from recommender.formats.html_gauges import gauges_of
from recommender.formats.html_markup import environment, stylesheet

# Every entry has its row. Charts for thousands would make a file too large to mail.
MOST_DETAILED = 200

_TEMPLATES = environment(svg=True, links=None)


def render_html(report: Report) -> str:
    text = _TEMPLATES.get_template("report.jinja").render(
        report=report,
        model="performance",
        stylesheet=stylesheet(),
        gauges_of=partial(gauges_of, catalog=load_catalog()),
        most_detailed=MOST_DETAILED,
    )
    return text.encode("ascii", "xmlcharrefreplace").decode() + "\n"  # no locale can then alter it
