"""The HTML report of a run."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from acclimate import __version__
from acclimate.api.summary import Summary
from acclimate.report import SIGNATURE, chart
from acclimate.report.facts import pairs
from acclimate.store import atomic_write


def write_report(path: Path, summary: Summary) -> None:
    """Write one page that loads nothing from outside."""
    totals = summary.to_dict()
    curves = {}
    if totals["labelled"]:
        frozen = [] if totals["frozen_accuracy"] is None else [("frozen_accuracy", chart.FROZEN)]
        curves["Accuracy"] = [*frozen, ("accuracy", chart.ADAPTED)]
    if summary.bins:
        curves["Confidence"] = [("mean_confidence", chart.ADAPTED)]
    charts = {
        title: chart.draw(summary.bins, summary.start, lines, totals["events"])
        for title, lines in curves.items()
    }
    templates = Environment(
        loader=PackageLoader("acclimate.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"percent": "{:.1%}".format, "grouped": "{:,}".format, "pairs": pairs}
    page = templates.get_template("report.html").render(
        totals,
        signature=SIGNATURE,
        version=__version__,
        colours=chart,
        charts=charts,
        settings=summary.adapter.settings.model_dump(mode="json") if summary.adapter else {},
        predicted=summary.predicted.most_common(10),
        failures=summary.failures,
    )
    with atomic_write(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))
