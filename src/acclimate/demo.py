"""The whole product in a minute, offline: train on scikit-learn's digits, let them drift, and adapt."""

import csv
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import Tensor

from acclimate.api.creation import init
from acclimate.api.summary import Summary, Tally
from acclimate.errors import AcclimateError
from acclimate.models.network import resolve_device
from acclimate.report.page import write_report

_MARK = ".acclimate-demo"
_SIDE = 32
_TRAINING_IMAGES = 1100
_EPOCHS = 8
_MEAN, _STD = 0.3, 0.35

# A small BatchNorm CNN, written as timm's folders describe one.
_CONFIG: dict[str, Any] = {
    "architecture": "resnet10t",
    "num_classes": 10,
    "label_names": ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"],
    "model_args": {"channels": [16, 32, 48, 64], "stem_width": 16, "output_stride": 8},
    "pretrained_cfg": {
        "input_size": [3, _SIDE, _SIDE],
        "crop_pct": 1.0,
        "mean": [_MEAN] * 3,
        "std": [_STD] * 3,
    },
}

# Each takes pixels from 0 to 1, and unit noise of their shape.
_CONDITIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "clear": lambda pixels, noise: pixels,
    "haze": lambda pixels, noise: 0.6 * pixels + 0.3,
    "fog": lambda pixels, noise: 0.35 * pixels + 0.5 + 0.01 * noise,
    "night": lambda pixels, noise: 0.25 * pixels + 0.03 * noise,
    "clear again": lambda pixels, noise: pixels,
}


def run(out: Path, *, seed: int, device: str, say: Callable[[str], None]) -> tuple[Summary, dict[str, Tally]]:
    """Write model/, images/, stream.csv and report.html in `out`. Returns totals, and each condition's."""
    place = resolve_device(device)
    _claim(out)
    generator = torch.Generator().manual_seed(seed)
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=generator)
    pixels = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    pixels = F.interpolate(pixels, size=_SIDE, mode="bilinear")
    labels = torch.tensor(digits.target)[order]

    say(f"Training a small network on {_TRAINING_IMAGES:,} clear digits.")
    weights = _train(pixels[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES], seed)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "digits")
        source.mkdir()
        (source / "config.json").write_text(json.dumps(_CONFIG))
        save_file(weights, source / "model.safetensors")
        model = init(source, out / "model", force=True, device=place)

    say(f"Streaming the other digits through: {', '.join(_CONDITIONS)}. The adapter sees no labels.")
    listing = _write_stream(out, pixels[_TRAINING_IMAGES:], labels[_TRAINING_IMAGES:], generator)
    by_condition = {name: Tally() for name in _CONDITIONS}
    with model.stream(seed=seed) as stream:
        summary = Summary(model.card.name, stream.adapter)
        for rows in stream.iter_adapt(listing, compare=True):
            summary.add(rows)
            for row in rows:
                by_condition[Path(row.path).parent.name.replace("-", " ")].add(row)
    write_report(out / "report.html", summary)
    return summary, by_condition


def _claim(out: Path) -> None:
    if out.exists() and not (out / _MARK).exists() and (not out.is_dir() or any(out.iterdir())):
        raise AcclimateError(
            f"'{out}' exists, and the demo didn't make it. Give --out a new or empty folder."
        )
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARK).touch()


def _train(pixels: Tensor, labels: Tensor, seed: int) -> dict[str, Tensor]:
    inputs = ((pixels - _MEAN) / _STD).expand(-1, 3, -1, -1)
    # timm draws the first weights from the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = timm.create_model(_CONFIG["architecture"], num_classes=10, **_CONFIG["model_args"])
        steps = [step for _ in range(_EPOCHS) for step in torch.randperm(len(inputs)).split(50)]
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(steps))
    for step in steps:
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[step]), labels[step]).backward()
        optimizer.step()
        schedule.step()
    return network.state_dict()


def _write_stream(out: Path, pixels: Tensor, labels: Tensor, generator: torch.Generator) -> Path:
    """Save the images under each condition in turn, and a list of them in that order."""
    lines = [("path", "label")]
    for name, change in _CONDITIONS.items():
        folder = Path("images", name.replace(" ", "-"))
        (out / folder).mkdir(parents=True, exist_ok=True)
        changed = change(pixels, torch.randn(pixels.shape, generator=generator))
        frames = (changed.clamp(0, 1) * 255).round().byte()[:, 0].numpy()
        for position, index in enumerate(torch.randperm(len(frames), generator=generator).tolist()):
            file = folder / f"{position:04d}.png"
            Image.fromarray(frames[index]).save(out / file)
            lines.append((file.as_posix(), _CONFIG["label_names"][labels[index]]))
    with (out / "stream.csv").open("w", newline="") as listing:
        csv.writer(listing).writerows(lines)
    return out / "stream.csv"
