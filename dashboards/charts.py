"""Vega-Lite specifications. The colours are those of parts.css, and suit both themes."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from dashboards.series import Series
from models.quantities import GIB, MIB
from models.report import GpusOverTime, Report
from models.reporting.coverage import covered_hours
from models.size_changes import SizeChange
from models.sizes import ModelName
from models.usage.buckets import DAY_SECONDS
from models.values import Json
from models.wording import length, moment
from recommender.formats import status_words, words
from recommender.formats.html_figures import GpuHours, UsageGauge

MOST_POINTS = 480  # about one for each pixel

_USED, _FREE, _GREY = "#3b7df0", "#f0a02e", "#8792a2"
_LEVELS = {"current": (_GREY, [1, 0]), "performance": ("#14a37a", [7, 4]), "cost": ("#b060e0", [2, 3])}
_LEGEND = {
    "title": None,
    "orient": "bottom",
    "labelFontSize": 12,
    "padding": 0,
    "columns": {"expr": "width < 360 ? 2 : 3"},
}
_AMOUNT: Json = {"type": "quantitative", "title": None}
_TICKS: Json = {"tickCount": 4, "labelFlush": False}
_DAY_OR_HOUR = "utcFormat(datum.value, datum.value % 86400000 ? '%H:%M' : '%b %-d')"
_TIME = {
    "field": "time",
    "type": "temporal",
    "title": None,
    "scale": {"type": "utc"},
    "axis": {"labelExpr": _DAY_OR_HOUR, "tickCount": 6, "grid": False},
}


def usage_chart(gauge: UsageGauge, series: Series, changes: Sequence[SizeChange] = ()) -> Json:
    unit, y = _scale(gauge, series)
    thin, rows = series.thinned(MOST_POINTS), []
    known = ~np.isnan(thin.peak)
    for index in np.flatnonzero(known).tolist():
        time, peak = thin.start + index * thin.step, float(thin.peak[index])
        mean = math.nan if thin.mean is None else float(thin.mean[index])
        row: Json = {
            "time": time * 1000,
            "peak": peak / unit,
            "mean": None if math.isnan(mean) else mean / unit,
        }
        rows.append(row | {"tip": f"{_moment(time)}: {_describe(gauge, peak, mean)}"})
        if not known[index + 1 : index + 2].any():  # close the last step, then break the line
            end = {"time": (time + thin.step) * 1000}
            rows += [row | end, {"time": end["time"] + 1, "peak": None, "mean": None}]
    highest = int(np.nanargmax(thin.peak))
    top = {
        "time": (thin.start + (highest + 0.5) * thin.step) * 1000,
        "peak": float(thin.peak[highest]) / unit,
    }
    step = {"interpolate": "step-after", "color": _USED, "invalid": "break-paths-filter-domains"}
    x = _time_axis(series.start, series.end)
    peak_y, mean_y = y | {"field": "peak"}, y | {"field": "mean"}
    use: list[Json] = [
        {"mark": {"type": "area", "opacity": 0.2, **step}, "encoding": {"y": peak_y}},
        {"mark": {"type": "line", "strokeWidth": 1, "opacity": 0.6, **step}, "encoding": {"y": peak_y}},
        {"mark": {"type": "line", "strokeWidth": 1.4, **step}, "encoding": {"y": mean_y}},
        {
            "transform": [{"filter": "isValid(datum.tip)"}],
            "mark": {"type": "rule", "strokeWidth": 8, "opacity": 0},  # unseen, for the pointer
            "encoding": {"tooltip": {"field": "tip"}},
        },
    ]
    marker = _layer([top], {"type": "circle", "size": 45, "color": _USED, "opacity": 1}, x=x, y=peak_y)
    drawn = {
        "data": {"values": rows},
        "encoding": {"x": x},
        "layer": [_without_default_tooltip(layer) for layer in use],
    }
    return _chart(
        [*_levels(gauge, unit, y), *_marks(changes, series, x), marker, drawn],
        gauge.title,
        _peak(gauge, series),
    )


def daily_chart(gauge: UsageGauge, series: Series, changes: Sequence[SizeChange] = ()) -> Json:
    """Draws a box for each day. The whiskers reach the extremes: a peak is never an outlier here."""
    unit, y = _scale(gauge, series)
    rows = []
    for day, values in series.days().items():
        names = ("least", "lower", "median", "upper", "peak")
        text = ", ".join(f"{names[place]} {gauge.format(values[place])}" for place in (0, 2, 4))
        times = {
            "time": day + DAY_SECONDS * 0.2,
            "middle": day + DAY_SECONDS / 2,
            "end": day + DAY_SECONDS * 0.8,
        }
        rows.append(
            {name: value / unit for name, value in zip(names, values, strict=True)}
            | {name: time * 1000 for name, time in times.items()}
            | {"tip": f"{_moment(day)[:10]}: {text}"}
        )
    x = _time_axis(
        series.start // DAY_SECONDS * DAY_SECONDS, math.ceil(series.end / DAY_SECONDS) * DAY_SECONDS
    )
    across = {"x": _TIME, "x2": {"field": "end"}, "tooltip": {"field": "tip"}}
    whisker = {"x": x | {"field": "middle"}, "y": y | {"field": "least"}, "y2": {"field": "peak"}}
    box = {"y": y | {"field": "lower"}, "y2": {"field": "upper"}}
    layers = [
        _layer(rows, {"type": "rule", "color": _USED}, **whisker, tooltip={"field": "tip"}),
        _layer(rows, {"type": "rect", "color": _USED, "fillOpacity": 0.35, "stroke": _USED}, **across, **box),
        _layer(rows, {"type": "rule", "color": _USED, "strokeWidth": 2}, **across, y=y | {"field": "median"}),
    ]
    return _chart(
        [*_levels(gauge, unit, y), *_marks(changes, series, x), *layers],
        f"{gauge.title} by day",
        _peak(gauge, series),
    )


def trend_chart(past: Sequence[Report], model: ModelName) -> Json:
    """Draws the average number of GPUs, which unlike GPU-hours does not depend on a report's window."""
    rows = []
    for report in past:
        hours, span = GpuHours.of(report.totals, model), covered_hours(report)
        if not (span and report.window):
            continue
        end, where = report.window.end, words.counted(len(report.namespaces), "namespace")
        for name, value in (("Held", hours.held), ("Used", hours.used), ("Recoverable", hours.recoverable)):
            if value is not None:
                tip = f"{moment(end)} UTC, {where}: {words.gpus(value / span)}"
                tip += f" over the {length(span * 3600)} covered"
                rows.append({"time": end.timestamp() * 1000, "what": name, "gpus": value / span, "tip": tip})
    colours = {"domain": ["Held", "Used", "Recoverable"], "range": [_GREY, _USED, _FREE]}
    layer = _layer(
        rows,
        {"type": "line", "point": {"size": 40}, "strokeWidth": 2},
        x=_TIME,
        y=_AMOUNT | {"field": "gpus", "axis": _TICKS},
        color={"field": "what", "type": "nominal", "scale": colours, "legend": _LEGEND},
        tooltip={"field": "tip"},
    )
    return _chart([layer], "Trend", f"GPUs on average over the time covered, in {len(past)} reports")


