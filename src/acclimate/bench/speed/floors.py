"""The work that a feature can't avoid, done the plain way. Each is timed on a sample, and scaled."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from acclimate.api.model import Model
from acclimate.bench.cost import plain_pass, timed

_SAMPLE_SECONDS = 1.0


class Floor(NamedTuple):
    """`seconds` is for one image."""

    name: str
    seconds: float


NOTHING = Floor("", 0)


def inference(model: Model, batch_size: int) -> Floor:
    """One pass, on tensors that are ready."""
    shape = (batch_size, model.preprocessing.channels, *model.preprocessing.size)
    run, batch = plain_pass(model.network), torch.randn(shape, device=model.network.device)
    timed(run, batch[:8])
    times: list[float] = []
    while sum(times) < _SAMPLE_SECONDS:
        times.append(timed(run, batch)[1])
    return Floor("inference", sorted(times)[(len(times) - 1) // 2] / batch_size)


def decoding(files: Sequence[Path]) -> Floor:
    """Pillow alone, on one thread, at full size."""
    start, count = time.perf_counter(), 0
    while count < len(files) and time.perf_counter() - start < _SAMPLE_SECONDS:
        with Image.open(files[count]) as image:
            image.convert("RGB")
        count += 1
    return Floor("decoding", (time.perf_counter() - start) / count)


def larger(model: Model, files: Sequence[Path], batch_size: int) -> Floor:
    """Whichever of the two takes longer."""
    return max(inference(model, min(batch_size, len(files))), decoding(files), key=lambda each: each.seconds)
