"""The templates' environment. Every value is escaped, so text from a cluster or a file stays text."""

from importlib import resources

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from models.reporting import coverage
from recommender.formats import html_figures, status_words, summaries, words
from recommender.formats.entry_rows import LABELS
from recommender.formats.terminal import printable

_PACKAGE, _FOLDER = "recommender.formats", "html_templates"


def environment(*loaders: PackageLoader, **names: object) -> Environment:
    """The shared parts need some `names`, given here or when rendering.

    `svg` says whether bars may be SVG. `address_of` gives the link to an entry's details, or None. `links`,
    which may be None, has the dashboard's other addresses.
    """
    templates = Environment(
        loader=ChoiceLoader([*loaders, PackageLoader(_PACKAGE, _FOLDER)]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(
        words=words,
        status_words=status_words,
        summaries=summaries,
        figures=html_figures,
        coverage=coverage,
        **names,
    )
    templates.filters.update(prose=prose, resource=LABELS.get)
    return templates


def stylesheet() -> Markup:
    return Markup(resources.files(_PACKAGE).joinpath(_FOLDER, "parts.css").read_text("utf-8"))


def prose(message: str) -> Markup:
    """A message with its `commands` set as code."""
    parts = printable(message, lines=True).split("`")
    if len(parts) % 2 == 0:
        return Markup.escape("`".join(parts))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )


def _without_control_characters(value: object) -> object:
    return printable(value, lines=True) if type(value) is str else value
