"""`acclimate bench gpu`."""

from typing import Annotated

import typer

from acclimate.cli import options
from acclimate.cli.console import progress_bar, say, show_json, show_table
from acclimate.errors import AcclimateError


def gpu(
    batch_size: options.BatchSize = 64,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps of each kind.")] = 20,
    small: Annotated[bool, typer.Option("--small", help="Use tiny networks, to see that it runs.")] = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Time adapting, learning and a site's steps on a GPU. It needs no data and no weights."""
    from acclimate.bench import gpu as bench
    from acclimate.models.network import resolve_device

    place = resolve_device(device)
    if place.type == "cpu" and device == "auto":
        raise AcclimateError("There is no CUDA GPU here. To time the CPU instead, pass --device cpu.")
    setup = bench.setup(place)
    sizes, results = bench.SMALL if small else bench.FULL, []
    with progress_bar("Timing", bench.ROWS) as advance:
        for result in bench.Benchmark(sizes, place, batch_size=batch_size, steps=steps, seed=seed).run():
            results.append(result)
            advance(1)
    if as_json:
        stated = {"batch_size": batch_size, "steps": steps, "small": small, "seed": seed}
        show_json({"setup": setup | stated, "results": [each._asdict() for each in results]})
        return
    rows = [
        [job, step, network, f"{milliseconds:.1f}", f"{passes:.2f}", f"≤ {aim:g}" if aim else ""]
        for job, step, network, milliseconds, passes, aim in results
    ]
    show_table([["job", "step", "network", "ms a batch", "passes", "aim"], *rows], names=3)
    say(f"On {setup['name']}, in {setup['precision']}. A pass is eager float32 inference.")
