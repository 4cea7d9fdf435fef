"""How far the stream is from the source's mix of classes.

A prediction p becomes a unit vector u ∝ p·Ŵ, where Ŵ holds the head's centred unit rows, so that similar
classes point the same way. The concentration is κ = ‖mean u − ū‖², where ū is the calibration images' mean,
or 0 for an even mix. It is 1 for one class, about 1/m for m unrelated classes, and about 1/n for n images
drawn from the source's mix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.shrinkage import credence
from acclimate.models.network import Network

_DOUBT = 2.0  # A few images count as this many more of a single class.
_LIKENESS = 4.0  # An empty slot is taken for this many images of the whole stream's mix.
_MOST_REDUNDANCY = 3.0


def class_directions(network: Network) -> Tensor:
    """Ŵ, (C, L). Without a head to read, the classes are taken to be unrelated."""
    unrelated = network.head_name is None
    rows = torch.eye(network.num_classes, device=network.device) if unrelated else network.head_weight
    rows = F.normalize(rows - rows.mean(0))
    return rows - rows.mean(0)


def directions(logits: Tensor, classes: Tensor) -> Tensor:
    """u, (N, L), from Ŵ."""
    return F.normalize(logits.softmax(1) @ classes)


class Concentration:
    """Keeps the sums of u − ū. For a view, κ is (N + 1,), the last being the whole stream's."""

    def __init__(self, network: Network, usual: Tensor | None) -> None:
        self._classes = class_directions(network)
        self._usual = torch.zeros_like(self._classes[0]) if usual is None else usual.to(self._classes)
        self.sums = self._classes.new_zeros(SLOTS + 1, len(self._usual))

    def redundancy(self, counts: Tensor) -> Tensor:
        """How many of the recent images say as much as one drawn at random: n·κ, within bounds."""
        count = counts[-1].clamp_min(1)
        repeats = self.sums[-1].square().sum() / count
        return (repeats * credence(repeats / count, len(self._classes))).clamp(1, _MOST_REDUNDANCY)

    def within(self, logits: Tensor) -> Tensor:
        """The κ of two or more images, without the part that their small number adds."""
        vectors = directions(logits, self._classes) - self._usual
        return (vectors.sum(0).square().sum() - vectors.square().sum()) / (len(logits) * (len(logits) - 1))

    def expected(self, view: View, counts: Tensor) -> Tensor:
        """κ from the images before these, of which the slots held `counts`."""
        weights = view.weights * (view.keep > 0)
        length, count = (weights @ self.sums).square().sum(1), (weights @ counts).square()
        stream = (length[-1] + _DOUBT**2) / (count[-1] + _DOUBT**2)
        sampling = 1 / (view.weights @ view.counts).clamp_min(1)
        return ((length + _LIKENESS**2 * stream) / (count + _LIKENESS**2)).maximum(sampling).clamp_max(1)

    def measured(self, view: View, logits: Tensor) -> tuple[Tensor, Tensor]:
        """κ with these images' own `logits` counted in, and the sums that go with it."""
        sums = view.join(self.sums, directions(logits, self._classes) - self._usual)
        length, count = (view.weights @ sums).square().sum(1), (view.weights @ view.counts).square()
        return ((length + _DOUBT**2) / (count + _DOUBT**2)).clamp_max(1), sums
