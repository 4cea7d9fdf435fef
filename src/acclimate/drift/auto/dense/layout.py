"""Where in the frame each class has lately been: a prior that helps once drift has left little else.

It is the mean prediction over a coarse grid, divided by its own mean over the grid, so it favours no class.
It counts only as far as a frame's own layout agrees with it, so unrelated pictures don't sway one another.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.memory import SLOTS, View
from acclimate.images.on_device import upload

_GRID = (6, 8)
_POINTS = 4  # along each side of a cell
_HASTE = 4  # The sums fade by this power of the memory's rate.
_FLOOR = 0.02  # a chance that every class keeps in every cell
_AGREED = 0.3, 0.6  # correlations, from which the prior counts at all and in full


class Layout:
    """Keeps the sums of each class's chance in each cell."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self._sums = torch.zeros(SLOTS + 1, classes * _GRID[0] * _GRID[1], device=device)

    def apply(self, logits: Tensor, view: View) -> Tensor:
        """(N, C, h, w) `logits` with the prior added."""
        own = _coarse(logits)
        usual = (upload(view.weights[:-1], own.device) @ self._sums).view_as(own)
        ours, theirs = (
            F.normalize((each - each.mean((2, 3), keepdim=True)).flatten(1), eps=1e-8)
            for each in (own, usual)
        )
        low, high = _AGREED
        weight = (((ours * theirs).sum(1) - low) / (high - low)).clamp(0, 1)[:, None, None, None]
        usual = usual + _FLOOR * (1 + usual.sum(1, keepdim=True))
        prior = weight * (usual / usual.mean((2, 3), keepdim=True)).log()
        return logits + F.interpolate(prior, logits.shape[2:], mode="bilinear")

    def add(self, logits: Tensor, view: View) -> None:
        """Count a frame in."""
        view = view._replace(keep=view.keep**_HASTE).to(logits.device)
        self._sums = view.join(self._sums, _coarse(logits).flatten(1))

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"sums": self._sums}


def _coarse(logits: Tensor) -> Tensor:
    points = F.interpolate(logits, [_POINTS * side for side in _GRID], mode="nearest-exact")
    return F.avg_pool2d(points.softmax(1), _POINTS).contiguous()
