"""Picks the format. Only the one asked for is imported."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

from pydantic import BaseModel

from models.devices.catalog import Catalog, load_catalog
from models.report import Report


def render(report: Report, output: str, encoding: str | None = None, catalog: Catalog | None = None) -> str:
    """Writes a report. `encoding` is the terminal's, since the table spells out the characters it lacks."""
    if output == "csv":
        from recommender.formats.csv_rows import render_csv

        return render_csv(report)
    if output in ("json", "yaml"):
        return render_value(report, output)
    from models.planning.planner import outlook

    catalog = catalog or load_catalog()
    with solver_silenced():
        plan = outlook(report, "performance", catalog)
    if output == "html":
        from recommender.formats.html_pages import render_html

        return render_html(report, plan, catalog)
    from recommender.formats.table import render_table

    return render_table(report, plan, output, encoding or "utf-8")


def render_value(value: BaseModel, output: str) -> str:
    """Writes any document as `json` or `yaml`. Both are ASCII, so no terminal or locale can alter them."""
    if output == "yaml":
        from recommender.formats.yaml_text import to_yaml

        return to_yaml(value.model_dump(mode="json"))
    return value.model_dump_json(indent=2, ensure_ascii=True) + "\n"


@contextlib.contextmanager
def solver_silenced() -> Iterator[None]:
    """Discards what the solver prints straight from C++, whatever it is told, as it would mar the output."""
    sys.stdout.flush()
    saved, sink = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 1)
    try:
        yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        os.close(sink)
