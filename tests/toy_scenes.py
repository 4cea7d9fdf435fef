"""A toy world for segmenters: frames tiled with stripes, whose direction makes each pixel's class."""

import functools

import torch
import torch.nn.functional as F
import toys
from torch import nn

CLASSES = ["upright", "level", "fine"]
NORMALIZATION = toys.NORMALIZATION
_STRIPES = ((0, 2.5), (90, 2.5), (0, 5.5))


def scenes(count, seed):
    """Normalised (N, 3, 32, 48) frames of 2 × 3 tiles, and their (N, 32, 48) masks."""
    labels = torch.randint(3, (count, 2, 3), generator=torch.Generator().manual_seed(seed))
    tiles = toys.stripes(labels.flatten(), seed, _STRIPES).unflatten(0, labels.shape)
    frames = tiles.permute(0, 3, 1, 4, 2, 5).reshape(count, 3, 2 * toys.SIDE, 3 * toys.SIDE)
    return frames, labels.repeat_interleave(toys.SIDE, 1).repeat_interleave(toys.SIDE, 2)


def build(outputs=3, kernel=1):
    torch.manual_seed(0)
    layers = []
    for before, after, stride in ((3, 8, 1), (8, 8, 2), (8, 12, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    head = nn.Conv2d(12, outputs, kernel, padding=kernel // 2)
    return nn.Sequential(*layers, head, nn.Upsample(scale_factor=4, mode="bilinear")).eval()


@functools.cache
def trained():
    """A network that gets most pixels of clean frames right. Tests must leave it as it is."""
    model = build().train()
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for step in range(60):
        frames, masks = scenes(6, 1000 + step)
        optimizer.zero_grad()
        F.cross_entropy(model(frames), masks).backward()
        optimizer.step()
    return model.eval()


def accuracy(model, frames, masks):
    """The share of the pixels that `model`, a network or an adapter, gets right, one frame at a time."""
    with torch.no_grad():
        return float(
            (torch.cat([model(frame) for frame in frames.split(1)]).argmax(1) == masks).float().mean()
        )
