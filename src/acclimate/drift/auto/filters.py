"""For networks that store no statistics: mend the image, where the network's response shows that it helps.

Three filters can each be on or off. Now and then an image is run again with one of them switched, and the
difference in the logits' energy, log Σ exp(z) − mean z, is summed over the images that look alike. A filter
is on while that difference is clearly positive. One class may like a filter for reasons of its own, so the
bar rises with the concentration of the predictions that the filter leads to.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.concentration import class_directions, directions
from acclimate.drift.auto.credit import Credit
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.rows import needed, on_rows
from acclimate.images.views import Normalization
from acclimate.models.losses import energy
from acclimate.models.network import Network

NAMES = ("denoise", "sharpen", "stretch")

_BAR = 0.05  # on the mean difference over its root mean square
_TRIAL_RATE, _SETTLED_TRIAL_RATE = 0.4, 0.06  # a share of the images, while and once no filter is in doubt
_SLOWER = 0.5  # trials are scarcer than images, so their sums fade by this power of the rate
_CONTRAST = 0.24  # the deviation of a typical photograph's pixels
_MOST_GAIN = 32
_GOLDEN = 0.618034  # steps of this size cover the unit interval evenly


def denoise(batch: Tensor) -> Tensor:
    """A separable 3×3 median, against specks, and a 3×3 mean, against grain."""
    batch = F.pad(batch, (2, 2, 2, 2), mode="replicate")
    for axis in (2, 3):
        first, second, third = batch.unfold(axis, 3, 1).unbind(-1)
        batch = third.clamp(first.minimum(second), first.maximum(second))
    for axis in (2, 3):
        first, second, third = batch.unfold(axis, 3, 1).unbind(-1)
        batch = first.add(second).add_(third).div_(3)
    return batch


def sharpen(batch: Tensor) -> Tensor:
    """An unsharp mask whose radius is a fiftieth of the side."""
    size = batch.shape[2:]
    coarse = F.interpolate(batch, [min(side // 2 + 1, 28) for side in size], mode="bilinear", antialias=True)
    return F.interpolate(coarse, size, mode="bilinear").lerp_(batch, 3.0)


def stretch(batch: Tensor, deviation: Tensor) -> Tensor:
    """Raise a dull image's contrast to a photograph's. `deviation` is the normalisation's, (1, C, 1, 1)."""
    level = batch.mean((2, 3), keepdim=True)
    detail = batch - level
    contrast = (detail.square().mean((2, 3), keepdim=True) * deviation**2).mean(1, keepdim=True).sqrt()
    return torch.addcmul(level, detail, (_CONTRAST / contrast).clamp(1, _MOST_GAIN))


class Filters:
    """Keeps, for each filter, the sums of 1, d, d² and u over its trials.

    d is the energy with the filter less that without, and u the direction of the prediction with it.
    """

    def __init__(self, network: Network, normalization: Normalization | None) -> None:
        device = network.device
        self._range = None if normalization is None else torch.tensor(normalization, device=device)
        self._classes = class_directions(network)
        self._sums = torch.zeros(SLOTS + 1, len(NAMES) * (3 + self._classes.shape[1]), device=device)
        self._credit = Credit()
        self._turn = torch.zeros((), device=device)

    def evidence(self, view: View) -> Tensor:
        """(N, filters): by how many standard errors each filter clears the bar. It is on above 1."""
        sums = ((view.weights * (view.keep > 0))[:-1] @ self._sums).unflatten(1, (len(NAMES), -1))
        count, total, square = sums[..., :3].unbind(2)
        effect = total / (square * (count + 2)).sqrt().clamp_min(1e-6)
        concentration = (sums[..., 3:].square().sum(2) + 1) / (count.square() + 1)
        scores = (effect - _BAR - concentration) * count.sqrt()
        if self._range is None:
            scores[:, NAMES.index("stretch")] = -torch.inf  # It needs the pixels' range.
        return scores

    def apply(self, batch: Tensor, on: Tensor) -> Tensor:
        """`batch` with the filters that are `on`, (N, filters), for each image."""
        if not needed(on):
            return batch
        batch = on_rows(sharpen, on_rows(denoise, batch.float().contiguous(), on[:, 0]), on[:, 1])
        if self._range is None:
            return batch
        mean, deviation = self._range[:, None, :, None, None]
        batch = on_rows(lambda images: stretch(images, deviation), batch, on[:, 2])
        return on_rows(
            lambda images: images.clamp(-mean / deviation, (1 - mean) / deviation), batch, on.any(1)
        )

    def learn(
        self, view: View, evidence: Tensor, logits: Tensor, run: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[float, float]:
        """Try the filters in most doubt, by `run(rows, on)`.

        Returns the share of the stream so spent, and the share of these images that had a filter on.
        """
        doubt = (evidence - 0.5).abs()
        in_doubt, filtered_share = torch.stack([doubt < 2, evidence > 1]).any(2).float().mean(1).tolist()
        rate = _SETTLED_TRIAL_RATE + (_TRIAL_RATE - _SETTLED_TRIAL_RATE) * in_doubt
        rows = self._credit.take(rate, logits)
        values = logits.new_zeros(len(logits), len(NAMES), 3 + self._classes.shape[1])
        if count := len(rows):
            # Each filter gets trials in proportion to the doubt about it.
            edges = (1 / (1 + doubt[rows] ** 2)).cumsum(1)
            turn = (self._turn + _GOLDEN * torch.arange(1, count + 1, device=logits.device)) % 1
            self._turn = turn[-1].clone()
            which = (edges <= turn[:, None] * edges[:, -1:]).sum(1).clamp_max(len(NAMES) - 1)
            on = evidence[rows] > 1
            switched = F.one_hot(which, len(NAMES)).bool()
            pair = torch.stack([logits[rows], run(rows, on ^ switched)])
            filtered, plain = pair.where(on.gather(1, which[:, None]), pair.flip(0))
            change = energy(filtered) - energy(plain)
            powers = torch.stack([torch.ones_like(change), change, change**2], 1)
            values[rows, which] = torch.cat([powers, directions(filtered, self._classes)], 1)
        self._sums = view._replace(keep=view.keep**_SLOWER).join(self._sums, values.flatten(1))
        return rate, filtered_share

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"sums": self._sums, "credit": self._credit.value, "turn": self._turn}