def demand_chart(series: GpusOverTime) -> Json:
    """Draws the cards that pods held, used and waited for. An unknown step breaks its line."""
    rows, start = [], series.start.timestamp()
    for name in ("held", "used", "waiting"):
        means = getattr(series, name)
        for step, mean in enumerate((*means, *means[-1:])):  # the last one twice, to close its step
            time = start + step * series.step_seconds
            tip = f"{_moment(time)}: {words.UNKNOWN if mean is None else words.gpus(mean)} {name}"
            rows.append({"time": time * 1000, "what": name.capitalize(), "gpus": mean, "tip": tip})
    colours = {"domain": ["Held", "Used", "Waiting"], "range": [_GREY, _USED, _FREE]}
    layer = _layer(
        rows,
        {
            "type": "line",
            "interpolate": "step-after",
            "strokeWidth": 2,
            "invalid": "break-paths-filter-domains",
        },
        x=_TIME,
        y=_AMOUNT | {"field": "gpus", "axis": _TICKS},
        color={"field": "what", "type": "nominal", "scale": colours, "legend": _LEGEND},
        tooltip={"field": "tip"},
    )
    return _chart([layer], "Held, used and waiting", "GPUs on average; a slice is its share of a card")


def _time_axis(start: float, end: float) -> Json:
    domain = [datetime.fromtimestamp(seconds, UTC).isoformat() for seconds in (start, end)]
    return _TIME | {"scale": {"type": "utc", "domain": domain}}


