"""Other ways to look at a frame: with its exposure mended, with its grain smoothed, and in the mirror."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.images.views import Normalization

_BRIGHTNESS = 0.42  # of a typical photograph
_POWERS = 0.5, 2.0
_NEAR = 1.2  # A power within this factor of 1 would change little.
_GRAINY = 0.25  # the noise's deviation over the frame's
_STRIDE = 4  # between the pixels that a map is judged by
_SURE = 0.8
_KEPT = 0.98  # of the mirror's record, at each look


def exposure(frame: Tensor, normalization: Normalization | None) -> float:
    """The power that takes the frame's mean to a photograph's. It is 1 if that is near, or can't be known."""
    if normalization is None or not frame.is_floating_point():
        return 1.0
    mean, std = (torch.tensor(values, device=frame.device) for values in normalization)
    level = float((frame.float().mean((0, 2, 3)) * std + mean).mean().clamp(0.01, 0.99))
    power = min(max(math.log(_BRIGHTNESS) / math.log(level), _POWERS[0]), _POWERS[1])
    return 1.0 if 1 / _NEAR < power < _NEAR else power


def expose(frame: Tensor, normalization: Normalization, power: float) -> Tensor:
    """`frame` with its pixels, from 0 to 1, raised to `power`."""
    mean, std = (frame.new_tensor(values).view(1, -1, 1, 1) for values in normalization)
    return torch.addcmul(mean, frame, std).clamp_(0, 1).pow_(power).sub_(mean).div_(std)


def smooth_grain(frame: Tensor) -> Tensor:
    """A noisy `frame` under a binomial blur of σ = 1 pixel, and any other as it is."""
    if min(frame.shape[2:]) < 2 * _STRIDE or not frame.is_floating_point():
        return frame
    blocks = frame.unfold(2, 2, _STRIDE).unfold(3, 2, _STRIDE).float().mean(1)
    # The median passes over edges. For pure noise, this difference has one of 1.35 deviations.
    if blocks.diff(dim=-1).diff(dim=-2).abs().median() / 1.35 <= _GRAINY * blocks.std():
        return frame
    frame = F.pad(frame, (2, 2, 2, 2), mode="replicate")
    for axis in (2, 3) * 4:
        length = frame.shape[axis] - 1
        frame = frame.narrow(axis, 0, length) + frame.narrow(axis, 1, length)
    return frame / 256


def sureness(logits: Tensor) -> float:
    """The mean probability of each pixel's best class."""
    return float(_sparse(logits).softmax(1).amax(1).mean())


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
        if not sided.any():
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
