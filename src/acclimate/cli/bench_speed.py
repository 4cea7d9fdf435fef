"""`acclimate bench speed`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from acclimate.bench.speed import CASES
from acclimate.cli import options
from acclimate.cli.console import progress_bar, say, show_json, show_table
from acclimate.store import atomic_write

_COLUMNS = {
    "count": ("count", ","),
    "seconds": ("seconds", ".2f"),
    "floor": ("floor", ""),
    "ratio": ("× floor", ".2f"),
    "growth": ("growth", ".1f"),
    "peak_mb": ("peak MB", ".0f"),
}


def speed(
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"{', '.join(CASES)}. Repeatable. Default: all.")
    ] = None,
    scale: Annotated[float, typer.Option(min=0, max=10, help="Multiplies the number of inputs.")] = 1,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A timm model for `script`. Default: a random ResNet-18."),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Class folders for `script`. Default: generated ones.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Gets speed.json.")] = Path("acclimate-bench"),
    force: options.Force = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Time every feature through Python, the command line and HTTP, beside plain inference or decoding."""
    from acclimate.bench import speed as bench

    file, cases = out / "speed.json", list(dict.fromkeys(case or CASES))
    options.refuse_existing(file, force=force)
    bench.check(cases)

    from acclimate.bench.machine import machine
    from acclimate.bench.speed.timer import Timer
    from acclimate.models.network import resolve_device

    place = resolve_device(device)
    results: list[dict[str, Any]] = []
    record = {"setup": {"scale": scale, "seed": seed} | machine(place), "results": results}
    with progress_bar("Timing", len(cases)) as advance:
        for name in cases:
            with TemporaryDirectory() as folder:
                timer = Timer(Path(folder), place, scale, seed, model, images)
                bench.run(name, timer)
            results += [{"case": name} | each for each in timer.results]
            # After every case, so that an interrupted benchmark keeps what it has.
            with atomic_write(file, "w") as written:
                json.dump(record, written, indent=1)
            advance(1)
    if as_json:
        show_json(record)
    else:
        _show(results)
    say(f"Saved {file}")


def _show(results: Sequence[Mapping[str, Any]]) -> None:
    rows = [["case", "feature", "through", *(title for title, _ in _COLUMNS.values())]]
    for result in results:
        figures = (format(result[key], form) if key in result else "" for key, (_, form) in _COLUMNS.items())
        rows.append([result["case"], result["feature"], result["interface"], *figures])
    show_table(rows, names=3)
    for result in (each for each in results if "agreement" in each):
        line = "{feature}: {agreement:.1%} of the labels are the script's".format(**result)
        if result["accuracy"] is not None:
            line += "; accuracy {accuracy:.1%}, and the script's {script_accuracy:.1%}".format(**result)
        print(line)
