"""Running sums over the stream, kept apart for images that look different.

Each slot sums the images whose signatures lie near its centre. An image reads every slot, weighted by a
Gaussian of the distance, so it sees the recent images that look like it. A slot fades as images like it
arrive, and hardly otherwise: a condition that comes back finds its sums, and interleaved cameras don't blur
together. One more slot, the last, sums the whole stream.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto import signature
from acclimate.drift.auto.rows import needed
from acclimate.images.on_device import constant, upload

SLOTS = 24
_BANDWIDTH = 12.0  # the Gaussian's variance
_REACH = 10.0  # an image farther than this from every centre, squared, opens a slot
_LIFE = 90.0  # a slot fades by 1/e over this many images at its centre
_LONG_LIFE = 4096.0  # and over this many images of any kind
_STREAM_LIFE = 128.0  # the last slot's
_TREND_LIVES = (12.0, 48.0)
_UNREST = 1.5  # the squared gap between the two trends that chance can cause
_MOST_HASTE = 8.0


class View(NamedTuple):
    """How N images relate to the memory. Row N of `weights` is the whole stream's."""

    weights: Tensor  # (N + 1, slots): how much each slot counts for each image
    members: Tensor  # (slots, N): 1 where an image joins a slot
    keep: Tensor  # (slots,): the share of each slot that outlives these images
    counts: Tensor  # (slots,): the images in each slot, once these have joined
    centres: Tensor
    trend: Tensor  # (2, SIZE): the mean signature of the last few images, and of the last many

    def to(self, device: torch.device) -> "View":
        """The same, of a memory on the CPU, for sums on `device`."""
        return View(*(upload(each, device) for each in self))

    def reader(self) -> tuple[Tensor, Tensor]:
        """`old` and `new`, such that each image's mean of a quantity is old @ its sums + new @ its values."""
        shares = self.weights / (self.weights @ self.counts)[:, None].clamp_min(1e-20)
        return shares * self.keep, shares @ self.members

    def earlier(self) -> Tensor:
        """As `old`, for means over the earlier images alone."""
        counts = self.counts - self.members.sum(1)
        return self.weights * self.keep / (self.weights @ counts.clamp_min(0))[:, None].clamp_min(1e-20)

    def filled(self, sums: Tensor, least: float) -> Tensor:
        """Each image's share of `sums`, whose column 0 counts. The stream's tops it up to `least`."""
        own, stream = self.weights[:-1] @ sums, sums[-1]
        return own + stream * ((least - own[:, :1]).clamp_min(0) / stream[0].clamp_min(least))

    def join(self, sums: Tensor, values: Tensor) -> Tensor:
        """The (slots, D) `sums` after the images have added their (N, D) `values`."""
        return torch.addmm(sums * self.keep[:, None], self.members, values)


class Memory:
    """Where the slots are and how full. What they sum is kept by their users, through `View.join`."""

    def __init__(self, device: torch.device) -> None:
        self.counts = torch.zeros(SLOTS + 1, device=device)
        self.centres = torch.zeros(SLOTS, signature.SIZE, device=device)
        self.trend = torch.zeros(2, signature.SIZE, device=device)

    def look(self, looks: Tensor) -> View:
        """The view of images that only read."""
        members = looks.new_zeros(SLOTS + 1, looks.shape[0])
        weights = _weights(_distances(looks, self.centres))
        return View(weights, members, torch.ones_like(self.counts), self.counts, self.centres, self.trend)

    def meet(self, looks: Tensor, redundancy: Tensor) -> View:
        """The view of images that are about to join. Nothing changes until `accept`.

        Where it takes `redundancy` images to say as much as one, the slots fade that much more slowly.
        """
        centres, counts, distances = self._opened(looks)
        members = F.pad(F.one_hot(distances.argmin(1), SLOTS).T.float(), (0, 0, 0, 1), value=1)
        near = (-distances / (2 * _BANDWIDTH)).exp().sum(0)
        # When the whole stream's look changes, what came before fades sooner.
        rates = 1 - (-len(looks) / constant(_TREND_LIVES, looks)[:, None]).exp()
        trend = self.trend.lerp(looks.mean(0), rates.where(self.counts[-1] > 0, 1))
        haste = 1 + ((trend[0] - self.trend[1]).square().sum() - _UNREST * redundancy).clamp(0, _MOST_HASTE)
        age = F.pad(near / (_LIFE * redundancy), (0, 1), value=len(looks) / _STREAM_LIFE)
        keep = (-haste * age - len(looks) / _LONG_LIFE).exp() * (counts > 1e-3)
        counts, kept = counts * keep + members.sum(1), (counts * keep)[:-1, None]
        centres = (centres * kept + members[:-1] @ looks) / counts[:-1, None].clamp_min(1e-20)
        return View(_weights(_distances(looks, centres)), members, keep, counts, centres, trend)

    def _opened(self, looks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The centres, counts and (N, SLOTS) distances, once new looks have taken the emptiest slots."""
        centres, spare = self.centres, self.counts[:-1]
        distances = _distances(looks, centres).masked_fill(spare == 0, torch.inf)
        for _ in range(SLOTS // 4):
            gap, stranger = distances.amin(1).max(0, keepdim=True)
            if not needed(far := gap > _REACH):
                break
            taken, centre = F.one_hot(spare.argmin(), SLOTS).bool() & far, looks[stranger]
            centres, spare = centre.where(taken[:, None], centres), spare.masked_fill(taken, torch.inf)
            distances = _distances(looks, centre).where(taken, distances)
        return centres, self.counts.masked_fill(F.pad(spare.isinf(), (0, 1)), 0), distances

    def accept(self, view: View) -> None:
        """Let the images of `view` join."""
        self.counts, self.centres, self.trend = view.counts, view.centres, view.trend

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"counts": self.counts, "centres": self.centres, "trend": self.trend}


def _distances(looks: Tensor, centres: Tensor) -> Tensor:
    return (looks[:, None] - centres).square().sum(2)


def _weights(distances: Tensor) -> Tensor:
    weights = F.pad((-distances.clamp_max(400) / (2 * _BANDWIDTH)).exp(), (0, 1, 0, 1))
    weights[-1, -1].fill_(1)
    return weights
