"""Other ways to look at a frame: with its exposure mended, with its grain smoothed, and in the mirror."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.rows import needed, on_rows
from acclimate.images.views import Normalization, by_channel

_BRIGHTNESS = 0.42  # of a typical photograph
_POWERS = 0.5, 2.0
_NEAR = 1.2  # A power within this factor of 1 would change little.
_GRAINY = 0.25  # the noise's deviation over the frame's
_STRIDE = 4  # between the pixels that a map is judged by
_SURE = 0.8
_KEPT = 0.98  # of the mirror's record, at each look


def exposure(frames: Tensor, normalization: Normalization | None) -> Tensor:
    """The power, (N,), that takes each frame's mean to a photograph's: 1 if that is near, or is not known."""
    if normalization is None or not frames.is_floating_point():
        return torch.ones(len(frames), device=frames.device)
    means = frames.float().mean((2, 3), keepdim=True)
    mean, std = by_channel(normalization, means)
    level = (means * std + mean).flatten(1).mean(1).clamp(0.01, 0.99)
    power = (math.log(_BRIGHTNESS) / level.log()).clamp(*_POWERS)
    return power.masked_fill((power > 1 / _NEAR) & (power < _NEAR), 1)


def expose(frames: Tensor, normalization: Normalization, power: Tensor) -> Tensor:
    """`frames` with their pixels, from 0 to 1, raised to each one's `power`."""
    mean, std = by_channel(normalization, frames)
    return torch.addcmul(mean, frames, std).clamp_(0, 1).pow_(power[:, None, None, None]).sub_(mean).div_(std)


def smooth_grain(frames: Tensor) -> Tensor:
    """The noisy `frames` under a binomial blur of σ = 1 pixel, and the others as they are."""
    if min(frames.shape[2:]) < 2 * _STRIDE or not frames.is_floating_point():
        return frames
    blocks = frames.unfold(2, 2, _STRIDE).unfold(3, 2, _STRIDE).float().mean(1)
    # The median passes over edges. For pure noise, this difference has one of 1.35 deviations.
    noise = _median(blocks.diff(dim=-1).diff(dim=-2).abs().flatten(1)) / 1.35
    return on_rows(_blur, frames, noise > _GRAINY * blocks.flatten(1).std(1))


def _median(rows: Tensor) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX has none.
        return rows.topk((rows.shape[1] + 1) // 2, largest=False).values[:, -1]
    return rows.median(1).values


def _blur(frames: Tensor) -> Tensor:
    frames = F.pad(frames, (2, 2, 2, 2), mode="replicate")
    for axis in (2, 3) * 4:
        length = frames.shape[axis] - 1
        frames = frames.narrow(axis, 0, length) + frames.narrow(axis, 1, length)
    return frames / 256


def sureness(logits: Tensor) -> Tensor:
    """The mean probability of each pixel's best class."""
    return _sparse(logits).softmax(1).amax(1).mean()


class SecondLook:
    """Averages a frame's logits with its mirror's, except for classes such as a left and a right lane.

    It keeps, for each class, the share of the frame on which both looks were sure and agreed, or disagreed.
    """

    def __init__(self, classes: int, device: torch.device) -> None:
        self._record = torch.zeros(2, classes, device=device)

    def join(self, first: Tensor, mirrored: Tensor) -> Tensor:
        """The answer from both looks' (1, C, h, w) logits. `mirrored` has been turned back."""
        chances, best = _sparse(torch.cat([first, mirrored])).softmax(1).flatten(2).max(1)
        sure, agreed = (chances > _SURE).all(0), best[0] == best[1]
        votes = torch.stack([sure & agreed, sure & ~agreed]) / len(sure)
        self._record = (self._record * _KEPT).index_add(1, best[0], votes)
        sided = self._record[1] > self._record[0] / 2
        mean = (first + mirrored) / 2
        if not needed(sided):
            return mean
        return first.where(
            sided[first.max(1, keepdim=True).indices] | sided[mirrored.max(1, keepdim=True).indices], mean
        )

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"record": self._record}


def _sparse(logits: Tensor) -> Tensor:
    stride = _STRIDE if min(logits.shape[2:]) >= 32 * _STRIDE else 1
    return logits[..., ::stride, ::stride]
