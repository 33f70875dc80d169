"""Picks the format. Only the one asked for is imported."""

from pydantic import BaseModel

from models.report import Report


def render(report: Report, output: str, encoding: str | None = None) -> str:
    """`encoding` is the terminal's: the table must know which characters will have to be spelt out."""
    if output in ("table", "summary"):
        from recommender.formats.table import render_summary, render_table

        return (render_table if output == "table" else render_summary)(report, encoding or "utf-8")
    if output == "markdown":
        from recommender.formats.markdown import render_markdown

        return render_markdown(report)
    if output == "csv":
        from recommender.formats.csv_rows import render_csv

        return render_csv(report)
    if output == "html":
        from recommender.formats.html_report import render_html

        return render_html(report)
    return render_value(report, output)


def render_value(value: BaseModel, output: str) -> str:
    """Any document as `json` or `yaml`. Both are ASCII, so no terminal or locale can alter them."""
    if output == "yaml":
        from recommender.formats.yaml_text import to_yaml

        return to_yaml(value.model_dump(mode="json"))
    return value.model_dump_json(indent=2, ensure_ascii=True) + "\n"
