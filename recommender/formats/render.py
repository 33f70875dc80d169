"""Picks the format. Only the one asked for is imported."""

from pydantic import BaseModel

from models.report import Report


def render(report: Report, output: str, encoding: str | None = None) -> str:
    """Writes a report. `encoding` is the terminal's, since the table spells out the characters it lacks."""
    if output in ("table", "summary", "markdown"):
        from recommender.formats.table import render_table

        return render_table(report, output, encoding or "utf-8")
    if output == "csv":
        from recommender.formats.csv_rows import render_csv

        return render_csv(report)
    if output == "html":
        from recommender.formats.html_pages import render_html

        return render_html(report)
    return render_value(report, output)


def render_value(value: BaseModel, output: str) -> str:
    """Writes any document as `json` or `yaml`. Both are ASCII, so no terminal or locale can alter them."""
    if output == "yaml":
        from recommender.formats.yaml_text import to_yaml

        return to_yaml(value.model_dump(mode="json"))
    return value.model_dump_json(indent=2, ensure_ascii=True) + "\n"
