"""The demo's material: scikit-learn's digits, and a small network that knows all but the last two."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import Tensor

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
KNOWN = 8

_SIDE = 32
_EPOCHS = 8
_MEAN, _STD = 0.3, 0.35

# A small BatchNorm CNN, written as timm's folders describe one.
_CONFIG: dict[str, Any] = {
    "architecture": "resnet10t",
    "num_classes": KNOWN,
    "label_names": NAMES[:KNOWN],
    "model_args": {"channels": [16, 32, 48, 64], "stem_width": 16, "output_stride": 8},
    "pretrained_cfg": {
        "input_size": [3, _SIDE, _SIDE],
        "crop_pct": 1.0,
        "mean": [_MEAN] * 3,
        "std": [_STD] * 3,
    },
}


class Digits(NamedTuple):
    """(N, 1, side, side) pixels from 0 to 1, and their labels."""

    pixels: Tensor
    labels: Tensor

    @classmethod
    def shuffled(cls, generator: torch.Generator) -> Self:
        digits = load_digits()
        pixels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        every = cls(F.interpolate(pixels, size=_SIDE, mode="bilinear"), torch.tensor(digits.target))
        return every.at(torch.randperm(len(pixels), generator=generator))

    def at(self, rows: Tensor | slice) -> Self:
        return type(self)(self.pixels[rows], self.labels[rows])

    def save(self, folder: Path) -> list[Path]:
        """Write each image into the sub-folder of its class."""
        frames = (self.pixels.clamp(0, 1) * 255).round().byte()[:, 0].numpy()
        files = [
            folder / NAMES[label] / f"{number:04d}.png" for number, label in enumerate(self.labels.tolist())
        ]
        for file, frame in zip(files, frames, strict=True):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(file)
        return files


def train(digits: Digits, folder: Path, seed: int) -> None:
    """Train the network, and save it as a timm folder."""
    inputs, labels = ((digits.pixels - _MEAN) / _STD).expand(-1, 3, -1, -1), digits.labels
    # timm draws the first weights from the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = timm.create_model(_CONFIG["architecture"], num_classes=KNOWN, **_CONFIG["model_args"])
        steps = [step for _ in range(_EPOCHS) for step in torch.randperm(len(inputs)).split(50)]
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(steps))
    for step in steps:
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[step]), labels[step]).backward()
        optimizer.step()
        schedule.step()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    save_file(network.state_dict(), folder / "model.safetensors")
