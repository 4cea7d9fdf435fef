"""Compare the adapted model with the frozen one on a few of the same images, without labels.

Two things are measured for each: sureness, the mean of ‖p‖², and sameness, the mean of p·p′ between
different images. Their difference is how much the predictions tell images apart, which falls with accuracy.
It also falls when a stream of one class is classified better, so it is never read alone.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from acclimate.drift.auto.credit import Credit

Verdict = Literal["fine", "frozen collapsed", "collapsed", "worse"]

_RATE = 1 / 24  # a share of the images
_LIFE = 32  # comparisons that the sums span
_FEWEST = 10
_ERRORS = 2.5  # standard errors
_EXCUSED = 0.5
_COLLAPSE = 0.2  # a gap in sameness


class Watch:
    """Keeps fading sums, on the CPU. Row 0 is the adapted model's, and row 1 the frozen one's."""

    def __init__(self, classes: int) -> None:
        self._chances = torch.zeros(2, classes)  # Σ w·p
        self._own = torch.zeros(3)  # Σ w²·‖p‖² for each model, and Σ w²
        self._gaps = torch.zeros(3)  # Σ w, Σ w·d and Σ w·d², d being the gap in sureness
        self._credit = Credit()

    def compare(self, logits: Tensor, frozen: Callable[[Tensor], Tensor]) -> bool:
        """Run `frozen(rows)` on the images that are due. Returns whether any were."""
        rows = self._credit.take(_RATE, logits)
        if not (count := len(rows)):
            return False
        chances = torch.stack([logits[rows], frozen(rows)]).softmax(2).cpu()
        sureness = torch.cat([chances.square().sum(2), chances.new_ones(1, count)])
        gap, keep = sureness[0] - sureness[1], (1 - 1 / _LIFE) ** count
        self._chances = keep * self._chances + chances.sum(1)
        self._own = keep**2 * self._own + sureness.sum(1)
        self._gaps = keep * self._gaps + torch.stack([sureness[2], gap, gap**2]).sum(1)
        return True

    def verdict(self, concentration: float) -> Verdict:
        """What the comparisons show so far, given the adapted stream's `concentration`."""
        count, total, square = self._gaps.tolist()
        if count < _FEWEST:
            return "fine"
        gap = total / count
        margin = 0.02 + _ERRORS * (max(square / count - gap**2, 0) * float(self._own[2])) ** 0.5 / count
        adapted, frozen = (self._chances.square().sum(1) - self._own[:2]) / (count**2 - self._own[2])
        # A collapsed model can be surer than a sound one, so its sameness counts against it.
        if gap < -margin - _EXCUSED * max(float(frozen - adapted), 0):
            return "worse"
        # On a stream that really is one class, the frozen model leans to that class too.
        ours, theirs = self._chances[:, self._chances[0].argmax()]
        if min(concentration, adapted - frozen) > _COLLAPSE and theirs < ours / 4:
            return "collapsed"
        return "frozen collapsed" if frozen - adapted > _COLLAPSE else "fine"

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"chances": self._chances, "own": self._own, "gaps": self._gaps, "credit": self._credit.value}