def _scale(gauge: UsageGauge, series: Series) -> tuple[float, Json]:
    """Picks the unit that values are drawn in, and an axis with room for both the peak and every size."""
    top = max(gauge.top, float(np.nanmax(series.peak)))
    unit, suffix = {"gpu": (0.01, "%"), "cpu": (1, " cores")}.get(gauge.name) or (
        (GIB, "Gi") if top > 2 * GIB else (MIB, "Mi")
    )
    axis = _TICKS | {"labelExpr": f"format(datum.value, '~g') + '{suffix}'", "minExtent": 40}
    scale = {"domain": [0, top * 1.06 / unit], "nice": False}
    return unit, _AMOUNT | {"axis": axis, "scale": scale}


def _levels(gauge: UsageGauge, unit: float, y: Json) -> list[Json]:
    """Draws a line for each size, and the legend that names them."""
    rows = [{"size": level.value / unit, "tip": f"{level.whose} {level.text}"} for level in gauge.levels]

    def by_size(styles: Sequence[object]) -> Json:
        scale = {"domain": [row["tip"] for row in rows], "range": styles}
        return {"field": "tip", "type": "nominal", "scale": scale, "legend": _LEGEND}

    lines = _layer(
        rows,
        {"type": "rule", "strokeWidth": 2},
        y=y | {"field": "size"},
        color=by_size([_LEVELS[level.whose][0] for level in gauge.levels]),
        strokeDash=by_size([_LEVELS[level.whose][1] for level in gauge.levels]),
        tooltip={"field": "tip"},
    )
    return [lines] if rows else []


def _marks(changes: Sequence[SizeChange], series: Series, x: Json) -> list[Json]:
    """Draws a line at each change of size, and names the last. More labels would overlap."""
    rows = []
    for change in changes:
        if series.start <= (time := change.at.timestamp()) <= series.end:
            moved = ", ".join(f"{before} → {after}" for before, after in status_words.moves(change))
            rows.append({"time": time * 1000, "tip": f"{_moment(time)}: {moved}"})
    rule = {"type": "rule", "color": _FREE, "strokeWidth": 2}
    label = {
        "type": "text",
        "text": "resized",
        "color": _GREY,
        "align": "right",
        "baseline": "bottom",
        "dy": -2,
    }
    tip = {"field": "tip"}
    marks = [_layer(rows, rule, x=x, tooltip=tip), _layer(rows[-1:], label, x=x, y={"value": 0}, tooltip=tip)]
    return marks if rows else []


def _layer(rows: Sequence[Json], mark: Json, **encoding: object) -> Json:
    return _without_default_tooltip({"data": {"values": rows}, "mark": mark, "encoding": encoding})


def _without_default_tooltip(layer: Json) -> Json:
    """Turns off the tooltip of raw fields that Streamlit adds, and the ARIA label on each of many marks."""
    return layer | {"mark": layer["mark"] | {"tooltip": None, "aria": False}}


def _chart(layers: Sequence[Json], title: str, subtitle: str) -> Json:
    """Joins layers into a chart. The title and legend are part of it, so they stay on a full screen."""
    return {
        "title": {"text": title, "subtitle": subtitle, "fontSize": 15, "subtitleColor": _GREY, "offset": 10},
        "description": f"{title}: {subtitle}",
        "height": 280,
        "background": "transparent",
        "layer": layers,
    }


def _peak(gauge: UsageGauge, series: Series) -> str:
    """Names the highest value that is drawn. The report's own peak may be a share of an earlier device."""
    of = f" of the {gauge.share_of} held now" if gauge.share_of else ""
    return f"peak {gauge.format(float(np.nanmax(series.peak)))}{of}"


def _describe(gauge: UsageGauge, peak: float, mean: float) -> str:
    return f"peak {gauge.format(peak)}" + ("" if math.isnan(mean) else f", mean {gauge.format(mean)}")


def _moment(epoch_seconds: float) -> str:
    return f"{moment(datetime.fromtimestamp(epoch_seconds, UTC))} UTC"
