"""Sum up `acclimate bench drift` over many sets of real streams and many models.

    python benchmarks/real_shift.py real-shift/ models/seed-0 models/seed-1 --arch resnet --calibrate

The data has a folder for each set, with `source/` and a list for each stream. A folder of models has
SET-ARCH for each set. It prints each stream's error against the frozen model's, then the mean and the worst
of the moves, of the streams whose names end in "-skewed", and of those called "home".
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

import acclimate
from acclimate.bench.calibrated import calibrated
from acclimate.bench.domains import open_data
from acclimate.cli.options import parse_method


def errors(logits: torch.Tensor, labels: np.ndarray) -> np.ndarray:
    """The error, and its mean over the classes, in per cent."""
    wrong = logits.argmax(1).numpy() != labels
    return 100 * np.array([wrong.mean(), fmean(wrong[labels == each].mean() for each in set(labels))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--arch", default="resnet")
    parser.add_argument("--method", default="auto", help="NAME[:SETTING=VALUE,...]")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--calibrate", action="store_true", help="on each set's source images")
    options = parser.parse_args()

    groups = defaultdict(list)
    for folder in (each for models in options.models for each in sorted(models.glob(f"*-{options.arch}"))):
        data = options.data / folder.name.removesuffix(f"-{options.arch}")
        model, runs = acclimate.load(folder, device="cpu"), []
        if options.calibrate:
            model = calibrated(model, data / "source", 0, fisher_images=0)
        model.network.module.register_forward_pre_hook(lambda _, x, runs=runs: runs.append(len(x[0])))
        for name, read in open_data(data, model).lists.items():
            stream, adapter = read(), model.adapter(*parse_method(options.method), 0)
            images = model.preprocessing.normalize(np.stack([*map(stream.read, range(len(stream.labels)))]))
            frozen = errors(model.network.logits(images), stream.labels)
            runs.clear()
            logits = torch.cat([adapter(batch) for batch in images.split(options.batch_size)])
            (change, balanced), cost = errors(logits, stream.labels) - frozen, sum(runs) / len(images)
            alarm = any(event.kind == "drift" for event in adapter.events)
            print(
                f"{folder} {name}: frozen {frozen[0]:.1f}, {change:+.1f} (balanced {balanced:+.1f}), "
                f"{cost:.2f} runs{', drifted' if alarm else ''}",
                flush=True,
            )
            groups["skewed" if name.endswith("-skewed") else "home" if name == "home" else "moves"].append(
                (change, cost)
            )
    for group, found in groups.items():
        changes, costs = zip(*found, strict=True)
        print(f"{group}: mean {fmean(changes):+.1f}, worst {max(changes):+.1f}, {fmean(costs):.2f} runs")


if __name__ == "__main__":
    main()
