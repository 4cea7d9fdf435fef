"""Run a method over a stream, scoring each prediction as it is made."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import numpy as np
from torch import Tensor

from acclimate.api.model import Model
from acclimate.bench.cost import PeakMemory, plain_pass, timed
from acclimate.bench.streams import Frame

_TIMED_SHARE = 8  # The plain model runs beside every so many batches.
_MB = 2**20


@dataclass(frozen=True)
class Entry:
    """A row of the table: a method with its settings, under the name that the user wrote."""

    name: str
    method: str
    settings: Mapping[str, Any]


def run(
    model: Model,
    entry: Entry,
    frames: Sequence[Frame],
    batch_size: int,
    seed: int,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """One run's figures. Errors are in percent; the overall error is the mean over the stream's parts."""

    def batch_at(start: int) -> Tensor:
        pixels = np.stack([frame.pixels() for frame in frames[start : start + batch_size]])
        return model.preprocessing.normalize(pixels).to(model.network.device)

    adapter, plain = model.adapter(entry.method, entry.settings, seed), plain_pass(model.network)
    # Neither side should pay for first-use imports and kernels.
    first = batch_at(0)
    plain(first)
    with PeakMemory() as memory:
        adapter.step(first)
    adapter.reset()

    guesses: list[int] = []
    spent, plain_costs = 0.0, []
    for number, start in enumerate(range(0, len(frames), batch_size)):
        batch = batch_at(start)
        if number % _TIMED_SHARE == 0 and len(batch) == len(first):
            plain_costs.append(timed(plain, batch)[1] / len(batch))
        logits, seconds = timed(adapter.step, batch)
        spent += seconds
        guesses += logits.argmax(1).tolist()
        advance(len(batch))

    return _errors(frames, guesses) | {
        "seed": seed,
        "passes": spent / len(frames) / fmean(plain_costs),
        "images_per_second": len(frames) / spent,
        "peak_mb": memory.peak / _MB,
        "state_mb": sum(value.nbytes for value in adapter.state_dict().values()) / _MB,
        "events": dict(Counter(event.kind for event in adapter.events)),
    }


def _errors(frames: Sequence[Frame], guesses: Sequence[int]) -> dict[str, Any]:
    parts: dict[str, list[bool]] = {}
    rare = []
    for frame, guess in zip(frames, guesses, strict=True):
        if not frame.blank:
            parts.setdefault(frame.part, []).append(guess != frame.label)
        if frame.rare:
            rare.append(guess != frame.label)
    by_part = {part: 100 * fmean(wrong) for part, wrong in parts.items()}
    return {
        "error": fmean(by_part.values()),
        "rare_error": 100 * fmean(rare) if rare else None,
        "parts": by_part,
    }


def summarize(stream: str, entry: Entry, images: int, runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The mean of one method's runs on one stream. `spread` is the error's standard deviation over seeds."""
    errors = [each["error"] for each in runs]
    rare = [each["rare_error"] for each in runs if each["rare_error"] is not None]
    return {
        "stream": stream,
        "method": entry.name,
        "images": images,
        "error": fmean(errors),
        "spread": stdev(errors) if len(runs) > 1 else None,
        "rare_error": fmean(rare) if rare else None,
        "passes": fmean(each["passes"] for each in runs),
        "peak_mb": max(each["peak_mb"] for each in runs),
        "parts": {part: fmean(each["parts"][part] for each in runs) for part in runs[0]["parts"]},
        "runs": list(runs),
    }
