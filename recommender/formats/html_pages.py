"""Writes a report or a status as one HTML file with no script, and sets up the templates for the dashboard.

Every value is escaped, so text from a cluster or a file stays text.
"""

from importlib import resources

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from models.devices.catalog import Catalog
from models.plan import Plan
from models.report import Report
from models.reporting import coverage, priorities
from recommender.formats import cards, html_figures, remedies, status_words, summaries, words
from recommender.formats.entry_rows import LABELS
from recommender.formats.terminal import printable

# Every entry has its row. Charts for thousands would make a file too large to mail.
MOST_DETAILED = 200
STYLESHEET = Markup(resources.files(__package__).joinpath("html_templates/parts.css").read_text("utf-8"))


def render_html(report: Report, plan: Plan | None, catalog: Catalog) -> str:
    entries = priorities.most_recoverable_first(report.recommendations, "performance")
    addresses = {entry.key: f"#entry-{number}" for number, entry in enumerate(entries[:MOST_DETAILED], 1)}
    return render_file(
        "report.jinja",
        report=report,
        entries=entries,
        model="performance",
        catalog=catalog,
        outlook=plan,
        address_of=lambda entry, _: addresses.get(entry.key),
        most_detailed=MOST_DETAILED,
    )


def render_file(template: str, **values: object) -> str:
    text = _FILES.get_template(template).render(stylesheet=STYLESHEET, **values)
    return text.encode("ascii", "xmlcharrefreplace").decode() + "\n"  # no locale can then alter it


def environment(*loaders: PackageLoader, **names: object) -> Environment:
    """Makes the environment of the shared parts. They need three `names`, given here or when rendering.

    `svg` says whether bars may be SVG. `address_of` gives the link to an entry's details, or None.
    `page_url` gives the address of a page of the dashboard, and is None in a file.
    """
    templates = Environment(
        loader=ChoiceLoader([*loaders, PackageLoader("recommender.formats", "html_templates")]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(
        words=words,
        cards=cards,
        status_words=status_words,
        summaries=summaries,
        remedies=remedies,
        figures=html_figures,
        coverage=coverage,
        priorities=priorities,
        **names,
    )
    templates.filters.update(prose=prose, resource=LABELS.get)
    return templates


def prose(message: str) -> Markup:
    """Sets the `commands` in a message as code."""
    parts = printable(message, lines=True).split("`")
    if len(parts) % 2 == 0:
        return Markup.escape("`".join(parts))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )


def _without_control_characters(value: object) -> object:
    return printable(value, lines=True) if type(value) is str else value


_FILES = environment(svg=True, page_url=None)
