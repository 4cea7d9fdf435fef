"""Tell a model that has collapsed from a stream that really is one class.

Either way the predictions are all alike. The scout runs a few images with the shallowest layers corrected in
full, and answers nobody. Images of one class stay alike under that; images that drift had merged come apart.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from acclimate.drift.auto.concentration import Concentration
from acclimate.drift.auto.layers import Site
from acclimate.drift.auto.memory import SLOTS, View
from acclimate.drift.auto.realign import Realigner
from acclimate.models.network import Network

SAMPLE = 16  # images from one batch
ENOUGH = 24  # images in the sums

_DEPTH = 1 / 3  # of the layers that are corrected
_MARGIN = 3.0  # Even this correction hides some of a class.


class Scout:
    """Keeps sums of its own, which share the slots of the main memory and fade with them."""

    def __init__(self, network: Network, source: Mapping[Site, Tensor], usual: Tensor | None) -> None:
        self.depth = max(1, round(_DEPTH * len(source)))
        self._realigner = Realigner(network, dict(list(source.items())[: self.depth]), 0)
        self._concentration = Concentration(network, usual)
        self._counts = torch.zeros(SLOTS + 1, device=network.device)

    def fade(self, view: View) -> None:
        """Let time pass, as it does for the main memory."""
        self._counts *= view.keep
        for sums in (self._realigner.sums, self._concentration.sums):
            sums *= view.keep[:, None]

    def seen(self, view: View) -> Tensor:
        """How many images like each one it has run, (N + 1,)."""
        return view.weights @ self._counts

    def visit(self, batch: Tensor, view: View, rows: Tensor) -> Tensor:
        """Run the `rows` of `batch`, add them to the sums, and return their logits."""
        members = view.members[:, rows]
        self._counts += members.sum(1)
        weights = view.weights[F.pad(rows, (0, 1), value=-1)]
        own = view._replace(
            weights=weights, members=members, keep=torch.ones_like(view.keep), counts=self._counts
        )
        run = self._realigner.run(batch[rows], own, 1 / (weights @ self._counts)[:, None].clamp_min(1))
        self._realigner.sums = own.join(self._realigner.sums, run.rows)
        self._concentration.sums = self._concentration.measured(own, run.logits)[1]
        return run.logits

    def ceiling(self, view: View) -> Tensor:
        """The most that κ can be, (N + 1,), going by what it has seen."""
        length, count = (view.weights @ self._concentration.sums).square().sum(1), self.seen(view)
        return _MARGIN * ((length - count).clamp_min(0) + 8) / (count.square() + 8)

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        return {
            "counts": self._counts,
            "moments": self._realigner.sums,
            "directions": self._concentration.sums,
        }
