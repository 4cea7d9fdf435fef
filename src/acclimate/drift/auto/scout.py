"""Tell a model that has collapsed from a stream that really is one class.

Either way the predictions are all alike, and little is corrected. The scout runs a few images corrected in
full, and answers nobody. It knows drift by either of two signs:

- The network responds more strongly than when frozen. Taking a class away makes it respond less.
- The shallowest corrections alone make the predictions varied. Images of one class stay alike under those.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.concentration import Concentration
from acclimate.drift.auto.layers import Site
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.realign import Realigner
from acclimate.drift.auto.rows import needed
from acclimate.drift.auto.shrinkage import risk
from acclimate.models.losses import energy
from acclimate.models.network import Network

_FEWEST, _MOST = 16, 48  # images in the sums: when their verdict is clear, and when it is not
_SLOWER = 0.55  # These images are dear, so their sums fade by this power of the rate.
_FADED = 0.01  # images
_CHANCE = 0.4  # over the number of images, the κ that the scout assumes
_LARGE = 0.1  # a correction, above which the second sign is looked for
_SHALLOWEST = 0.25  # of the sites
_ALIKE = 0.3  # the κ that one class keeps under those


class Report(NamedTuple):
    """The most that κ can be taken to be by each sign, and whether the scout wants more images."""

    by_strength: float
    by_variety: float
    wanted: bool

    @property
    def ceiling(self) -> float:
        return min(self.by_strength, self.by_variety)


class Scout:
    """Keeps sums of its own, which share the slots of the main memory and fade with them."""

    def __init__(self, network: Network, source: Mapping[Site, Tensor], usual: Tensor | None) -> None:
        self._network, self._sites = network, len(source)
        # On the energy's mean gain over its root mean square. With many classes drift shows more clearly, and
        # taking a class away by mistake does more harm.
        self._bar = 0.2 * max(0, math.log(network.num_classes / 10)) - 0.1
        self._realigner = Realigner(network, source)
        self._concentration = Concentration(network, usual)
        # Of 1, the gain in energy, its square, and 1 where the second sign was looked for.
        self._sums = torch.zeros(SLOTS + 1, 4, device=network.device)

    def fade(self, view: View) -> None:
        """Let time pass."""
        if needed(held := self._sums[-1, 0] > _FADED):
            keep = (view.keep[:, None] ** _SLOWER).where(held, 1)
            self._sums, self._realigner.sums = self._sums * keep, self._realigner.sums * keep
            self._concentration.sums = self._concentration.sums * keep

    def visit(self, batch: Tensor, view: View, rows: Tensor) -> int:
        """Run the `rows` of `batch` and add them to the sums. Returns how many images went through."""
        members, weights = view.members[:, rows], view.weights[F.pad(rows, (0, 1), value=-1)]
        counts = self._sums[:, 0] + members.sum(1)
        own = view._replace(weights=weights, members=members, keep=torch.ones_like(counts), counts=counts)
        risks = risk(_CHANCE / (weights @ counts)[:, None].clamp_min(1), self._network.num_classes)
        images = batch[rows]
        run = self._realigner.run(images, own, risks.expand(-1, self._sites), together=True)
        self._realigner.sums = own.join(self._realigner.sums, run.rows)

        gain, large = energy(run.logits) - energy(self._network.logits(images)), float(run.size) > _LARGE
        self._sums = own.join(self._sums, torch.stack([gain**0, gain, gain**2, large * gain**0], 1))
        if large:
            everyone = torch.arange(len(rows), device=rows.device)
            logits = self._realigner.again(images, run, everyone, math.ceil(_SHALLOWEST * self._sites))
            self._concentration.sums = self._concentration.measured(own, logits)[1]
        return (2 + large) * len(rows)

    def report(self) -> Report:
        """What the images so far show."""
        squares = self._concentration.sums[-1].square().sum(0, keepdim=True)
        count, total, square, shallow, length = torch.cat([self._sums[-1], squares]).tolist()
        if count < _FEWEST / 2:
            return Report(1.0, 1.0, True)
        score = total / math.sqrt(square + 1e-12) - self._bar * math.sqrt(count)  # in standard errors
        by_variety = min(1.0, ((max(length - shallow, 0) + 4) / (shallow**2 + 4) / _ALIKE) ** 2)
        unclear = -1 < score < 1.5 or 0.02 < by_variety < 0.9
        wanted = count < _FEWEST or (count < _MOST and unclear)
        return Report(math.exp(min(0, 1 - 3 * score)), by_variety, wanted)

    def hand_over(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Main `sums` of `counts` images, with the scout's moments in each slot that it has visited.

        A layer's moments depend on the corrections before it, so those of a held-back run are stale.
        """
        seen = self._sums[:, :1]
        return torch.where(seen > 0.5, self._realigner.sums * counts[:, None] / seen, sums)

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {"gains": self._sums, "moments": self._realigner.sums, "directions": self._concentration.sums}
