"""`acclimate predict` and `acclimate adapt`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from acclimate.cli import options
from acclimate.cli.console import SOME_FAILED, Interruption, progress_bar, say, show_facts, show_json
from acclimate.drift import METHODS

if TYPE_CHECKING:
    from acclimate.api.rows import Row
    from acclimate.api.summary import Summary
    from acclimate.cli.output import Format


class RowFormat(StrEnum):
    csv = "csv"
    jsonl = "jsonl"


Inputs = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Images, folders, CSV lists or videos.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A .csv or .jsonl for the rows. Default: standard output.")
]
Every = Annotated[int, typer.Option(min=1, metavar="N", help="Take every Nth frame of a video.")]
StdoutFormat = Annotated[RowFormat, typer.Option("--format", help="The format of rows on standard output.")]


def predict(
    model: options.ModelName,
    inputs: Inputs,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Predict as this stream would. It is only read.")
    ] = None,
    batch_size: options.BatchSize = 64,
    every: Every = 1,
    out: Out = None,
    form: StdoutFormat = RowFormat.csv,
    force: options.Force = False,
    report: options.Report = None,
    as_json: options.AsJson = False,
    factory: options.FactoryName = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Classify images. Nothing adapts."""
    run = _Run.check(inputs, out, form, report, every=every, force=force, as_json=as_json)
    from acclimate.api.model import load
    from acclimate.api.summary import Summary

    loaded = load(model, device=device, factory=factory)
    stream = None if state is None else loaded.stream(state, seed=seed, read_only=True)
    summary = Summary(loaded.card.name, stream.adapter if stream else None)
    items = loaded.items(inputs, every=every)
    run.write_rows("Predicting", (stream or loaded).iter_predict(items, batch_size=batch_size), summary)
    run.finish(summary)


def adapt(
    model: options.ModelName,
    inputs: Inputs,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{', '.join(METHODS)}. Default: the state's own, or auto."),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Resume from this folder, and save to it.")
    ] = None,
    settings: options.Settings = None,
    batch_size: options.BatchSize = 64,
    every: Every = 1,
    out: Out = None,
    form: StdoutFormat = RowFormat.csv,
    force: options.Force = False,
    report: options.Report = None,
    as_json: options.AsJson = False,
    save_every: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How often the state is saved during the run.")
    ] = 60,
    factory: options.FactoryName = None,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Classify images in order, adapting to them without labels."""
    chosen = options.parse_settings(settings)
    run = _Run.check(inputs, out, form, report, every=every, force=force, as_json=as_json)
    from acclimate.api.model import load
    from acclimate.api.summary import Summary

    loaded = load(model, device=device, factory=factory)
    with loaded.stream(state, method, seed=seed, save_every=save_every, read_only=False, **chosen) as stream:
        summary = Summary(loaded.card.name, stream.adapter)
        items = loaded.items(inputs, every=every)
        run.write_rows("Adapting", stream.iter_adapt(items, batch_size=batch_size, compare=True), summary)
    run.finish(summary)


@dataclass
class _Run:
    """Where a run's rows, summary and report go."""

    total: int
    fields: frozenset[str]
    out: Path | None
    form: "Format"
    report: Path | None
    as_json: bool
    exit_status: int = 0

    @classmethod
    def check(
        cls,
        inputs: list[str],
        out: Path | None,
        form: RowFormat,
        report: Path | None,
        *,
        every: int,
        force: bool,
        as_json: bool,
    ) -> "_Run":
        """Refuse bad inputs and outputs, before the seconds that loading a model takes."""
        from acclimate.cli.output import check_outputs
        from acclimate.images.inputs import overview

        total, fields = overview(inputs, every=every)
        check_outputs(out, report, inputs, force=force)
        if out is None and as_json:
            return cls(total, fields, out, "json", report, as_json)
        lines = out.suffix.lower() == ".jsonl" if out else form is RowFormat.jsonl
        return cls(total, fields, out, "jsonl" if lines else "csv", report, as_json)

    def write_rows(self, title: str, batches: Iterator[list["Row"]], summary: "Summary") -> None:
        """Write every batch, or stop after the one in hand when interrupted."""
        from acclimate.cli.output import RowWriter

        on_screen = self.out is None and sys.stdout.isatty()
        with (
            Interruption() as interruption,
            RowWriter(self.out, self.form, self.fields) as writer,
            progress_bar(title, self.total, hidden=on_screen) as advance,
        ):
            for rows in batches:
                writer.write(rows)
                summary.add(rows)
                advance(len(rows))
                if interruption.exit_status:
                    break
            if self.form == "json":
                writer.finish(summary.to_dict())
        self.exit_status = interruption.exit_status

    def finish(self, summary: "Summary") -> None:
        """Write the report, print the summary and exit."""
        from acclimate.report.facts import run_facts

        totals = summary.to_dict()
        if self.exit_status:
            say(f"Interrupted after {totals['images']} of {self.total} inputs. The rows so far are kept.")
        if self.report is not None:
            from acclimate.report.page import write_report

            write_report(self.report, summary)
        if not self.as_json:
            written = [(name, path) for name, path in (("Rows", self.out), ("Report", self.report)) if path]
            show_facts([*run_facts(summary), *written], stderr=True)
        elif self.out is not None:
            show_json(totals)
        raise typer.Exit(self.exit_status or (SOME_FAILED if summary.failed else 0))
