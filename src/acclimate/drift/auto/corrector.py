"""Settle how much of a batch's shift to correct.

The trust depends on the concentration κ, which is known only from the predictions, which depend on the trust.
Left alone, that loop has two traps. A collapsed model looks like one class, so nothing is corrected. And one class
that has been corrected away looks varied, so it stays corrected. The scout gives a ceiling on κ against the
first and a floor against the second, and a batch that moves κ much is run again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from acclimate.drift.adapter import prefixed
from acclimate.drift.auto.concentration import Concentration
from acclimate.drift.auto.layers import find_sites, references
from acclimate.drift.auto.memory import View
from acclimate.drift.auto.realign import Pass, Realigner
from acclimate.drift.auto.scout import ENOUGH, SAMPLE, Scout
from acclimate.drift.losses import energy
from acclimate.models.network import Network

_ENOUGH_CALIBRATION = 200  # images, to replace the statistics that BatchNorm layers store
_FEW = 8  # So few images can't move κ far.
_RETRIES = 3
_SURPRISE, _SLIGHT = 0.004, 0.0001  # changes in the correction that are worth another pass
_TRACE, _RUN = 0.04, 0.1  # the κ of a run of one class: when it is corrected away, and when not
_HIDDEN = 1.5  # The scout's own correction hides some of a class.
_NOTABLE = 0.04  # a shift in the shallowest layers that could make a model collapse


class Outcome(NamedTuple):
    """A settled batch."""

    run: Pass
    concentration: float  # the whole stream's


class Corrector:
    """Owns the realigner, the concentration and the scout."""

    def __init__(self, network: Network, calibration: Mapping[str, Tensor]) -> None:
        sites, count = find_sites(network), int(calibration["counts"].sum()) if calibration else 0
        if count < _ENOUGH_CALIBRATION and 2 * sum(site.stored for site in sites) >= len(sites):
            calibration, count = {}, 0
        source, usual = references(network, calibration), calibration.get("direction")
        self.blind = 4 * len(source) <= len(sites)  # too few of the source's moments are known to go by
        self.realigner = Realigner(network, source, 1 / count if count else 0)
        self.concentration = Concentration(network, usual)
        self._scout = Scout(network, source, usual)
        self._largest = torch.zeros((), device=network.device)  # of the last batch's corrections

    def read(self, batch: Tensor, view: View, expected: Tensor) -> Pass:
        """Run `batch` by the sums, changing nothing."""
        return self.realigner.run(batch, view, self.realigner.risk(self._capped(expected, view)))

    def learn(self, batch: Tensor, view: View, expected: Tensor, generator: torch.Generator) -> Outcome:
        """Run `batch` and add it to the sums."""
        realigner, count = self.realigner, len(batch)
        self._scout.fade(view)
        assumed, floor = self._capped(expected, view), None
        lately, largest = float(self._largest), 0.0
        for _ in range(1 + _RETRIES):
            risk = realigner.risk(assumed)
            run = realigner.run(batch, view, risk)
            found, sums = self.concentration.measured(view, run.logits)
            size, stuck = run.size, self._stuck(run, view, found)
            largest = max(largest, size)
            if count < _FEW:
                if stuck.any():
                    self._scout.visit(batch, view, stuck.nonzero()[:, 0])
                break
            traces = float(self.concentration.within(run.logits))
            hidden = size > 1.25 * lately + _SURPRISE or (size > _SLIGHT and traces > _TRACE)
            if floor is None and (hidden or stuck.sum() >= _FEW):
                floor = self._floor(batch, view, run, generator)
            assumed = self._capped(found, view) if floor is None else self._capped(found, view).maximum(floor)
            change = run.change(risk, realigner.risk(assumed))
            # Even a slight correction harms the one class that it was measured on.
            if -(_SLIGHT if traces > _RUN else _SURPRISE) < change < _SURPRISE:
                break
        realigner.sums, self.concentration.sums = view.join(realigner.sums, run.rows), sums
        self._largest.fill_(largest)
        return Outcome(run, float(found[-1]))

    def _floor(self, batch: Tensor, view: View, run: Pass, generator: torch.Generator) -> Tensor:
        """Send the scout through part of `batch`. Returns the κ that the batch causes, if `run` hid it.

        Taking drift away makes the network respond more strongly, and taking a class away makes it respond less.
        """
        rows = torch.randperm(len(batch), generator=generator)[:SAMPLE].to(batch.device)
        logits = self._scout.visit(batch, view, rows)
        weakened = energy(run.logits[rows]).mean() < energy(logits).mean()
        return _HIDDEN * weakened * self.concentration.within(logits) * view.reader()[1].sum(1).square()

    def _capped(self, concentration: Tensor, view: View) -> Tensor:
        return concentration.minimum(self._scout.ceiling(view))

    def _stuck(self, run: Pass, view: View, concentration: Tensor) -> Tensor:
        """Which images, (N,), may be a collapse that the scout has yet to look into."""
        shifted = (run.shift[:, : self._scout.depth] > _NOTABLE).any(1)
        return (shifted & (concentration > _RUN) & (self._scout.seen(view) < ENOUGH))[:-1]

    def tensors(self) -> dict[str, Tensor]:
        """The state."""
        sums = {
            "moments": self.realigner.sums,
            "directions": self.concentration.sums,
            "largest": self._largest,
        }
        return sums | prefixed(scout=self._scout.tensors())
